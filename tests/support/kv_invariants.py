"""What must hold of a block manager and its pools between any two steps."""

import numpy as np


def check_block_manager(manager):
    tables, size = manager.tables, manager.block_size
    held, written = [np.empty(0, int)], [np.empty(0, int)]
    assert (manager.computed <= manager.sequences.length).all()
    for seq_id in np.flatnonzero(tables.stop.any(1) | manager.computed):
        computed, settled = manager.computed[seq_id], min(manager.computed[seq_id], manager.marks[seq_id])
        for table, first, stop, window in zip(
            tables.blocks[seq_id], tables.first[seq_id], tables.stop[seq_id], tables.windows, strict=True
        ):
            assert computed <= stop * size, "a computed token has no block"
            assert first * size <= (max(settled + 1 - window, 0) if window else 0), "a block in the window is gone"
            assert not window or (first + 1) * size > settled - window, "a block behind the window is held"
            held.append(table[first:stop])
            written.append(table[settled // size : stop])
    _check_pool(manager.pool, np.concatenate(held), np.concatenate(written))
    if states := manager.states:
        running = tables.stop[:, 0] > 0
        assert ((states.own >= 0) == running).all(), "a sequence that runs has a slot, and no other"
        assert ((states.current >= 0) == (manager.computed > 0)).all(), "computed tokens have a state"
        borrowed = states.current[(states.current >= 0) & (states.current != states.own)]
        snapshots = [snapshot.slot for step in states._open_steps for snapshot in step.snapshots]
        written = np.array([*states.own[running], *snapshots], int)
        _check_pool(states.pool, np.array([*written, *borrowed, *states.marked.values()], int), written)


def _check_pool(pool, held, written):
    blocks, buckets, _ = pool.arrays
    assert (np.bincount(held, minlength=pool.size) == pool.ref_counts).all(), "references are miscounted"
    assert (pool.ref_counts[written] == 1).all(), "a shared block is open to writes"
    assert not blocks["key"][written].any(), "a cached block is open to writes"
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
    assert sorted(cached) == np.flatnonzero(blocks["key"]).tolist(), "cached blocks are listed wrongly"
