"""The pool of KV blocks: their reference counts, the free list, and the prefix cache.

A full block is cached under its tokens and the `prefix_id` of the block before it, so it stands for a whole prefix.
Both are compared in full: no hash is trusted. A cached block stays cached while it is free, until it is reused.

The free list is doubly linked and circular, through a sentinel record after the last block. Blocks are taken from
its front, where the uncached ones are. Cached ones follow, least recently used first.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from reprise_kernels.compiling import compiled, inlined

_NO_BLOCK = -1
_BLOCK_FIELDS = [
    ("prefix_id", np.int64),  # never used twice; 0 while the block is not cached
    ("parent_id", np.int64),  # the prefix_id of the block before it; 0 for a sequence's first
    ("ref_count", np.int32),
    ("prev_free", np.int32),
    ("next_free", np.int32),
    ("bucket", np.int32),
    ("next_in_bucket", np.int32),
]
_TOTALS = np.dtype([("free", np.int64), ("last_prefix_id", np.int64)])


class _Pool(NamedTuple):
    blocks: np.ndarray  # a record of _BLOCK_FIELDS and `tokens` for each block, and then the sentinel
    buckets: np.ndarray  # the prefix cache's hash table: the first block of each bucket
    totals: np.ndarray  # one _TOTALS


@inlined
def _remove_from_free_list(pool: _Pool, block: int) -> None:
    before, after = pool.blocks[block].prev_free, pool.blocks[block].next_free
    pool.blocks[before].next_free = after
    pool.blocks[after].prev_free = before
    pool.totals[0].free -= 1


@inlined
def _add_to_free_list(pool: _Pool, block: int) -> None:
    sentinel = len(pool.blocks) - 1
    before = pool.blocks[sentinel].prev_free if pool.blocks[block].prefix_id else sentinel
    after = pool.blocks[before].next_free
    pool.blocks[block].prev_free, pool.blocks[block].next_free = before, after
    pool.blocks[before].next_free = pool.blocks[after].prev_free = block
    pool.totals[0].free += 1


@inlined
def _evict(pool: _Pool, block: int) -> None:
    """Take a block out of the prefix cache, if it is there."""
    record = pool.blocks[block]
    if not record.prefix_id:
        return
    record.prefix_id = 0
    other = pool.buckets[record.bucket]
    if other == block:
        pool.buckets[record.bucket] = record.next_in_bucket
        return
    while pool.blocks[other].next_in_bucket != block:
        other = pool.blocks[other].next_in_bucket
    pool.blocks[other].next_in_bucket = record.next_in_bucket


@inlined
def _look_up(pool: _Pool, parent_id: int, tokens: np.ndarray, start: int) -> tuple[int, int]:
    """The cached block that holds the tokens from `start` on, or _NO_BLOCK; and its bucket."""
    block_size, hashed = len(pool.blocks[0].tokens), parent_id
    for i in range(block_size):
        hashed = (hashed * 1_000_003 + tokens[start + i]) & 0xFFFFFFFFFF
    bucket = hashed % len(pool.buckets)
    block = pool.buckets[bucket]
    while block != _NO_BLOCK:
        same = pool.blocks[block].parent_id == parent_id
        for i in range(block_size):
            same &= pool.blocks[block].tokens[i] == tokens[start + i]
        if same:
            break
        block = pool.blocks[block].next_in_bucket
    return block, bucket


@compiled
def _find_cached(pool: _Pool, tokens: np.ndarray) -> np.ndarray:
    block_size, parent_id = len(pool.blocks[0].tokens), 0
    found = np.empty(len(tokens) // block_size, np.int32)
    for index in range(len(found)):
        block, _ = _look_up(pool, parent_id, tokens, index * block_size)
        if block == _NO_BLOCK:
            return found[:index]
        found[index], parent_id = block, pool.blocks[block].prefix_id
    return found


@compiled
def _share(pool: _Pool, blocks: np.ndarray) -> None:
    for block in blocks:
        if pool.blocks[block].ref_count == 0:
            _remove_from_free_list(pool, block)
        pool.blocks[block].ref_count += 1


@compiled
def _allocate(
    pool: _Pool, block_tables: np.ndarray, num_blocks: np.ndarray, seq_ids: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    block_size, capacities = len(pool.blocks[0].tokens), np.empty(len(seq_ids), np.int32)
    for i, seq_id in enumerate(seq_ids):
        while num_blocks[seq_id] * block_size < lengths[i] and pool.totals[0].free:
            block = pool.blocks[-1].next_free
            _remove_from_free_list(pool, block)
            _evict(pool, block)
            pool.blocks[block].ref_count = 1
            block_tables[seq_id, num_blocks[seq_id]] = block
            num_blocks[seq_id] += 1
        capacities[i] = num_blocks[seq_id] * block_size
    return capacities


@compiled
def _release(pool: _Pool, blocks: np.ndarray, tokens: np.ndarray) -> None:
    block_size, parent_id = len(pool.blocks[0].tokens), 0
    for index in range(len(tokens) // block_size):
        block, bucket = _look_up(pool, parent_id, tokens, index * block_size)
        if block == _NO_BLOCK:
            block = blocks[index]
            _evict(pool, block)  # it may be cached under a parent that has been evicted
            pool.totals[0].last_prefix_id += 1
            record = pool.blocks[block]
            record.prefix_id, record.parent_id = pool.totals[0].last_prefix_id, parent_id
            record.bucket, record.next_in_bucket = bucket, pool.buckets[bucket]
            pool.buckets[bucket] = block
            for i in range(block_size):
                record.tokens[i] = tokens[index * block_size + i]
        parent_id = pool.blocks[block].prefix_id
    for block in blocks[::-1]:  # so that a prefix is evicted from its end
        pool.blocks[block].ref_count -= 1
        if pool.blocks[block].ref_count == 0:
            _add_to_free_list(pool, block)


class BlockPool:
    def __init__(self, size: int, block_size: int) -> None:
        blocks = np.zeros(size + 1, np.dtype([*_BLOCK_FIELDS, ("tokens", np.int32, (block_size,))], align=True))
        blocks["prev_free"] = np.roll(np.arange(size + 1), 1)
        blocks["next_free"] = np.roll(np.arange(size + 1), -1)
        self.size, self.ref_counts = size, blocks["ref_count"][:size]
        self._pool = _Pool(blocks, np.full(2 * size + 1, _NO_BLOCK, np.int32), np.array([(size, 0)], _TOTALS))
        self._free = self._pool.totals["free"]

    @property
    def free(self) -> int:
        return self._free.item()

    def find_cached(self, tokens: np.ndarray) -> np.ndarray:
        """The blocks of the longest cached prefix."""
        return _find_cached(self._pool, tokens)

    def share(self, blocks: np.ndarray) -> None:
        _share(self._pool, blocks)

    def allocate(
        self, block_tables: np.ndarray, num_blocks: np.ndarray, seq_ids: np.ndarray, lengths: np.ndarray
    ) -> np.ndarray:
        """Add free blocks to each sequence's table until it holds its length. Returns what each holds, in tokens."""
        return _allocate(self._pool, block_tables, num_blocks, seq_ids, lengths)

    def release(self, blocks: np.ndarray, tokens: np.ndarray) -> None:
        """Drop a reference to each block. Those that `tokens` fill go into the prefix cache."""
        _release(self._pool, blocks, tokens)
