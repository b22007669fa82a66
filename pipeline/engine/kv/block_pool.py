"""The pool of KV blocks: who holds them, and which of the free ones still hold a known prefix.

A cached block is found by its tokens and the serial number of the block before it, so it stands for the whole
prefix. Both are compared in full: no hash is trusted. Free blocks form a ring through a last, extra record, with
blank ones in front, and cached ones behind them in the order of their eviction.
"""

from __future__ import annotations

import numpy as np

from reprise_kernels.compiling import compiled, inlined

# In the extra record, `holders` counts the free blocks and `serial` is the latest serial number.
_LINKS = [(name, np.int32) for name in ("holders", "before", "after", "bucket", "chain")]
_NONE = -1


@inlined
def _leave_ring(pool: np.ndarray, block: int) -> None:
    pool[pool[block].before].after, pool[pool[block].after].before = pool[block].after, pool[block].before
    pool[-1].holders -= 1


@inlined
def _join_ring(pool: np.ndarray, block: int, before: int) -> None:
    after = pool[before].after
    pool[block].before, pool[block].after, pool[before].after, pool[after].before = before, after, block, block
    pool[-1].holders += 1


@inlined
def _forget(pool: np.ndarray, buckets: np.ndarray, block: int) -> None:
    if pool[block].serial:
        other = buckets[pool[block].bucket]
        if other == block:
            buckets[pool[block].bucket] = pool[block].chain
        else:
            while pool[other].chain != block:
                other = pool[other].chain
            pool[other].chain = pool[block].chain
        pool[block].serial = 0


@inlined
def _look_up(pool: np.ndarray, buckets: np.ndarray, parent: int, text: np.ndarray, first: int) -> tuple[int, int]:
    """The cached block with the tokens from `first` on, or _NONE; and its bucket."""
    size, mixed = len(pool[0].tokens), parent
    for i in range(size):
        mixed = (mixed * 1_000_003 + text[first + i]) & 0xFFFFFFFFFF
    bucket = mixed % len(buckets)
    block = buckets[bucket]
    while block != _NONE:
        same = pool[block].parent == parent
        for i in range(size):
            same &= pool[block].tokens[i] == text[first + i]
        if same:
            break
        block = pool[block].chain
    return block, bucket


@compiled
def _find(pool: np.ndarray, buckets: np.ndarray, text: np.ndarray) -> np.ndarray:
    size, parent = len(pool[0].tokens), 0
    found = np.empty(len(text) // size, np.int32)
    for index in range(len(found)):
        found[index] = _look_up(pool, buckets, parent, text, index * size)[0]
        if found[index] == _NONE:
            return found[:index]
        parent = pool[found[index]].serial
    return found


@compiled
def _share(pool: np.ndarray, blocks: np.ndarray) -> None:
    for block in blocks:
        if pool[block].holders == 0:
            _leave_ring(pool, block)
        pool[block].holders += 1


@compiled
def _fill(
    pool: np.ndarray, buckets: np.ndarray, tables: np.ndarray, held: np.ndarray, slots: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    size, room = len(pool[0].tokens), np.empty(len(slots), np.int32)
    for i, slot in enumerate(slots):
        while held[slot] * size < lengths[i] and pool[-1].holders:
            block = pool[-1].after
            _leave_ring(pool, block)
            _forget(pool, buckets, block)
            pool[block].holders, tables[slot, held[slot]] = 1, block
            held[slot] += 1
        room[i] = held[slot] * size
    return room


@compiled
def _give_back(pool: np.ndarray, buckets: np.ndarray, blocks: np.ndarray, text: np.ndarray) -> None:
    size, parent, ring = len(pool[0].tokens), 0, len(pool) - 1
    for index in range(len(text) // size):
        block, bucket = _look_up(pool, buckets, parent, text, index * size)
        if block == _NONE:
            block = blocks[index]
            _forget(pool, buckets, block)  # it may be listed under a parent that has been evicted
            pool[ring].serial += 1
            record = pool[block]
            record.serial, record.parent, record.bucket, record.chain = (
                pool[ring].serial,
                parent,
                bucket,
                buckets[bucket],
            )
            buckets[bucket] = block
            for i in range(size):
                record.tokens[i] = text[index * size + i]
        parent = pool[block].serial
    for block in blocks[::-1]:  # so that a prefix is evicted from its end
        pool[block].holders -= 1
        if pool[block].holders == 0:
            _join_ring(pool, block, pool[ring].before if pool[block].serial else ring)


class BlockPool:
    def __init__(self, blocks: int, block_size: int) -> None:
        self.size = blocks
        fields = [("serial", np.int64), ("parent", np.int64), *_LINKS, ("tokens", np.int32, (block_size,))]
        self._pool = pool = np.zeros(blocks + 1, np.dtype(fields, align=True))
        self._buckets = np.full(2 * blocks + 1, _NONE, np.int32)
        pool["before"], pool["after"] = (np.roll(np.arange(blocks + 1), turn) for turn in (1, -1))
        self._holders = pool["holders"]
        self._holders[-1] = blocks

    @property
    def free(self) -> int:
        return self._holders.item(-1)

    @property
    def holders(self) -> np.ndarray:
        return self._holders[:-1]

    def find(self, text: np.ndarray) -> np.ndarray:
        """The blocks of the longest cached prefix."""
        return _find(self._pool, self._buckets, text)

    def share(self, blocks: np.ndarray) -> None:
        _share(self._pool, blocks)

    def fill(self, tables: np.ndarray, held: np.ndarray, slots: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Add free blocks to each slot's table, in order, until it has room for its length. Returns the room."""
        return _fill(self._pool, self._buckets, tables, held, slots, lengths)

    def give_back(self, blocks: np.ndarray, text: np.ndarray) -> None:
        """The blocks that `text` fills stay to be found until the pool needs the room."""
        _give_back(self._pool, self._buckets, blocks, text)

    def check(self) -> None:
        pool, ring, listed = self._pool, [self.size], []
        before, after, chain = (pool[name].tolist() for name in ("before", "after", "chain"))
        for _ in range(self.free + 1):
            ring.append(after[ring[-1]])
            assert before[ring[-1]] == ring[-2], "the ring is broken"
        unheld = np.flatnonzero(self.holders == 0).tolist()
        assert sorted(ring[1:]) == [*unheld, self.size], "free and held blocks do not add up"
        for block in self._buckets[self._buckets != _NONE].tolist():
            while block != _NONE:
                listed.append(block)
                block = chain[block]
        assert sorted(listed) == np.flatnonzero(pool["serial"][:-1]).tolist(), "cached blocks are listed wrongly"
