"""A pool of KV blocks or of state slots: their reference counts, the free list, and which of them are cached.

A block may be cached under a key, which says what it holds. It stays cached while it is free, until it is reused.

The free list is doubly linked and circular, through a sentinel record after the last block. Blocks are taken from
its front, where the uncached ones are. Cached ones follow, least recently used first.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from reprise_kernels.compiling import called, compiled, inlined

NO_BLOCK = -1
NO_KEY = 0
_BLOCK = np.dtype(
    [
        ("key", np.int64),
        ("ref_count", np.int32),
        ("prev_free", np.int32),
        ("next_free", np.int32),
        ("next_in_bucket", np.int32),
    ]
)


class Pool(NamedTuple):
    """A `BlockPool` as compiled code sees it."""

    blocks: np.ndarray  # a _BLOCK for each, and then the sentinel
    buckets: np.ndarray  # the cached blocks' hash table: the first block of each bucket
    free: np.ndarray  # [1] the length of the free list


@inlined
def _remove_from_free_list(pool: Pool, block: int) -> None:
    before, after = pool.blocks[block].prev_free, pool.blocks[block].next_free
    pool.blocks[before].next_free = after
    pool.blocks[after].prev_free = before
    pool.free[0] -= 1


@inlined
def _add_to_free_list(pool: Pool, block: int) -> None:
    sentinel = len(pool.blocks) - 1
    before = pool.blocks[sentinel].prev_free if pool.blocks[block].key != NO_KEY else sentinel
    after = pool.blocks[before].next_free
    pool.blocks[block].prev_free, pool.blocks[block].next_free = before, after
    pool.blocks[before].next_free = pool.blocks[after].prev_free = block
    pool.free[0] += 1


@called
def evict(pool: Pool, block: int) -> None:
    """Take a block out of the cache, if it is there."""
    record = pool.blocks[block]
    if record.key == NO_KEY:
        return
    bucket, record.key = record.key % len(pool.buckets), NO_KEY
    other = pool.buckets[bucket]
    if other == block:
        pool.buckets[bucket] = record.next_in_bucket
        return
    while pool.blocks[other].next_in_bucket != block:
        other = pool.blocks[other].next_in_bucket
    pool.blocks[other].next_in_bucket = record.next_in_bucket


@compiled
def find(pool: Pool, key: int) -> int:
    """The block that is cached under a key, or NO_BLOCK."""
    block = pool.buckets[key % len(pool.buckets)]
    while block != NO_BLOCK and pool.blocks[block].key != key:
        block = pool.blocks[block].next_in_bucket
    return block


@compiled
def share(pool: Pool, block: int) -> None:
    if pool.blocks[block].ref_count == 0:
        _remove_from_free_list(pool, block)
    pool.blocks[block].ref_count += 1


@compiled
def take(pool: Pool) -> int:
    """A free block, of which there must be one."""
    block = pool.blocks[-1].next_free
    _remove_from_free_list(pool, block)
    evict(pool, block)
    pool.blocks[block].ref_count = 1
    return block


@compiled
def release(pool: Pool, block: int, key: int) -> None:
    """Drop a reference to a block. It is cached under the key, unless that is NO_KEY or another block has it."""
    record = pool.blocks[block]
    if key != NO_KEY and find(pool, key) == NO_BLOCK:
        evict(pool, block)  # it may be cached under an id that has been forgotten
        bucket = key % len(pool.buckets)
        record.key, record.next_in_bucket = key, pool.buckets[bucket]
        pool.buckets[bucket] = block
    record.ref_count -= 1
    if record.ref_count == 0:
        _add_to_free_list(pool, block)


class BlockPool:
    def __init__(self, size: int) -> None:
        blocks = np.zeros(size + 1, _BLOCK)
        blocks["prev_free"] = np.roll(np.arange(size + 1), 1)
        blocks["next_free"] = np.roll(np.arange(size + 1), -1)
        self.size, self.ref_counts = size, blocks["ref_count"][:size]
        self.arrays = Pool(blocks, np.full(2 * size + 1, NO_BLOCK, np.int32), np.array([size], np.int64))

    @property
    def free(self) -> int:
        return self.arrays.free.item()
