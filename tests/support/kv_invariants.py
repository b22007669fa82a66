"""What must hold of a block manager and its pool between any two steps."""

import numpy as np


def check_block_manager(manager):
    _check_pool(manager.pool)
    tables = [table[:used] for table, used in zip(manager.block_tables, manager.num_blocks, strict=True)]
    references = np.bincount(np.concatenate(tables), minlength=manager.pool.size)
    assert (references == manager.pool.ref_counts).all(), "references are miscounted"
    assert (manager.computed <= np.minimum(manager.num_blocks * manager.block_size, manager.sequences.length)).all()
    for table, computed in zip(tables, manager.computed, strict=True):
        assert (references[table[computed // manager.block_size :]] == 1).all(), "a shared block is open to writes"


def _check_pool(pool):
    blocks, buckets, _ = pool._pool
    before, after, chain = (blocks[name].tolist() for name in ("prev_free", "next_free", "next_in_bucket"))
    sentinel = pool.size
    free = [sentinel]
    for _ in range(pool.free + 1):
        free.append(after[free[-1]])
        assert before[free[-1]] == free[-2], "the free list is broken"
    unused = np.flatnonzero(pool.ref_counts == 0).tolist()
    assert sorted(free[1:]) == [*unused, sentinel], "free and used blocks do not add up"
    cached = []
    for block in buckets[buckets >= 0].tolist():
        while block >= 0:
            cached.append(block)
            block = chain[block]
    assert sorted(cached) == np.flatnonzero(blocks["prefix_id"]).tolist(), "cached blocks are listed wrongly"
