"""Products with packed weights, and the lookup of their rows.

A matrix [N, K] is stored as panels [N / 16, K, 16]. Output n of a row is the chain
`fma(x[K-1], w[n, K-1], ... fma(x[0], w[n, 0], 0))`, to which any bias is added.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numba import njit

from reprise_kernels.compiling import inlined
from reprise_kernels.cpu.arithmetic import exp
from reprise_kernels.cpu.halves import load_halves
from reprise_kernels.cpu.program import Count, kernel
from reprise_kernels.cpu.simd import F32, LANES, U16, Vec, at, fma, load, store
from reprise_kernels.cpu.tile import HEIGHT, multiply_bfloat16, multiply_float16

PLAIN, BIASED, SILU, GELU = range(4)
TASK_PANELS = 2  # a gate's panel and its partner, or any two
_AHEAD = 1024  # elements; how far a single pass over the weights prefetches


class Product(NamedTuple):
    x: F32
    x_stride: int
    panels: U16
    depth: int
    bfloat: int
    across: int  # tasks for each block of rows
    rows: int  # a `Count`
    grain: int  # the most rows in a block
    ending: int
    bias: F32
    out: F32
    out_stride: int


@njit(error_model="numpy")
def _multiply_panel(op: Any, x: F32, rows: int, panel: U16, out: F32, out_stride: int) -> None:
    """Tiles of even height, as a short one is bound by latency. Together they prefetch the next panel."""
    tiles = (rows + HEIGHT - 1) // HEIGHT
    pace = (LANES + tiles - 1) // tiles
    lead = _AHEAD if tiles == 1 else op.depth * LANES
    first = 0
    for tile in range(tiles):
        stop = rows * (tile + 1) // tiles
        source, target = at(x, first * op.x_stride), at(out, first * out_stride)
        ahead = at(panel, lead + op.depth * LANES * tile // tiles)
        if op.bfloat:
            multiply_bfloat16(stop - first, source, op.x_stride, target, out_stride, panel, op.depth, ahead, pace)
        else:
            multiply_float16(stop - first, source, op.x_stride, target, out_stride, panel, op.depth, ahead, pace)
        first = stop


@inlined
def _activate(x: Vec, ending: int) -> Vec:
    """x * sigmoid(y), where y is x for SiLU, and twice the argument of tanh for GELU."""
    negated = x * -1.0 if ending == SILU else x * fma(x * x, -0.07135481627, -1.5957691216)
    return x / (exp(negated) + 1.0)


@kernel(Product)
def product(arguments: Any, view: Any, task: int, scratch: F32) -> None:
    op = arguments[0]
    count = view[0].counts[op.rows]
    blocks, block, column = (count + op.grain - 1) // op.grain, task // op.across, task % op.across
    first = count * block // blocks
    rows = count * (block + 1) // blocks - first
    x, out = at(op.x, first * op.x_stride), at(op.out, first * op.out_stride)
    for half in range(TASK_PANELS):
        left = (column * TASK_PANELS + half) * LANES
        panel = at(op.panels, left * op.depth)
        if op.ending >= SILU:
            _multiply_panel(op, x, rows, panel, at(scratch, half * LANES), TASK_PANELS * LANES)
        else:
            _multiply_panel(op, x, rows, panel, at(out, left), op.out_stride)
        if op.ending == BIASED:
            for place in range(left, left + rows * op.out_stride, op.out_stride):
                store(out, place, load(out, place) + load(op.bias, left))
    if op.ending >= SILU:
        for row in range(rows):
            gate, up = load(scratch, 2 * row * LANES), load(scratch, (2 * row + 1) * LANES)
            store(out, row * op.out_stride + column * LANES, _activate(gate, op.ending) * up)


class Lookup(NamedTuple):
    panels: U16
    depth: int
    bfloat: int
    scale: float
    grain: int
    out: F32
    out_stride: int


@kernel(Lookup)
def embed(arguments: Any, view: Any, task: int, scratch: F32) -> None:
    op, step = arguments[0], view[0]
    for row in range(task * op.grain, min((task + 1) * op.grain, step.counts[Count.TOKENS.value])):
        token, out = step.tokens[row], at(op.out, row * op.out_stride)
        panel = at(op.panels, token // LANES * LANES * op.depth)
        for k in range(op.depth):
            store(scratch, 0, load_halves(panel, k * LANES, op.bfloat != 0) * op.scale)
            out[k] = scratch[token % LANES]
