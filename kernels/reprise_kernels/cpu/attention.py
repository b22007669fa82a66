"""Paged grouped-query attention, the same for prefill, decoding, paths and trees.

For one query head of one token, over its visible logical positions t:

- score[t] is the chain of fused multiply-adds of q[d] * key[t, d] over ascending d, times the scale;
- p[t] = exp(score[t] - max score), and lane t % 16 adds p[t] over ascending t, before `total` adds the lanes;
- a sink's exp(sink - max score) is added to that sum last;
- out[d] is the chain of p[t] * value[t, d] over ascending t, divided by that sum.

A task is one KV head for a few tokens of a sequence, so a page is read once for all the heads and tokens that
share it. Its queries and scores are in strips, as `tile.py` reads them, and it prefetches the next task's pages.
Slots that a token does not see are selected away or never read; they are not multiplied by zero.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from reprise_kernels.compiling import called, inlined
from reprise_kernels.cpu.arithmetic import exp, maximum
from reprise_kernels.cpu.kv import BLOCK
from reprise_kernels.cpu.program import Count, kernel
from reprise_kernels.cpu.simd import (
    F32,
    I32,
    I64,
    LANES,
    U16,
    address_of,
    at,
    floats,
    greatest,
    lanes,
    load,
    retyped,
    store,
    total,
    where,
)
from reprise_kernels.cpu.tile import HEIGHT, PAIRED_HEIGHT, STREAMS, add_paged, multiply_keys

CHUNK = 16  # the most tokens in a task
_NO_PREFETCH = -(1 << 20)
_SPAN = 128  # positions whose values stay in the first-level cache while every row takes them in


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
    window: int  # positive
    has_sinks: int
    sinks: F32
    out: F32
    out_stride: int


class _Task(NamedTuple):
    """One KV head's pages, and the rows that read them: each of the head's query heads, for each token."""

    pages: U16
    blocks: I32
    block_stride: int
    padded: int
    rows: int
    scores: F32  # a strip for each block
    maxima: F32  # [rows, 16] the greatest scores so far, by lane
    weighted: F32  # [rows, padded]
    next_pages: I64  # for each block, the address of a page of the next task's


def scratch_floats(group: int, padded: int, kv_indices: int, step_tokens: int) -> int:
    return (
        CHUNK * group * (2 * padded + 2 * LANES + kv_indices + BLOCK)
        + 2 * (kv_indices // BLOCK + 2 * STREAMS)
        + step_tokens
    )


@inlined
def _offset(task: Any, row: int, kv_index: int) -> int:
    return (kv_index // BLOCK * task.rows + row) * BLOCK + kv_index % BLOCK


@inlined
def _block_table(op: Any, step: Any, sequence: int) -> I32:
    return at(step.blocks, (sequence * op.kv_groups + op.kv_group) * step.blocks_stride)


@inlined
def _update_maxima(task: Any, index: int) -> None:
    strip = at(task.scores, index * task.rows * BLOCK)
    for i in range(0, task.rows * LANES, LANES):
        store(task.maxima, i, maximum(load(strip, i), load(task.maxima, i)))


@inlined
def _plan_prefetch(op: Any, step: Any, number: int, task: Any, first: int, stop: int) -> None:
    """Have the blocks [first, stop) prefetch the last pages of the task `number`: its first may well be cached."""
    chunk = at(step.chunks, 3 * min(number // op.kv_heads, step.counts[Count.CHUNKS.value] - 1))
    last = (chunk[1] + chunk[2] + step.cached[chunk[0]] - step.starts[chunk[0]] - 1) // BLOCK
    blocks, pages = _block_table(op, step, chunk[0]), at(op.layer, number % op.kv_heads * 2 * op.padded * BLOCK)
    for index in range(first // STREAMS * STREAMS, stop + STREAMS):
        task.next_pages[index] = address_of(
            at(pages, blocks[min(max(index + last + 1 - stop, 0), last)] * task.block_stride)
        )


@inlined
def _score(task: Any, queries: F32, index: int, stop: int) -> int:
    """Score the block `index`, and perhaps the next one before `stop` with it. Returns how many."""
    keys, strips = at(task.pages, task.blocks[index] * task.block_stride), task.padded // LANES
    step, group = task.rows * LANES, at(task.next_pages, index - index % STREAMS)
    out, quarter = at(task.scores, index * step), index % STREAMS * strips
    if task.rows <= PAIRED_HEIGHT and index % 2 == 0 and index + 1 < stop:
        next_keys = at(task.pages, task.blocks[index + 1] * task.block_stride)
        multiply_keys(2, task.rows, out, queries, step, strips, keys, next_keys, group, quarter)
        return 2
    for top in range(0, task.rows, HEIGHT):
        height, x = min(HEIGHT, task.rows - top), at(queries, top * LANES)
        multiply_keys(1, height, at(out, top * BLOCK), x, step, strips, keys, keys, group, quarter)
        quarter = _NO_PREFETCH
    return 1


@inlined
def _mask(task: Any, row: int, index: int, first: int, stop: int) -> None:
    """Select away a block's scores outside the positions [first, stop)."""
    kv_index, t = _offset(task, row, index * BLOCK), index * BLOCK
    store(
        task.scores,
        kv_index,
        where((lanes() >= first - t) & (lanes() < stop - t), load(task.scores, kv_index), -np.inf),
    )


@inlined
def _exponentiate(task: Any, first: int, stop: int, scale: float, sums: F32) -> None:
    """Turn these blocks' scores into softmax weights. The scale is positive, so can be applied to the maximum."""
    for i in range(0, task.rows * LANES, LANES):
        store(task.maxima, i, floats(greatest(load(task.maxima, i))) * scale)
        store(sums, i, floats(0))
    for index in range(first, stop):
        strip = at(task.scores, index * task.rows * BLOCK)
        for i in range(0, task.rows * LANES, LANES):
            weights = exp(load(strip, i) * scale - load(task.maxima, i))
            store(strip, i, weights)
            store(sums, i, load(sums, i) + weights)


@called
def _add_values(task: Any, row: int, rows: int, first: int, stop: int, moved: int) -> None:
    """Add the weighted values at the KV indices [first, stop). Their weights lie `moved` floats further on."""
    padded, blocks, stride, step, begin = task.padded, task.blocks, task.block_stride, task.rows * BLOCK, first
    paired, ahead = rows <= PAIRED_HEIGHT and padded % (2 * LANES) == 0, task.next_pages
    while begin < stop:
        end = min(begin // BLOCK * BLOCK + _SPAN, stop)
        for i in range(0, padded, 2 * LANES if paired else LANES):
            values = at(task.pages, (padded + i) * BLOCK)
            for top in range(row, row + rows, HEIGHT):
                out, x = at(task.weighted, top * padded + i), at(task.scores, top * BLOCK + moved)
                height = min(HEIGHT, row + rows - top)
                quarter = _NO_PREFETCH if top else (padded + i) // LANES * STREAMS
                if paired:
                    add_paged(2, height, out, padded, x, step, values, blocks, stride, begin, end, ahead, quarter)
                else:
                    add_paged(1, height, out, padded, x, step, values, blocks, stride, begin, end, ahead, quarter)
        begin = end


@inlined
def _list_branch(step: Any, row: int, shift: int, kv_indices: I32) -> int:
    """List the KV indices of the row and its ancestors, nearest first, while those are not their positions."""
    length = 0
    while step.positions[row] != row + shift:
        kv_indices[length] = row + shift
        length += 1
        row = step.parents[row]
    return length


@kernel(Attention)
def attend(arguments: Any, view: Any, number: int, scratch: F32) -> None:
    op, step = arguments[0], view[0]
    chunk, head = number // op.kv_heads, number % op.kv_heads
    sequence, first_row, tokens = step.chunks[3 * chunk], step.chunks[3 * chunk + 1], step.chunks[3 * chunk + 2]
    shift = step.cached[sequence] - step.starts[sequence]  # from a row to its KV index
    rows, stop, page = tokens * op.group, first_row + tokens + shift, 2 * op.padded * BLOCK
    queries, weighted, sums = scratch, at(scratch, rows * op.padded), at(scratch, 2 * rows * op.padded)
    maxima, scores = at(sums, rows * LANES), at(sums, 2 * rows * LANES)
    next_pages = retyped(at(scores, rows * (stop // BLOCK + 1) * BLOCK), np.int64)
    branch = retyped(at(next_pages, stop // BLOCK + 2 * STREAMS), np.int32)
    blocks = _block_table(op, step, sequence)
    task = _Task(
        at(op.layer, head * page), blocks, op.block_stride, op.padded, rows, scores, maxima, weighted, next_pages
    )

    # Every token sees the KV indices [shared_first, shared_stop), and has them in logical order.
    earliest, shared_first, shared_stop = stop, 0, stop
    for token in range(tokens):
        row = first_row + token
        first = max(step.positions[row] + 1 - op.window, 0)
        earliest, shared_first = min(earliest, first), max(shared_first, first)
        shared_stop = min(shared_stop, step.positions[row] + 1 - _list_branch(step, row, shift, branch))
        for member in range(op.group):
            query, own = at(op.qkv, row * op.stride + (head * op.group + member) * op.size), token * op.group + member
            store(maxima, own * LANES, floats(-np.inf))
            for i in range(0, op.padded, LANES):
                store(queries, i * rows + own * LANES, where(lanes() < op.size - i, load(query, i), 0.0))
                store(weighted, own * op.padded + i, floats(0))
    if shared_first >= shared_stop:
        shared_first = shared_stop = 0

    first_block, stop_block = earliest // BLOCK, (stop + BLOCK - 1) // BLOCK
    first_whole = max((shared_first + BLOCK - 1) // BLOCK, first_block)
    stop_whole = max(shared_stop // BLOCK, first_whole)
    _plan_prefetch(op, step, number + 1, task, first_block, stop_block)
    scored = first_block
    for index in range(first_block, stop_block):
        if index == scored:
            scored += _score(task, queries, index, stop_block)
        if first_whole <= index < stop_whole:
            _update_maxima(task, index)
    for token in range(tokens):
        position, length = step.positions[first_row + token], _list_branch(step, first_row + token, shift, branch)
        for row in range(token * op.group, (token + 1) * op.group):
            for back in range(min(length, op.window) - 1, -1, -1):
                scores[_offset(task, row, position - back)] = scores[_offset(task, row, branch[back])]
    for begin, end in ((first_block, first_whole), (stop_whole, stop_block)):
        for index in range(begin, end):
            for row in range(rows):
                position = step.positions[first_row + row // op.group]
                _mask(task, row, index, max(position + 1 - op.window, 0), position + 1)
            _update_maxima(task, index)
    _exponentiate(task, first_block, stop_block, op.scale, sums)

    zero = np.int64(0)  # a literal would compile `_add_values` again
    for token in range(tokens):
        first = max(step.positions[first_row + token] + 1 - op.window, 0)
        _add_values(task, token * op.group, op.group, first, shared_first, zero)
    _add_values(task, zero, rows, shared_first, shared_stop, zero)
    for token in range(tokens):
        position, length = step.positions[first_row + token], _list_branch(step, first_row + token, shift, branch)
        first, top = max(position + 1 - op.window, shared_stop), token * op.group
        _add_values(task, top, op.group, first, position + 1 - length, zero)
        for back in range(min(length, op.window) - 1, -1, -1):
            kv_index = np.int64(branch[back])
            moved = _offset(task, zero, position - back) - _offset(task, zero, kv_index)
            _add_values(task, top, op.group, kv_index, kv_index + 1, moved)
        for member in range(op.group):
            target = at(op.out, (first_row + token) * op.out_stride + (head * op.group + member) * op.size)
            divisor = floats(total(load(sums, (top + member) * LANES)))
            if op.has_sinks:
                sink = floats(op.sinks[head * op.group + member])
                divisor = divisor + exp(sink - load(maxima, (top + member) * LANES))
            for i in range(0, op.size, LANES):
                quotients = load(weighted, (top + member) * op.padded + i) / divisor
                if i + LANES <= op.size:
                    store(target, i, quotients)
                else:  # what follows is another task's
                    store(queries, 0, quotients)
                    for lane in range(op.size - i):
                        target[i + lane] = queries[lane]
