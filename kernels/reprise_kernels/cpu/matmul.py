"""Products with packed weights, and the lookup of their rows.

A matrix [N, K] is stored as panels of 16 outputs, and every 16 values of k are dealt out to four planes:
[4, N / 16, K / 4, 16]. Output n of a row is the chain `fma(x[K-1], w[n, K-1], ... fma(x[0], w[n, 0], 0))`, to
which any bias is added.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from reprise_kernels.compiling import called, inlined
from reprise_kernels.cpu.arithmetic import exp, gelu_exponent
from reprise_kernels.cpu.halves import load_halves, read_bfloat16, read_float16
from reprise_kernels.cpu.program import Count, kernel
from reprise_kernels.cpu.simd import F32, I32, LANES, U16, Vec, at, load, store, where
from reprise_kernels.cpu.storage import Activations, Packed, round_up
from reprise_kernels.cpu.tile import HEIGHT, PANELS, PLANE_LINES, PLANE_STRIP, PLANES, panel_product
from reprise_kernels.interface import Activation, ClampedGate

PLAIN, SILU, GELU, CLAMPED = range(4)
TASK_PANELS = 2  # a gate's panel and its partner, or any two
_TASK_COLUMNS = TASK_PANELS * LANES
_ROW_BLOCK_BYTES = 320 << 10  # of activations, to stay in the second-level cache while weights stream past
_multiply_bfloat16, _multiply_float16 = panel_product(read_bfloat16), panel_product(read_float16)


class Product(NamedTuple):
    """The work comes in units: a block of rows times TASK_PANELS panels. With one matrix, a task is one unit.

    With experts, the matrix is theirs stacked along N, and each block names its expert. Only the router knows how many
    blocks there are, so a fixed number of tasks divide the units among them.
    """

    x: F32
    x_stride: int
    panels: U16
    plane: int  # elements from one to the next
    depth: int
    bfloat: int
    across: int  # units for each block of rows
    rows: int  # a `Count`
    grain: int  # the most rows in a block
    epilogue: int  # PLAIN, SILU, GELU or CLAMPED
    biased: int
    bias: F32  # in the order of the panels
    out: F32
    out_stride: int
    alpha: float = 0.0  # of a `ClampedGate`
    limit: float = 0.0
    expert_tasks: int = 0  # 0 without experts
    blocks: I32 = 0  # their number, and then the first row, the rows and the expert of each
    gathers: int = 0
    sources: I32 = 0  # if it gathers: the row of `x` for each row of `out`


def block_rows(depth: int) -> int:
    return round_up(min(max(_ROW_BLOCK_BYTES // (4 * depth), 48), 192), HEIGHT)


def describe(x: Activations, matrix: Packed, activation: Activation | ClampedGate | None, out: Activations) -> Product:
    plain = Product(
        x=x.data,
        x_stride=x.stride,
        panels=matrix.panels,
        plane=matrix.plane,
        depth=matrix.depth,
        bfloat=matrix.bfloat,
        across=matrix.panels.shape[1] // TASK_PANELS,
        rows=x.rows,
        grain=block_rows(matrix.depth),
        epilogue=PLAIN,
        biased=matrix.bias is not None,
        bias=0 if matrix.bias is None else matrix.bias,
        out=out.data,
        out_stride=out.stride,
    )
    if isinstance(activation, ClampedGate):
        return plain._replace(epilogue=CLAMPED, alpha=float(activation.alpha), limit=float(activation.limit))
    return plain._replace(epilogue={None: PLAIN, "silu": SILU, "gelu_tanh": GELU}[activation])


def scratch_floats(op: Product) -> int:
    return LANES + op.grain * (op.depth + _TASK_COLUMNS)


@inlined
def _interleave(op: Any, top: int, rows: int, strips: F32) -> None:
    """Copy the rows into strips, tile by tile. The tiles are of even height, as a short one is bound by latency."""
    tiles, index = (rows + HEIGHT - 1) // HEIGHT, 0
    for tile in range(tiles):
        first, stop = top + rows * tile // tiles, top + rows * (tile + 1) // tiles
        for k in range(0, op.depth, LANES):
            for row in range(first, stop):
                source = op.sources[row] if op.gathers else row
                store(strips, index, load(op.x, source * op.x_stride + k))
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
def _activate(op: Any, gate: Vec, up: Vec) -> Vec:
    """gate * sigmoid(y) * up, where y is the gate for SiLU, and twice the argument of tanh for GELU."""
    if op.epilogue == SILU:
        negated = gate * -1.0
    elif op.epilogue == GELU:
        negated = gelu_exponent(gate)
    else:
        gate = where(gate > op.limit, op.limit, gate)
        up = where(up > op.limit, op.limit, where(up < -op.limit, -op.limit, up)) + 1.0
        negated = gate * -op.alpha
    return gate / (exp(negated) + 1.0) * up


@inlined
def _multiply_unit(op: Any, unit: int, count: int, scratch: F32) -> None:
    block, column = unit // op.across, unit % op.across
    if op.expert_tasks:
        first, rows, expert = op.blocks[3 * block + 1], op.blocks[3 * block + 2], op.blocks[3 * block + 3]
    else:
        blocks = (count + op.grain - 1) // op.grain
        first, expert = count * block // blocks, 0
        rows = count * (block + 1) // blocks - first
    out, both = at(op.out, first * op.out_stride), at(scratch, LANES)
    strips = at(both, op.grain * _TASK_COLUMNS)
    if scratch[0] != block + 1:  # the block whose strips this thread holds
        scratch[0] = block + 1
        _interleave(op, first, rows, strips)
    left, gated = (expert * op.across + column) * _TASK_COLUMNS, op.epilogue != PLAIN
    target, stride = (both, _TASK_COLUMNS) if gated else (at(out, column * _TASK_COLUMNS), op.out_stride)
    for offset in range(0, _TASK_COLUMNS, PANELS * LANES):
        panel = at(op.panels, (left + offset) * op.depth // PLANES)
        _multiply_panels(op, strips, rows, panel, at(target, offset), stride)
    if op.biased:
        for row in range(rows):
            for offset in range(0, _TASK_COLUMNS, LANES):
                index = row * stride + offset
                store(target, index, load(target, index) + load(op.bias, left + offset))
    if gated:
        for row in range(rows):
            gate, up = load(both, 2 * row * LANES), load(both, (2 * row + 1) * LANES)
            store(out, row * op.out_stride + column * LANES, _activate(op, gate, up))


@kernel(Product)
def product(arguments: Any, view: Any, task: int, scratch: F32) -> None:
    op = arguments[0]
    first, stop = task, task + 1
    if op.expert_tasks:
        units = op.blocks[0] * op.across
        first, stop = units * task // op.expert_tasks, units * (task + 1) // op.expert_tasks
    for unit in range(first, stop):
        _multiply_unit(op, unit, view[0].counts[op.rows], scratch)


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
