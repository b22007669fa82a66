"""What all matrix products share: their arguments, their division into units of work, and the end of a unit."""

from __future__ import annotations

from typing import Any, NamedTuple

from reprise_kernels.compiling import inlined
from reprise_kernels.cpu.arithmetic import exp, gelu_exponent
from reprise_kernels.cpu.simd import F32, I8, I32, LANES, U16, Vec, at, load, store, where
from reprise_kernels.cpu.storage import Activations, round_up
from reprise_kernels.cpu.tile import HEIGHT
from reprise_kernels.interface import Activation, ClampedGate

PLAIN, SILU, GELU, CLAMPED = range(4)
UNIT_PANELS = 2  # a gate's panel and its partner, or any two
UNIT_COLUMNS = UNIT_PANELS * LANES
_ROW_BLOCK_BYTES = 320 << 10  # of activations, to stay in the second-level cache while weights stream past


class Product(NamedTuple):
    """The work comes in units: a block of rows times UNIT_PANELS panels. With one matrix, a task is one unit.

    With experts, the matrix is theirs stacked along N, and each block names its expert. Only the router knows how many
    blocks there are, so a fixed number of tasks divide the units among them.
    """

    x: F32
    x_stride: int
    inputs: int
    depth: int  # the inputs, padded
    across: int  # units for each block of rows
    rows: int  # a `Count`
    grain: int  # the most rows in a block
    out: F32
    out_stride: int
    plane: int  # elements from one plane of the weights to the next
    epilogue: int = PLAIN  # or SILU, GELU or CLAMPED
    alpha: float = 0.0  # of a `ClampedGate`
    limit: float = 0.0
    biased: int = 0
    bias: F32 = 0  # in the order of the panels

    # 16-bit weights
    panels: U16 = 0

    # Quantised weights: the fields of a `PackedCodes`. An array that it lacks is at the address 0.
    codes: I8 = 0
    group: int = 0
    scales: I8 = 0
    scale_type: int = 0
    zeros: I8 = 0
    row_scales: F32 = 0
    order: I32 = 0

    # Experts
    expert_tasks: int = 0
    blocks: I32 = 0  # their number, and then the first row, the rows and the expert of each
    gathers: int = 0
    sources: I32 = 0  # if it gathers: the row of `x` for each row of `out`


def block_rows(row_bytes: int) -> int:
    return round_up(min(max(_ROW_BLOCK_BYTES // row_bytes, 48), 192), HEIGHT)


def describe(x: Activations, activation: Activation | ClampedGate | None, out: Activations, **weights: Any) -> Product:
    plain = Product(
        x=x.data, x_stride=x.stride, inputs=x.width, rows=x.rows, out=out.data, out_stride=out.stride, **weights
    )
    if isinstance(activation, ClampedGate):
        return plain._replace(epilogue=CLAMPED, alpha=float(activation.alpha), limit=float(activation.limit))
    return plain._replace(epilogue={None: PLAIN, "silu": SILU, "gelu_tanh": GELU}[activation])


class Unit(NamedTuple):
    first_row: int
    rows: int
    column: int  # its place among the units of its block
    panel: int  # the first of its weights
    is_new_block: bool  # the thread's scratch does not hold these rows yet
    sums: F32  # where the products go, before any bias and gate
    sums_stride: int
    spare: F32  # the rest of the scratch


def unit_scratch_floats(op: Product) -> int:
    """Those before `Unit.spare`."""
    return LANES + op.grain * UNIT_COLUMNS


@inlined
def units_of(op: Any, task: int) -> range:
    if not op.expert_tasks:
        return range(task, task + 1)
    units = op.blocks[0] * op.across
    return range(units * task // op.expert_tasks, units * (task + 1) // op.expert_tasks)


@inlined
def begin_unit(op: Any, number: int, count: int, scratch: F32) -> Unit:
    """`count` is the step's rows."""
    block, column = number // op.across, number % op.across
    if op.expert_tasks:
        first, rows, expert = op.blocks[3 * block + 1], op.blocks[3 * block + 2], op.blocks[3 * block + 3]
    else:
        blocks = (count + op.grain - 1) // op.grain
        first, expert = count * block // blocks, 0
        rows = count * (block + 1) // blocks - first
    is_new_block = scratch[0] != block + 1
    scratch[0] = block + 1
    sums, stride = at(scratch, LANES), UNIT_COLUMNS
    if op.epilogue == PLAIN:
        sums, stride = at(op.out, first * op.out_stride + column * UNIT_COLUMNS), op.out_stride
    panel, spare = (expert * op.across + column) * UNIT_PANELS, at(scratch, LANES + op.grain * UNIT_COLUMNS)
    return Unit(first, rows, column, panel, is_new_block, sums, stride, spare)


@inlined
def input_row(op: Any, row: int) -> F32:
    return at(op.x, (op.sources[row] if op.gathers else row) * op.x_stride)


@inlined
def interleave(op: Any, unit: Unit, strips: F32) -> None:
    """Copy the rows into strips, tile by tile. The tiles are of even height, as a short one is bound by latency."""
    top, rows = unit.first_row, unit.rows
    tiles, index = (rows + HEIGHT - 1) // HEIGHT, 0
    for tile in range(tiles):
        first, stop = top + rows * tile // tiles, top + rows * (tile + 1) // tiles
        for k in range(0, op.depth, LANES):
            for row in range(first, stop):
                store(strips, index, load(input_row(op, row), k))
                index += LANES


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
def finish_unit(op: Any, unit: Unit) -> None:
    """Apply the bias and the gate."""
    sums = unit.sums
    if op.biased:
        for row in range(unit.rows):
            for offset in range(0, UNIT_COLUMNS, LANES):
                index = row * unit.sums_stride + offset
                store(sums, index, load(sums, index) + load(op.bias, unit.panel * LANES + offset))
    if op.epilogue != PLAIN:
        out = at(op.out, unit.first_row * op.out_stride + unit.column * LANES)
        for row in range(unit.rows):
            gate, up = load(sums, 2 * row * LANES), load(sums, (2 * row + 1) * LANES)
            store(out, row * op.out_stride, _activate(op, gate, up))
