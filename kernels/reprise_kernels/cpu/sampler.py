"""The sampler: a task makes one draw, as `SamplingMetadata` describes it.

A mass is summed by lane, token % 16, over ascending tokens, and then by `total`. Nothing is sorted: top-k keeps a
heap, and top-p tests the winner. If a token wins among more than the allowed ones and is allowed, it wins among the
allowed; if it is not, it and all that rank after it are dropped, and the draw is made again with the same noise.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from reprise_kernels.compiling import called, inlined
from reprise_kernels.cpu.arithmetic import exp, log, maximum
from reprise_kernels.cpu.gumbel import GROUP, gumbel_argmax
from reprise_kernels.cpu.program import kernel
from reprise_kernels.cpu.simd import (
    F32,
    I32,
    LANES,
    Vec,
    any_of,
    at,
    floats,
    fma,
    greatest,
    lanes,
    load,
    retyped,
    store,
    total,
    where,
    words,
)
from reprise_kernels.interface import MAX_ALTERNATIVES, NOT_FINITE, NOTHING_ALLOWED


class Sample(NamedTuple):
    logits: F32
    stride: int
    vocabulary: int


def scratch_floats(vocabulary: int) -> int:
    return 2 * (vocabulary + GROUP) + LANES


@inlined
def _highest(x: F32, size: int) -> float:
    best = floats(-np.inf)
    for i in range(0, size, LANES):
        best = maximum(load(x, i), best)
    return greatest(best)


@inlined
def _is_finite(x: F32, count: int) -> bool:
    zeros = floats(0)
    for i in range(0, count, LANES):
        zeros = fma(where(lanes() < count - i, load(x, i), 0.0), 0.0, zeros)
    return total(zeros) == 0


@inlined
def _ranks_before(values: Vec, first: int, value: float, token: int) -> Vec:
    return (values > value) | ((values == value) & (lanes() < token - first))


@called
def _mass(x: F32, size: int, top: float, inv_temp: float, value: float, token: int) -> float:
    """The sum of exp(z) over the tokens that rank before one with this value and id."""
    sums = floats(0)
    for i in range(0, size, LANES):
        counted = _ranks_before(load(x, i), i, value, token)
        if any_of(counted):
            sums = sums + where(counted, exp((load(x, i) - top) * inv_temp), 0.0)
    return total(sums)


@inlined
def _keep_before(x: F32, size: int, value: float, token: int) -> None:
    for i in range(0, size, LANES):
        store(x, i, where(_ranks_before(load(x, i), i, value, token), load(x, i), -np.inf))


@inlined
def _is_worse(x: F32, a: int, b: int) -> bool:
    return x[a] < x[b] or (x[a] == x[b] and a > b)


@called
def _sift_down(x: F32, heap: I32, count: int, node: int, token: int) -> None:
    while 2 * node + 1 < count:
        child = 2 * node + 1
        if child + 1 < count and _is_worse(x, heap[child + 1], heap[child]):
            child += 1
        if not _is_worse(x, heap[child], token):
            break
        heap[node] = heap[child]
        node = child
    heap[node] = token


@called
def _select_top(x: F32, size: int, count: int, heap: I32) -> None:
    """Leave the `count` best tokens in a heap whose root is the worst of them."""
    for node in range(count - 1, -1, -1):
        _sift_down(x, heap, count, node, node)
    for i in range(count // LANES * LANES, size, LANES):
        if any_of(load(x, i) > x[heap[0]]):
            for token in range(max(i, count), i + LANES):
                if x[token] > x[heap[0]]:
                    _sift_down(x, heap, count, 0, token)


@inlined
def _apply_edits(step: Any, row: int, vocabulary: int, x: F32) -> None:
    for edit in range(step.edit_starts[row], step.edit_starts[row + 1]):
        token, values = step.edit_tokens[edit], at(step.edit_values, 3 * edit)
        value = x[token] + values[0]
        x[token] = (value / values[1] if value > 0 else value * values[1]) - values[2]
    if step.mask_rows[row] >= 0:
        mask = at(step.masks, step.mask_rows[row] * ((vocabulary + 31) // 32))
        for i in range(0, vocabulary, LANES):
            allowed = (words(mask[i // 32] >> i % 32) >> lanes()) & 1
            store(x, i, where(allowed > 0, load(x, i), -np.inf))


@inlined
def _sample_token(step: Any, row: int, vocabulary: int, size: int, x: F32, heap: I32, spare: F32) -> int:
    top = _highest(x, size)
    if top == -np.inf:
        return NOTHING_ALLOWED
    if top == np.inf:
        return NOT_FINITE
    if step.temperature[row] == 0:
        _select_top(x, size, 1, heap)
        return heap[0]
    inv_temp = np.float32(1) / step.temperature[row]
    if step.min_p[row] > 0:
        for i in range(0, size, LANES):
            store(x, i, where(exp((load(x, i) - top) * inv_temp) >= step.min_p[row], load(x, i), -np.inf))
    if 0 < step.top_k[row] < vocabulary:
        _select_top(x, size, np.int64(step.top_k[row]), heap)
        _keep_before(x, size, x[heap[0]], heap[0] + 1)
    nucleus = np.float32(0)
    if step.top_p[row] < 1:
        nucleus = step.top_p[row] * _mass(x, size, top, inv_temp, np.float32(-np.inf), np.int64(0))
    while True:
        token = gumbel_argmax(x, size, top, inv_temp, step.seeds[row], step.indices[row], spare)
        if step.top_p[row] >= 1:
            return token
        before = _mass(x, size, top, inv_temp, x[token], token)
        if before < nucleus or before == 0:
            return token
        _keep_before(x, size, x[token], token)


@inlined
def _write_logprobs(step: Any, row: int, vocabulary: int, size: int, x: F32, heap: I32) -> None:
    top = _highest(x, size)
    normaliser = greatest(log(floats(_mass(x, size, top, np.float32(1), np.float32(-np.inf), np.int64(0)))))
    step.sampled_logprobs[row] = x[step.sampled_tokens[row]] - top - normaliser
    count = min(step.logprobs[row], vocabulary)
    if count:
        _select_top(x, size, count, heap)
    for rank in range(count - 1, -1, -1):
        step.top_tokens[row * MAX_ALTERNATIVES + rank] = heap[0]
        step.top_logprobs[row * MAX_ALTERNATIVES + rank] = x[heap[0]] - top - normaliser
        _sift_down(x, heap, rank, np.int64(0), np.int64(heap[rank]))


@kernel(Sample)
def sample(arguments: Any, view: Any, row: int, scratch: F32) -> None:
    op, step = arguments[0], view[0]
    logits, size = at(op.logits, row * op.stride), (op.vocabulary + GROUP - 1) // GROUP * GROUP
    if not _is_finite(logits, op.vocabulary):
        step.sampled_tokens[row] = NOT_FINITE
        return
    for i in range(op.vocabulary, size):
        logits[i] = -np.inf
    heap, spare = retyped(at(scratch, size), np.int32), at(scratch, 2 * size)
    x = logits
    edits = step.edit_starts[row] < step.edit_starts[row + 1] or step.mask_rows[row] >= 0
    if edits or step.min_p[row] > 0 or step.top_k[row] > 0 or step.top_p[row] < 1:
        x = scratch
        for i in range(0, size, LANES):
            store(x, i, load(logits, i))
        _apply_edits(step, row, op.vocabulary, x)
    step.sampled_tokens[row] = _sample_token(step, row, op.vocabulary, size, x, heap, spare)
    if step.logprobs[row] >= 0 and step.sampled_tokens[row] >= 0:
        _write_logprobs(step, row, op.vocabulary, size, logits, heap)
