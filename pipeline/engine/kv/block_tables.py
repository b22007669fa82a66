"""The compiled loops of `BlockManager`, over each sequence's block table in each KV group.

A table holds the blocks [first, stop). Without a window `first` is 0, and `stop` covers all the sequence's tokens.
With one, the table follows the computed tokens: it has their last window, and room for the next chunk.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pipeline.engine.kv.block_pool import NO_BLOCK, NO_KEY, Pool, evict, find, release, share, take
from pipeline.engine.kv.prefix_ids import NO_ID
from reprise_kernels.compiling import called, compiled, inlined


class Tables(NamedTuple):
    """Of S sequences in G groups."""

    blocks: np.ndarray  # [S, G, W]
    first: np.ndarray  # [S, G]
    stop: np.ndarray  # [S, G] 0 unless the sequence is running
    windows: np.ndarray  # [G] 0 is none
    computed: np.ndarray  # [S] the tokens that have been through the model
    block_size: int


class AcceptedPaths(NamedTuple):
    """What a step's S sequences have sampled. All but the last of a sequence's tokens were drafted, and so computed."""

    counts: np.ndarray  # [S]
    nodes: np.ndarray  # [S, W] each token's index in its draft
    rows: np.ndarray  # [S, W] the output row that each was sampled from


@inlined
def _key(tables: Tables, prefix_id: int, group: int) -> int:
    return NO_KEY if prefix_id == NO_ID else prefix_id * len(tables.windows) + group


@inlined
def _first_read(tables: Tables, group: int, position: int) -> int:
    """The first block that the token at a position attends to."""
    window = tables.windows[group]
    return max(position + 1 - window, 0) // tables.block_size if window else 0


@inlined
def _slot(tables: Tables, seq_id: int, group: int, kv_index: int) -> int:
    size = tables.block_size
    return tables.blocks[seq_id, group, kv_index // size] * size + kv_index % size


@compiled
def match_running(
    tables: Tables, wanted: np.ndarray, tokens: np.ndarray, lengths: np.ndarray, same_prompt_only: bool
) -> tuple[int, int, int, int]:
    """The (length, seq_id) of the longest match with a running sequence: one that is computed, and one to come."""
    length = source = pending_length = pending_source = 0
    for seq_id in range(len(tokens)):
        if not tables.stop[seq_id, 0]:
            continue
        common, most, computed = 0, min(len(wanted), lengths[seq_id]), tables.computed[seq_id]
        while common < most and tokens[seq_id, common] == wanted[common]:
            common += 1
        if same_prompt_only and not common == len(wanted) == lengths[seq_id] - 1:
            continue
        # Among equals the one that is least far on is the best, as its windows reach furthest back.
        usable = min(common, computed)
        if usable > length or (usable == length and computed < tables.computed[source]):
            length, source = usable, seq_id
        if common > max(pending_length, computed):
            pending_length, pending_source = common, seq_id
    return length, source, pending_length, pending_source


@compiled
def find_blocks(
    pool: Pool, tables: Tables, ids: np.ndarray, source: int, matched: int
) -> tuple[np.ndarray, np.ndarray]:
    """The blocks [G, len(ids)] of a prefix, and the lengths from which a sequence could go on with them, ascending.

    They are cached, or else in the table of `source`, which has the first `matched` tokens. That length alone may
    end within a block.
    """
    groups, size = len(tables.windows), tables.block_size
    blocks = np.full((groups, len(ids)), NO_BLOCK, np.int32)
    lengths, count = np.empty(len(ids) + 2, np.int32), 0
    found_from = np.zeros(groups, np.int64)  # each group has every block from here to `index`
    for index in range(len(ids) + 1):
        at_boundary, within = True, matched // size == index and matched % size > 0
        for group in range(groups):
            at_boundary &= found_from[group] <= _first_read(tables, group, index * size)
            within &= found_from[group] <= _first_read(tables, group, matched)
            within &= tables.first[source, group] <= index
            if index == len(ids):
                continue
            if tables.first[source, group] <= index < matched // size:
                blocks[group, index] = tables.blocks[source, group, index]
            else:
                blocks[group, index] = find(pool, _key(tables, ids[index], group))
            if blocks[group, index] == NO_BLOCK:
                found_from[group] = index + 1
        for length, usable in ((index * size, at_boundary), (np.int64(matched), within)):
            lengths[count] = length
            count += usable
    return blocks, lengths[:count]


@compiled
def find_partial_blocks(pool: Pool, tables: Tables, prefix_id: int) -> np.ndarray:
    """Each group's cached block for a prefix that ends within one, or NO_BLOCK."""
    blocks = np.empty(len(tables.windows), np.int32)
    for group in range(len(blocks)):
        blocks[group] = find(pool, _key(tables, prefix_id, group))
    return blocks


@compiled
def count_in_use(pool: Pool, tables: Tables, blocks: np.ndarray, length: int) -> int:
    """How many of the blocks that `share_prefix` would share are not free."""
    count = 0
    for group in range(len(blocks)):
        for index in range(_first_read(tables, group, length), length // tables.block_size):
            count += pool.blocks[blocks[group, index]].ref_count > 0
    return count


@compiled
def share_prefix(
    pool: Pool, tables: Tables, seq_id: int, blocks: np.ndarray, partial_blocks: np.ndarray, length: int
) -> np.ndarray:
    """Start a sequence's tables with a prefix. Returns the copies that give it its own last block.

    A partial block that is free is taken over instead.
    """
    size, groups = tables.block_size, len(blocks)
    full, rest = length // size, length % size
    tables.computed[seq_id] = length
    for group in range(groups):
        tables.first[seq_id, group], tables.stop[seq_id, group] = _first_read(tables, group, length), full
        for index in range(tables.first[seq_id, group], full):
            tables.blocks[seq_id, group, index] = blocks[group, index]
            share(pool, blocks[group, index])
    copies, count = np.empty((groups * rest, 3), np.int32), 0
    for group, source in enumerate(partial_blocks):
        tables.stop[seq_id, group] += 1
        if pool.blocks[source].ref_count == 0:
            share(pool, source)
            evict(pool, source)
            tables.blocks[seq_id, group, full] = source
            continue
        target = tables.blocks[seq_id, group, full] = take(pool)
        for i in range(rest):
            copies[count, 0], copies[count, 1], copies[count, 2] = group, source * size + i, target * size + i
            count += 1
    return copies[:count]


@called
def _grow(pool: Pool, tables: Tables, seq_id: int, group: int, length: int) -> int:
    """Add blocks for so many tokens, while they last. Returns the length that the table can hold."""
    while tables.stop[seq_id, group] * tables.block_size < length and pool.free[0]:
        tables.blocks[seq_id, group, tables.stop[seq_id, group]] = take(pool)
        tables.stop[seq_id, group] += 1
    return tables.stop[seq_id, group] * tables.block_size


@compiled
def reserve(pool: Pool, tables: Tables, seq_ids: np.ndarray, lengths: np.ndarray, max_chunks: np.ndarray) -> np.ndarray:
    chunks = np.empty(len(seq_ids), np.int32)
    for i, seq_id in enumerate(seq_ids):
        length = np.int64(lengths[seq_id])
        chunk = chunks[i] = min(length - tables.computed[seq_id], max_chunks[seq_id])
        for group in range(len(tables.windows)):
            wanted = tables.computed[seq_id] + chunk if tables.windows[group] else length
            if tables.stop[seq_id, group] * tables.block_size < wanted:
                chunks[i] *= _grow(pool, tables, seq_id, group, wanted) >= wanted
    return chunks


@compiled
def reserve_drafts(
    pool: Pool, tables: Tables, seq_ids: np.ndarray, lengths: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    granted = counts.copy()
    for i, seq_id in enumerate(seq_ids):
        for group in range(len(tables.windows)):
            wanted = lengths[seq_id] + granted[i]
            if granted[i] and tables.stop[seq_id, group] * tables.block_size < wanted:
                granted[i] -= max(wanted - _grow(pool, tables, seq_id, group, wanted), 0)
    return granted


@compiled
def advance(tables: Tables, seq_ids: np.ndarray, counts: np.ndarray, paths: AcceptedPaths) -> np.ndarray:
    """Returns the KV slots to copy: a tree's nodes were stored in the draft's order, not the path's."""
    groups = len(tables.windows)
    copies, count = np.empty((paths.counts.sum() * groups, 3), np.int32), 0
    for i, seq_id in enumerate(seq_ids):
        draft_start, drafted = tables.computed[seq_id] + counts[i], max(paths.counts[i] - 1, 0)
        tables.computed[seq_id] = draft_start + drafted
        for depth in range(drafted):
            for group in range(groups if paths.nodes[i, depth] != depth else 0):
                copies[count, 0] = group
                copies[count, 1] = _slot(tables, seq_id, group, draft_start + paths.nodes[i, depth])
                copies[count, 2] = _slot(tables, seq_id, group, draft_start + depth)
                count += 1
    return copies[:count]


@compiled
def slide_windows(pool: Pool, tables: Tables, seq_ids: np.ndarray, marks: np.ndarray, ids: np.ndarray) -> None:
    """Release the blocks that have left a window, into the cache if they have an entry in `ids` [S, W].

    A window is kept for the last computed token too, since a sample's children compute their prompt's last token
    again. It does not pass the sequence's mark.
    """
    for seq_id in seq_ids:
        last = min(tables.computed[seq_id], marks[seq_id]) - 1
        for group in range(len(tables.windows)):
            for index in range(tables.first[seq_id, group], _first_read(tables, group, last)):
                release(pool, tables.blocks[seq_id, group, index], _key(tables, ids[seq_id, index], group))
                tables.first[seq_id, group] += 1


@compiled
def release_all(pool: Pool, tables: Tables, seq_id: int, ids: np.ndarray) -> None:
    """Release a sequence's blocks, and cache the first ones under these prefix ids."""
    for index in range(tables.stop[seq_id].max() - 1, -1, -1):  # so that a prefix is evicted from its end
        for group in range(len(tables.windows)):
            if tables.first[seq_id, group] <= index < tables.stop[seq_id, group]:
                key = _key(tables, ids[index], group) if index < len(ids) else NO_KEY
                release(pool, tables.blocks[seq_id, group, index], key)
    for group in range(len(tables.windows)):
        tables.first[seq_id, group] = tables.stop[seq_id, group] = 0
    tables.computed[seq_id] = 0
