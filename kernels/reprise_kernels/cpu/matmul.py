"""Products with packed weights, and the lookup of their rows.

A matrix [N, K] is stored as panels of 16 outputs, and every 16 values of k are dealt out to four planes:
[4, N / 16, K / 4, 16]. Output n of a row is the chain `fma(x[K-1], w[n, K-1], ... fma(x[0], w[n, 0], 0))`, to
which any bias is added.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from reprise_kernels.compiling import called, inlined
from reprise_kernels.cpu.arithmetic import exp
from reprise_kernels.cpu.halves import load_halves, read_bfloat16, read_float16
from reprise_kernels.cpu.program import Count, kernel
from reprise_kernels.cpu.simd import F32, LANES, U16, Vec, at, fma, load, store
from reprise_kernels.cpu.tile import HEIGHT, PANELS, PLANE_LINES, PLANE_STRIP, PLANES, panel_product

PLAIN, BIASED, SILU, GELU = range(4)
TASK_PANELS = 2  # a gate's panel and its partner, or any two
_multiply_bfloat16, _multiply_float16 = panel_product(read_bfloat16), panel_product(read_float16)


class Product(NamedTuple):
    x: F32
    x_stride: int
    panels: U16
    plane: int  # elements from one to the next
    depth: int
    bfloat: int
    across: int  # tasks for each block of rows
    rows: int  # a `Count`
    grain: int  # the most rows in a block
    epilogue: int  # PLAIN, BIASED, SILU or GELU
    bias: F32
    out: F32
    out_stride: int


def scratch_floats(grain: int, depth: int) -> int:
    return LANES + grain * (depth + TASK_PANELS * LANES)


@inlined
def _interleave(op: Any, x: F32, rows: int, strips: F32) -> None:
    """Copy the rows into strips, tile by tile. The tiles are of even height, as a short one is bound by latency."""
    tiles, index = (rows + HEIGHT - 1) // HEIGHT, 0
    for tile in range(tiles):
        first, stop = rows * tile // tiles, rows * (tile + 1) // tiles
        for k in range(0, op.depth, LANES):
            for row in range(first, stop):
                store(strips, index, load(x, row * op.x_stride + k))
                index += LANES


@called
def _multiply_panels(op: Any, strips: F32, rows: int, panel: U16, out: F32, out_stride: int) -> None:
    """Together, the tiles prefetch the panels that come next."""
    tiles, count = (rows + HEIGHT - 1) // HEIGHT, op.depth // LANES
    length = PANELS * PLANE_STRIP
    pace = 0 if tiles == 1 else (length + tiles - 1) // tiles
    ahead, first = at(panel, count * length), 0
    for tile in range(tiles):
        stop = rows * (tile + 1) // tiles
        x, target = at(strips, first * op.depth), at(out, first * out_stride)
        if op.bfloat:
            _multiply_bfloat16(stop - first, target, out_stride, x, count, panel, op.plane, ahead, pace)
        else:
            _multiply_float16(stop - first, target, out_stride, x, count, panel, op.plane, ahead, pace)
        first, ahead = stop, at(ahead, count * pace)


@inlined
def _activate(x: Vec, epilogue: int) -> Vec:
    """x * sigmoid(y), where y is x for SiLU, and twice the argument of tanh for GELU."""
    negated = x * -1.0 if epilogue == SILU else x * fma(x * x, -0.07135481627, -1.5957691216)
    return x / (exp(negated) + 1.0)


@kernel(Product)
def product(arguments: Any, view: Any, task: int, scratch: F32) -> None:
    op = arguments[0]
    count = view[0].counts[op.rows]
    blocks, block, column = (count + op.grain - 1) // op.grain, task // op.across, task % op.across
    first = count * block // blocks
    rows = count * (block + 1) // blocks - first
    out, both = at(op.out, first * op.out_stride), at(scratch, LANES)
    strips, left = at(both, op.grain * TASK_PANELS * LANES), column * TASK_PANELS * LANES
    if scratch[0] != block + 1:  # the block whose strips this thread holds
        scratch[0] = block + 1
        _interleave(op, at(op.x, first * op.x_stride), rows, strips)
    target, stride = (both, TASK_PANELS * LANES) if op.epilogue >= SILU else (at(out, left), op.out_stride)
    for offset in range(0, TASK_PANELS * LANES, PANELS * LANES):
        panel = at(op.panels, (left + offset) * op.depth // PLANES)
        _multiply_panels(op, strips, rows, panel, at(target, offset), stride)
    if op.epilogue == BIASED:
        for row in range(rows):
            for index in range(left, left + TASK_PANELS * LANES, LANES):
                store(out, row * stride + index, load(out, row * stride + index) + load(op.bias, index))
    if op.epilogue >= SILU:
        for row in range(rows):
            gate, up = load(both, 2 * row * LANES), load(both, (2 * row + 1) * LANES)
            store(out, row * op.out_stride + column * LANES, _activate(gate, op.epilogue) * up)


class Lookup(NamedTuple):
    panels: U16
    plane: int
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
        panel = at(op.panels, token // LANES * LANES * op.depth // PLANES)
        for k in range(op.depth):
            line = k % LANES // PLANE_LINES * op.plane + (k // LANES * PLANE_LINES + k % PLANE_LINES) * LANES
            store(scratch, 0, load_halves(panel, line, op.bfloat != 0) * op.scale)
            out[k] = scratch[token % LANES]
