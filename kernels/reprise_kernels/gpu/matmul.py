"""The tensor-core matmul, alone or with a gated activation."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from reprise_kernels.gpu.device import Chip, Gpu
from reprise_kernels.gpu.storage import DEPTH, PANEL, Buffer, Matrix
from reprise_kernels.interface import Activation

WIDE = 12_288  # from this many outputs on, tiles of 128 outputs fill a GPU even for one row
MOST_STAGES = 9


class Tile(NamedTuple):
    """The outputs that one program owns, its warps, and how many stretches of k it loads ahead."""

    height: int
    width: int
    warps: int
    stages: int = 0


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    slope = gate
    if KIND == "gelu_tanh":
        # (1 + tanh(u)) / 2 is the sigmoid of 2u.
        slope = gate * tl.fma(gate * gate, 0.07135481627260025, 1.5957691216057308)
    if KIND == "clamped":
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1.0
        slope = gate * ALPHA
    return gate / (1.0 + tl.exp(-slope)) * up


@triton.jit
def place_tile(program: tl.tensor, down: tl.tensor, across: tl.tensor, HEIGHT: tl.constexpr) -> tuple:
    """A program's first row and its column among the tiles.

    Programs that run together share a band of rows and a few panels, which stay in the L2 cache.
    """
    BAND: tl.constexpr = 1024 // HEIGHT
    band, within = program // (BAND * across) * BAND, program % (BAND * across)
    band_height = tl.minimum(down - band, BAND)
    return (band + within % band_height) * HEIGHT, within // band_height


@triton.jit
def tile_product(
    x: tl.tensor,
    x_rows: tl.tensor,
    live: tl.tensor,
    panels: tl.tensor,
    bias: tl.tensor,
    tile: tl.tensor,
    depth: tl.tensor,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    DEPTH: tl.constexpr,
    PANEL: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """These rows of x times the transpose of the matrix's `tile`-th WIDTH outputs, with the bias and the activation.

    Each output is one float32 accumulator, which takes k in ascending order, 16 products to an instruction.
    Nothing splits k, so HEIGHT and WIDTH only choose the program that holds the accumulator.
    """
    column, k = tl.arange(0, WIDTH), tl.arange(0, DEPTH)
    panels += tile.to(tl.int64) * WIDTH * depth
    inputs = x_rows[:, None] * depth + k[None, :]
    weights = (column // PANEL * PANEL * depth + column % PANEL * DEPTH)[None, :] + k[:, None]
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for _ in range(depth // DEPTH):
        weight = tl.load(panels + weights)
        total = tl.dot(tl.load(x + inputs, mask=live[:, None], other=0.0).to(weight.dtype), weight, total)
        x += DEPTH
        panels += PANEL * DEPTH

    if bias is not None:
        total += tl.load(bias + tile * WIDTH + column)[None, :]
    if ACTIVATION is None:
        result = total
    else:
        gate, up = tl.split(tl.reshape(total, (HEIGHT, WIDTH // 2, 2)))
        result = activate(gate, up, ACTIVATION, ALPHA, LIMIT)
    return result


@triton.jit
def store_tile(
    out: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    left: tl.tensor,
    result: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """Writing the padding's zeros too keeps the stores whole vectors at any width."""
    column = (left * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    result = tl.where(column < width, result, 0.0).to(out.dtype.element_ty)
    tl.store(out + (rows[:, None] * stride + column), result, mask=live[:, None] & (column < stride))


@triton.jit
def matmul_kernel(
    count: tl.tensor,
    x: tl.tensor,
    panels: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    depth: tl.tensor,
    out_width: tl.tensor,
    out_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    DEPTH: tl.constexpr,
    PANEL: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """x [count, depth] times the panels' transpose."""
    COLUMNS: tl.constexpr = WIDTH if ACTIVATION is None else WIDTH // 2
    rows = tl.load(count)
    down, across = tl.cdiv(rows, HEIGHT), tl.cdiv(out_width, COLUMNS)
    program = tl.program_id(0)
    if program >= down * across:
        return
    top, left = place_tile(program, down, across, HEIGHT)
    row = tl.arange(0, HEIGHT)
    live = top + row < rows
    x += top.to(tl.int64) * depth
    result = tile_product(x, row, live, panels, bias, left, depth, ACTIVATION, None, None, DEPTH, PANEL, HEIGHT, WIDTH)
    store_tile(out + top.to(tl.int64) * out_stride, row, live, left, result, out_width, out_stride, COLUMNS)


def _programs(tile: Tile, rows: int, outputs: int) -> int:
    return -(-rows // tile.height) * -(-outputs // tile.width)


def _candidates(chip: Chip, outputs: int) -> list[Tile]:
    """The tiles that may serve one weight, smallest first. They all compile to one kind of instruction."""
    if outputs >= WIDE:
        warps, shapes = 8, [(16, 128), (64, 128), (128, 128)]
        if chip.shared_bytes >= 150_000:
            shapes.append((128, 256))
    else:
        warps, shapes = 4, [(16, 32), (64, 32), (64, 64), (64, 128), (128, 128)]
    return [Tile(height, width, warps) for height, width in shapes if height >= 64 or not chip.tall_instructions]


def stages_for(chip: Chip, tile: Tile, programs: int, input_bytes: int) -> int:
    """Loads run as far ahead as shared memory allows: all of it, or half where two programs share a processor."""
    stage = DEPTH * (tile.height * input_bytes + tile.width * 2)
    room = chip.shared_bytes - (input_bytes - 2) * DEPTH * tile.height  # float32 rows are converted in there too
    in_registers = not chip.tall_instructions  # the stage in use, which then needs no buffer
    whole, half = room // stage + in_registers, room // 2 // stage + in_registers
    return min(half if programs > chip.processors and half >= 3 else whole, MOST_STAGES)


def choose_tile(chip: Chip, rows: int, x: Buffer, matrix: Matrix) -> Tile:
    """The largest tile that still keeps most processors busy."""
    chosen, *larger = _candidates(chip, matrix.outputs)
    tallest = max(rows, chosen.height)
    for tile in larger:
        if tile.height <= tallest and _programs(tile, rows, matrix.outputs) >= 0.7 * chip.processors:
            chosen = tile
    return chosen._replace(stages=stages_for(chip, chosen, _programs(chosen, rows, matrix.outputs), x.values.itemsize))


def multiply(
    gpu: Gpu, count: Tensor, rows: int, x: Buffer, matrix: Matrix, activation: Activation | None, out: Buffer
) -> None:
    """`count` points at the number of live rows, which is at most `rows`."""
    tile = choose_tile(gpu.chip, rows, x, matrix)
    gpu.launch(
        matmul_kernel,
        (_programs(tile, rows, matrix.outputs),),
        *(count, x.values, matrix.panels, matrix.bias, out.values, x.stride, out.width, out.stride),
        ACTIVATION=activation,
        DEPTH=DEPTH,
        PANEL=PANEL,
        HEIGHT=tile.height,
        WIDTH=tile.width,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
