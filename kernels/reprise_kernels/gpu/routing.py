"""The kernels around the experts' matmuls: choosing a row's experts, sorting by expert, and adding a row's terms.

A row and one of its experts are a pair, numbered `row * TOP_K + rank`. Nothing here is atomic, and no count returns to
the host, so a recorded graph serves any routing.
"""

from __future__ import annotations

import triton
import triton.language as tl

from reprise_kernels.gpu.arithmetic import exact_exp, sigmoid


@triton.jit
def route_kernel(
    count: tl.tensor,
    logits: tl.tensor,
    scales: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALISE: tl.constexpr,
    EXACT: tl.constexpr,
    STRIDE: tl.constexpr,
    HEIGHT: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Each pair's expert and weight. A row's softmax is summed in one tree, set by the tile and the warps.

    With EXACT it is summed one by one: the chosen experts by rank, or all of them by number.
    """
    rows, top = tl.load(count), tl.program_id(0) * HEIGHT
    if top >= rows:
        return
    row, expert = (top + tl.arange(0, HEIGHT))[:, None], tl.arange(0, SPAN)[None, :]
    cells = (row < rows) & (expert < EXPERTS)
    logit = tl.load(logits + row * STRIDE + expert, mask=cells, other=0.0)
    key = tl.where(cells, tl.where(logit == logit, logit, float("inf")), -float("inf"))
    rank = tl.full((HEIGHT, SPAN), TOP_K, tl.int32)
    largest, total = tl.max(key, axis=1)[:, None], tl.zeros((HEIGHT, 1), tl.float32)
    for turn in range(TOP_K):
        left = cells & (rank == TOP_K)
        best = tl.max(tl.where(left, key, -float("inf")), axis=1)[:, None]
        lowest = tl.min(tl.where(left & (key == best), expert, SPAN), axis=1)[:, None]
        rank = tl.where(expert == lowest, turn, rank)
        if EXACT and NORMALISE:
            total += exact_exp(best - largest)

    taken = rank < TOP_K
    if EXACT:
        if not NORMALISE:
            for each in tl.range(EXPERTS, loop_unroll_factor=8):
                total += exact_exp(tl.load(logits + row * STRIDE + each, mask=row < rows, other=0.0) - largest)
        share = tl.div_rn(exact_exp(logit - largest), total)
    else:
        power = tl.exp(logit - largest)
        share = power / tl.sum(tl.where(taken if NORMALISE else cells, power, 0.0), axis=1)[:, None]
    weight = share * tl.load(scales + expert, mask=expert < EXPERTS, other=0.0)
    tl.store(chosen + row * TOP_K + rank, tl.broadcast_to(expert, (HEIGHT, SPAN)), mask=taken)
    tl.store(weights + row * TOP_K + rank, weight, mask=taken)


@triton.jit
def group_kernel(
    count: tl.tensor,
    chosen: tl.tensor,
    order: tl.tensor,
    firsts: tl.tensor,
    sizes: tl.tensor,
    TOP_K: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One program for each expert lists its pairs in `order`, after those of all lower experts."""
    expert, pairs = tl.program_id(0), tl.load(count) * TOP_K
    first = 0
    for start in range(0, pairs, CHUNK):
        pair = start + tl.arange(0, CHUNK)
        first += tl.sum((tl.load(chosen + pair, mask=pair < pairs, other=expert) < expert).to(tl.int32))
    size = 0
    for start in range(0, pairs, CHUNK):
        pair = start + tl.arange(0, CHUNK)
        own = tl.load(chosen + pair, mask=pair < pairs, other=-1) == expert
        tl.store(order + first + size + tl.cumsum(own.to(tl.int32), 0) - 1, pair, mask=own)
        size += tl.sum(own.to(tl.int32))
    tl.store(firsts + expert, first)
    tl.store(sizes + expert, size)


@triton.jit
def combine_kernel(
    count: tl.tensor,
    terms: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    shared: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    LOGITS_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    HEIGHT: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """An output is the float32 chain `fma(weight, term, ...)` by rank from 0, and then the shared expert's term."""
    ACROSS: tl.constexpr = (WIDTH + SPAN - 1) // SPAN
    rows, top = tl.load(count), tl.program_id(0) // ACROSS * HEIGHT
    if top >= rows:
        return
    row = (top + tl.arange(0, HEIGHT)).to(tl.int64)[:, None]
    column = (tl.program_id(0) % ACROSS * SPAN + tl.arange(0, SPAN))[None, :]
    live = row < rows
    cells = live & (column < WIDTH)
    total = tl.zeros((HEIGHT, SPAN), tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = row * TOP_K + rank
        term = tl.load(terms + pair * STRIDE + column, mask=cells, other=0.0).to(tl.float32)
        total = tl.fma(tl.load(weights + pair, mask=live, other=0.0), term, total)
    if shared is not None:
        logit = tl.load(logits + row * LOGITS_STRIDE + EXPERTS, mask=live, other=0.0)
        term = tl.load(shared + row * STRIDE + column, mask=cells, other=0.0).to(tl.float32)
        total = tl.fma(sigmoid(logit), term, total)
    tl.store(out + row * STRIDE + column, total, mask=cells)
