"""Paged grouped-query attention, the same for prefill, decoding, paths and trees.

For one query head of one token, over its visible logical positions t:

- score[t] is the chain of fused multiply-adds of q[d] * key[t, d] over ascending d, times the scale;
- p[t] = exp(score[t] - max score), and lane t % 16 adds p[t] over ascending t, before `total` adds the lanes;
- out[d] is the chain of p[t] * value[t, d] over ascending t, divided by that sum.

A task is one KV head for a few tokens of a sequence, so a page is read once for all the heads and tokens that
share it. Slots that a token does not see are selected away or never read; they are not multiplied by zero.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from reprise_kernels.compiling import inlined
from reprise_kernels.cpu.arithmetic import exp, maximum
from reprise_kernels.cpu.kv import BLOCK
from reprise_kernels.cpu.program import kernel
from reprise_kernels.cpu.simd import (
    F32,
    I32,
    LANES,
    U16,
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
from reprise_kernels.cpu.tile import HEIGHT, add_paged, multiply_keys

CHUNK = 16  # the most tokens in a task
_SPAN = 128  # positions whose values stay in the first-level cache while every row takes them in


class Attention(NamedTuple):
    qkv: F32
    stride: int
    layer: U16
    group: int  # query heads for each KV head
    kv_heads: int
    size: int
    padded: int
    scale: float
    window: int  # positive
    out: F32
    out_stride: int


def scratch_floats(group: int, padded: int, places: int, step_tokens: int) -> int:
    return CHUNK * group * (2 * padded + LANES + places + 3 * BLOCK) + step_tokens


@inlined
def _score(
    op: Any, pages: U16, blocks: I32, first: int, stop: int, queries: F32, rows: int, out: F32, stride: int
) -> None:
    block_stride, tiles = op.kv_heads * 2 * op.padded * BLOCK, (rows + HEIGHT - 1) // HEIGHT
    last = (stop - 1) // BLOCK
    for index in range(first // BLOCK, last + 1):
        keys = at(pages, blocks[index] * block_stride)
        ahead = at(pages, blocks[min(index + 1, last)] * block_stride)
        for top in range(0, rows, HEIGHT):
            source, target = at(queries, top * op.padded), at(out, top * stride + index * BLOCK)
            share = at(ahead, 2 * LANES * op.padded * (top // HEIGHT) // tiles)
            pace = (2 * LANES + tiles - 1) // tiles
            multiply_keys(min(HEIGHT, rows - top), source, op.padded, target, stride, keys, op.padded, share, pace)


@inlined
def _soften(scores: F32, first: int, stop: int, scale: float) -> float:
    """Turn scores[first:stop] into weights, and return their sum."""
    best = floats(-np.inf)
    for t in range(first // LANES * LANES, stop, LANES):
        score = where((lanes() >= first - t) & (lanes() < stop - t), load(scores, t) * scale, -np.inf)
        store(scores, t, score)
        best = maximum(score, best)
    top, sums = greatest(best), floats(0)
    for t in range(first // LANES * LANES, stop, LANES):
        weights = exp(load(scores, t) - top)
        store(scores, t, weights)
        sums = sums + weights
    return total(sums)


@njit(error_model="numpy")
def _mix(
    op: Any, pages: U16, blocks: I32, first: int, stop: int, weights: F32, stride: int, rows: int, out: F32
) -> None:
    """Continue the chains of these rows over the places [first, stop)."""
    block_stride = op.kv_heads * 2 * op.padded * BLOCK
    for begin in range(first, stop, _SPAN):
        end = min(begin + _SPAN, stop)
        for i in range(0, op.padded, LANES):
            values = at(pages, (op.padded + i) * BLOCK)
            for top in range(0, rows, HEIGHT):
                source, target = at(weights, top * stride), at(out, top * op.padded + i)
                height = min(HEIGHT, rows - top)
                add_paged(height, source, stride, target, op.padded, values, blocks, block_stride, begin, end)


@inlined
def _branch(step: Any, row: int, shift: int, places: I32) -> int:
    """List the places of the row and its ancestors, nearest first, while they differ from their positions."""
    length = 0
    while step.positions[row] != row + shift:
        places[length] = row + shift
        length += 1
        row = step.parents[row]
    return length


@kernel(Attention)
def attend(arguments: Any, view: Any, task: int, scratch: F32) -> None:
    op, step = arguments[0], view[0]
    chunk, head = task // op.kv_heads, task % op.kv_heads
    sequence, first_row, tokens = step.chunks[3 * chunk], step.chunks[3 * chunk + 1], step.chunks[3 * chunk + 2]
    shift = step.cached[sequence] - step.starts[sequence]  # from a row to its place
    blocks, pages = at(step.blocks, sequence * step.blocks_stride), at(op.layer, head * 2 * op.padded * BLOCK)
    rows, stop = tokens * op.group, first_row + tokens + shift
    stride = ((stop + BLOCK - 1) // BLOCK | 1) * BLOCK  # odd, to spread the rows over the cache's sets
    queries, mixed, sums = scratch, at(scratch, rows * op.padded), at(scratch, 2 * rows * op.padded)
    scores = at(sums, rows * LANES)
    branch = retyped(at(scores, rows * stride), np.int32)

    # Every token sees the places [shared_first, shared_stop), and has them in logical order.
    earliest, shared_first, shared_stop = stop, 0, stop
    for token in range(tokens):
        row = first_row + token
        first = max(step.positions[row] + 1 - op.window, 0)
        earliest, shared_first = min(earliest, first), max(shared_first, first)
        shared_stop = min(shared_stop, step.positions[row] + 1 - _branch(step, row, shift, branch))
        for member in range(op.group):
            query = at(op.qkv, row * op.stride + (head * op.group + member) * op.size)
            for i in range(0, op.padded, LANES):
                place = (token * op.group + member) * op.padded + i
                store(queries, place, where(lanes() < op.size - i, load(query, i), 0.0))
                store(mixed, place, floats(0))
    if shared_first >= shared_stop:
        shared_first = shared_stop = 0
    _score(op, pages, blocks, earliest, stop, queries, rows, scores, stride)

    for token in range(tokens):
        position, length = step.positions[first_row + token], _branch(step, first_row + token, shift, branch)
        first = max(position + 1 - op.window, 0)
        for row in range(token * op.group, (token + 1) * op.group):
            own = at(scores, row * stride)
            for back in range(min(length, op.window) - 1, -1, -1):
                own[position - back] = own[branch[back]]
            sums[row] = _soften(own, first, position + 1, op.scale)
        weights, out = at(scores, token * op.group * stride), at(mixed, token * op.group * op.padded)
        _mix(op, pages, blocks, first, shared_first, weights, stride, op.group, out)
    _mix(op, pages, blocks, shared_first, shared_stop, scores, stride, rows, mixed)

    for token in range(tokens):
        position, length = step.positions[first_row + token], _branch(step, first_row + token, shift, branch)
        first = max(position + 1 - op.window, shared_stop)
        weights, out = at(scores, token * op.group * stride), at(mixed, token * op.group * op.padded)
        _mix(op, pages, blocks, first, position + 1 - length, weights, stride, op.group, out)
        for back in range(min(length, op.window) - 1, -1, -1):
            place = np.int64(branch[back])
            _mix(op, pages, blocks, place, place + 1, at(weights, position - back - place), stride, op.group, out)
        for member in range(op.group):
            target = at(op.out, (first_row + token) * op.out_stride + (head * op.group + member) * op.size)
            divisor = sums[token * op.group + member]
            for i in range(op.size):
                target[i] = out[member * op.padded + i] / divisor
