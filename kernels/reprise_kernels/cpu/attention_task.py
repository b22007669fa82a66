"""One task of `attention.py`: its tokens, the pages that they read and prefetch, and the layout of its scratch."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from reprise_kernels.compiling import inlined
from reprise_kernels.cpu.kv import BLOCK
from reprise_kernels.cpu.program import ALL, Count
from reprise_kernels.cpu.simd import (
    F32,
    I32,
    I64,
    LANES,
    U16,
    address_of,
    at,
    floats,
    lanes,
    load,
    retyped,
    store,
    where,
)
from reprise_kernels.cpu.tile import STREAMS

CHUNK = 16  # the most tokens in a task
KEYS, VALUES = range(2)  # a page's halves
# Blocks from the one that is read to the one that is prefetched. A whole context ahead would overflow the cache.
_AHEAD = 8


class Attention(NamedTuple):
    qkv: F32
    stride: int
    layer: U16
    block_stride: int
    kv_group: int  # of the layer
    kv_groups: int  # of the cache
    group: int  # query heads for each KV head
    kv_heads: int
    size: int
    padded: int
    scale: float
    window: int  # ALL if there is none
    has_sinks: int
    sinks: F32
    out: F32
    out_stride: int


class Reader(NamedTuple):
    """One KV head's pages in a block table, and the rows that read them: the head's query heads, for each token."""

    pages: U16
    blocks: I32
    block_stride: int
    padded: int
    rows: int
    strip: int  # floats from one strip to the next. A strip has 16 for each row of the whole task.
    queries: F32  # a strip for each 16 of the head
    scores: F32  # a strip for each block
    maxima: F32  # [rows, 16] the greatest scores so far, by lane
    sums: F32  # [rows, 16] of the softmax weights, by lane
    weighted: F32  # [rows, padded]
    next_pages: I64  # for each block, the address of a page to prefetch
    branch: I32  # room for `list_branch`


class Tokens(NamedTuple):
    """A chunk's tokens of one sequence."""

    first_row: np.int64
    size: int
    shift: int  # from a row to its KV index
    first_block: int  # that any of them sees, after those that the chunk's sequences share
    stop_block: int
    # Every one of them sees the KV indices [seen_first, seen_stop), and has them in logical order.
    seen_first: int
    seen_stop: int


def scratch_floats(group: int, padded: int, kv_indices: int, step_tokens: int) -> int:
    return (
        CHUNK * group * (2 * padded + 2 * LANES + kv_indices + BLOCK)
        + 2 * (kv_indices // BLOCK + 2 * STREAMS)
        + step_tokens
    )


@inlined
def score_offset(reader: Reader, row: int, kv_index: int) -> int:
    return kv_index // BLOCK * reader.strip + row * BLOCK + kv_index % BLOCK


@inlined
def _block_table(op: Any, step: Any, sequence: int) -> I32:
    return at(step.blocks, (sequence * op.kv_groups + op.kv_group) * step.blocks_stride)


@inlined
def _head_pages(op: Any, head: int) -> U16:
    return at(op.layer, head * 2 * op.padded * BLOCK)


@inlined
def blocks_up_to(step: Any, sequence: int, stop_row: int) -> int:
    """How many blocks the sequence has, with its rows before `stop_row`."""
    rows = min(stop_row, step.starts[sequence + 1]) - step.starts[sequence]
    return (step.cached[sequence] + rows + BLOCK - 1) // BLOCK


@inlined
def shared_blocks(op: Any, step: Any, first: int, stop: int) -> int:
    """How many full blocks the sequences [first, stop) begin with alike. Behind a window a table holds nothing."""
    if stop - first == 1 or op.window != ALL:
        return 0
    leaders, count = _block_table(op, step, first), step.cached[first] // BLOCK
    for sequence in range(first + 1, stop):
        own, most, count = _block_table(op, step, sequence), min(count, step.cached[sequence] // BLOCK), 0
        while count < most and own[count] == leaders[count]:
            count += 1
    return count


@inlined
def list_branch(step: Any, row: int, shift: int, kv_indices: I32) -> int:
    """List the KV indices of the row and its ancestors, nearest first, while those are not their positions."""
    length = 0
    while step.positions[row] != row + shift:
        kv_indices[length] = row + shift
        length += 1
        row = step.parents[row]
    return length


@inlined
def part_of(op: Any, step: Any, whole: Reader, chunk: I32, sequence: int, shared: int) -> tuple[Reader, Tokens]:
    """One sequence's rows of a task, and its tokens."""
    first_row, stop_row = max(chunk[1], step.starts[sequence]), min(chunk[1] + chunk[2], step.starts[sequence + 1])
    shift = step.cached[sequence] - step.starts[sequence]
    earliest, seen_first, seen_stop = stop_row + shift, 0, stop_row + shift
    for row in range(first_row, stop_row):
        first = max(step.positions[row] + 1 - op.window, shared * BLOCK)
        earliest, seen_first = min(earliest, first), max(seen_first, first)
        seen_stop = min(seen_stop, step.positions[row] + 1 - list_branch(step, row, shift, whole.branch))
    if seen_first >= seen_stop:
        seen_first = seen_stop = shared * BLOCK
    top, count = (first_row - chunk[1]) * op.group, stop_row - first_row
    reader = Reader(
        pages=whole.pages,
        blocks=_block_table(op, step, sequence),
        block_stride=whole.block_stride,
        padded=whole.padded,
        rows=count * op.group,
        strip=whole.strip,
        queries=at(whole.queries, top * LANES),
        scores=at(whole.scores, top * BLOCK),
        maxima=at(whole.maxima, top * LANES),
        sums=at(whole.sums, top * LANES),
        weighted=at(whole.weighted, top * whole.padded),
        next_pages=whole.next_pages,
        branch=whole.branch,
    )
    stop_block = blocks_up_to(step, sequence, stop_row)
    return reader, Tokens(np.int64(first_row), count, shift, earliest // BLOCK, stop_block, seen_first, seen_stop)


@inlined
def plan_prefetch(
    op: Any, step: Any, task: int, reader: Reader, first: int, stop: int, half: int, following: int, shared: int
) -> None:
    """Have the keys or the values of the blocks [first, stop) prefetch those that are read _AHEAD blocks later.

    After them comes the sequence `following`, past the `shared` blocks. After the chunk's last keys come its first
    values, and after its last values the next task's first keys.
    """
    chunk, next_half = at(step.chunks, 3 * (task // op.kv_heads)), half
    if step.starts[following] >= chunk[1] + chunk[2]:
        next_half = KEYS if half == VALUES else VALUES
        if half == VALUES:
            task = min(task + 1, step.counts[Count.CHUNKS.value] * op.kv_heads - 1)
            chunk = at(step.chunks, 3 * (task // op.kv_heads))
        following, shared = chunk[0], 0
    # The tiles add the offset of the half that they read.
    next_pages = at(_head_pages(op, task % op.kv_heads), (next_half - half) * op.padded * BLOCK)
    next_blocks = _block_table(op, step, following)
    next_first = max((step.cached[following] + 1 - op.window) // BLOCK, shared)
    next_last = blocks_up_to(step, following, chunk[1] + chunk[2]) - 1
    for index in range(first // STREAMS * STREAMS, stop + STREAMS):
        ahead = index + min(_AHEAD, stop - first)
        if ahead < stop:
            page = at(reader.pages, reader.blocks[ahead] * op.block_stride)
        else:
            page = at(next_pages, next_blocks[min(next_first + ahead - stop, next_last)] * op.block_stride)
        reader.next_pages[index] = address_of(page)


@inlined
def begin_task(op: Any, step: Any, chunk: I32, head: int, blocks: int, scratch: F32) -> Reader:
    """Lay out the scratch for so many blocks, and copy the queries into it."""
    rows = chunk[2] * op.group
    maxima = at(scratch, 2 * rows * op.padded)
    scores = at(maxima, 2 * rows * LANES)
    next_pages = retyped(at(scores, rows * blocks * BLOCK), np.int64)
    whole = Reader(
        pages=_head_pages(op, head),
        blocks=_block_table(op, step, chunk[0]),
        block_stride=op.block_stride,
        padded=op.padded,
        rows=rows,
        strip=rows * LANES,
        queries=scratch,
        scores=scores,
        maxima=maxima,
        sums=at(maxima, rows * LANES),
        weighted=at(scratch, rows * op.padded),
        next_pages=next_pages,
        branch=retyped(at(next_pages, blocks + STREAMS), np.int32),
    )
    for token in range(chunk[2]):
        for member in range(op.group):
            query = at(op.qkv, (chunk[1] + token) * op.stride + (head * op.group + member) * op.size)
            row = token * op.group + member
            store(maxima, row * LANES, floats(-np.inf))
            store(whole.sums, row * LANES, floats(0))
            for i in range(0, op.padded, LANES):
                store(whole.queries, i * rows + row * LANES, where(lanes() < op.size - i, load(query, i), 0.0))
                store(whole.weighted, row * op.padded + i, floats(0))
    return whole
