"""The tensor-core matmul of 16-bit or quantised weights, alone or with a gated activation."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from reprise_kernels.gpu.arithmetic import exact_exp
from reprise_kernels.gpu.device import Gpu
from reprise_kernels.gpu.quantized_product import quantized_product, weight_arguments
from reprise_kernels.gpu.rounding import Rounded, Rounder
from reprise_kernels.gpu.storage import DEPTH, PANEL, WIDEST_TILE, Buffer, Matrix, round_up
from reprise_kernels.gpu.tiling import (
    FOLDING,
    MOST_PARTS,
    Tile,
    choose_tile,
    count_programs,
    parts_of_k,
    stretches_in_a_stage,
    takes_integers,
)
from reprise_kernels.interface import Activation

_ADDING = Tile(4, WIDEST_TILE, 4)  # of `add_parts_kernel`


class Scratch(NamedTuple):
    parts: Tensor  # of a split k
    rounder: Rounder


@triton.jit
def activate(
    gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, EXACT: tl.constexpr
) -> tl.tensor:
    slope = gate
    if KIND == "gelu_tanh":
        # (1 + tanh(u)) / 2 is the sigmoid of 2u.
        slope = gate * tl.fma(gate * gate, 0.07135481627260025, 1.5957691216057308)
    if KIND == "clamped":
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1.0
        slope = gate * ALPHA
    return (tl.div_rn(gate, exact_exp(-slope) + 1.0) if EXACT else gate / (1.0 + tl.exp(-slope))) * up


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
    tile: tl.tensor,
    depth: tl.tensor,
    first: tl.tensor,
    stretches: tl.tensor,
    DEPTH: tl.constexpr,
    PANEL: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """These rows of x times the transpose of the matrix's `tile`-th WIDTH outputs, over some stretches of k.

    Each output is one float32 accumulator, which takes k in ascending order, 16 products to an instruction.
    HEIGHT and WIDTH only choose the program that holds the accumulator.
    """
    column, k = tl.arange(0, WIDTH), tl.arange(0, DEPTH)
    x += first * DEPTH
    panels += tile.to(tl.int64) * WIDTH * depth + first * (PANEL * DEPTH)
    inputs = x_rows[:, None] * depth + k[None, :]
    weights = (column // PANEL * PANEL * depth + column % PANEL * DEPTH)[None, :] + k[:, None]
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for _ in range(stretches):
        weight = tl.load(panels + weights)
        total = tl.dot(tl.load(x + inputs, mask=live[:, None], other=0.0).to(weight.dtype), weight, total)
        x += DEPTH
        panels += PANEL * DEPTH
    return total


@triton.jit
def _tma_product(
    x: tl.tensor_descriptor,
    top: tl.tensor,
    panels: tl.tensor_descriptor,
    tile: tl.tensor,
    first: tl.tensor,
    stretches: tl.tensor,
    DEPTH: tl.constexpr,
    PANEL: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The sums of `tile_product`. Rows past the step's are loaded too, and reach only their own unstored outputs."""
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for stretch in range(first, first + stretches):
        weight = panels.load([tile * (WIDTH // PANEL), stretch * PANEL, 0]).reshape(WIDTH, DEPTH)
        total = tl.dot(x.load([top, stretch * DEPTH]), tl.trans(weight), total)
    return total


@triton.jit
def finish_tile(
    total: tl.tensor,
    bias: tl.tensor,
    tile: tl.tensor,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    EXACT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Apply the bias and the activation."""
    if bias is not None:
        total += tl.load(bias + tile * WIDTH + tl.arange(0, WIDTH))[None, :]
    if ACTIVATION is None:
        result = total
    else:
        gate, up = tl.split(tl.reshape(total, (HEIGHT, WIDTH // 2, 2)))
        result = activate(gate, up, ACTIVATION, ALPHA, LIMIT, EXACT)
    return result


@triton.jit
def store_tile(
    out: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    left: tl.tensor,
    result: tl.tensor,
    width: tl.tensor,
    padded_width: tl.tensor,
    stride: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """Writing the padding's zeros too keeps the stores whole vectors at any width."""
    column = (left * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    result = tl.where(column < width, result, 0.0).to(out.dtype.element_ty)
    tl.store(out + (rows[:, None] * stride + column), result, mask=live[:, None] & (column < padded_width))


@triton.jit
def matmul_kernel(
    count: tl.tensor,
    x: tl.tensor,
    panels: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    depth: tl.tensor,
    out_width: tl.tensor,
    padded_width: tl.tensor,
    out_stride: tl.tensor,
    x_scales: tl.tensor,
    x_height: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    OPERAND: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DEPTH: tl.constexpr,
    PANEL: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    SPREAD: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """x [count, depth] times the panels' transpose. With TMA, both are tensor descriptors.

    k has PARTS equal parts. Each is summed from zero, and several are then added to zero from left to right: here,
    or with SPREAD by `add_parts_kernel`, for which `out` takes them as [part, count, stride].
    Quantised weights have a KIND and one part, and `quantized_product` gives their order.
    """
    COLUMNS: tl.constexpr = WIDTH if ACTIVATION is None else WIDTH // 2
    PROGRAMS: tl.constexpr = PARTS if SPREAD else 1  # for each tile
    OWN_PARTS: tl.constexpr = PARTS // PROGRAMS
    rows = tl.load(count)
    down, across = tl.cdiv(rows, HEIGHT), tl.cdiv(out_width, COLUMNS)
    tile, first_part = tl.program_id(0) // PROGRAMS, tl.program_id(0) % PROGRAMS
    if tile >= down * across:
        return
    top, left = place_tile(tile, down, across, HEIGHT)
    row, stretches = tl.arange(0, HEIGHT), depth // (DEPTH * PARTS)
    live = top + row < rows
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for part in range(OWN_PARTS):
        first = (first_part + part) * stretches
        if KIND is not None:
            own_scales = None if x_scales is None else x_scales + top
            sums = quantized_product(
                x + top.to(tl.int64) * depth, own_scales, row, live, panels, scales, zeros, row_scales, left, depth,
                x_height, KIND, BITS, GROUP, SCALE, OPERAND, DEPTH, PANEL, HEIGHT, WIDTH, STAGES, UNROLL,
            )  # fmt: skip
        elif TMA:
            sums = _tma_product(x, top, panels, left, first, stretches, DEPTH, PANEL, HEIGHT, WIDTH)
        else:
            own_x = x + top.to(tl.int64) * depth
            sums = tile_product(own_x, row, live, panels, left, depth, first, stretches, DEPTH, PANEL, HEIGHT, WIDTH)
        total = sums if OWN_PARTS == 1 else total + sums
    result = finish_tile(total, bias, left, ACTIVATION, None, None, x_scales is not None, HEIGHT, WIDTH)
    out += (first_part * rows + top).to(tl.int64) * out_stride
    store_tile(out, row, live, left, result, out_width, padded_width, out_stride, COLUMNS)


@triton.jit
def add_parts_kernel(
    count: tl.tensor,
    parts: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    part_stride: tl.tensor,
    out_width: tl.tensor,
    padded_width: tl.tensor,
    out_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """End a product whose parts were spread, with the arithmetic of a program that has them all."""
    COLUMNS: tl.constexpr = WIDTH if ACTIVATION is None else WIDTH // 2
    rows, across = tl.load(count), tl.cdiv(out_width, COLUMNS)
    row, left = tl.program_id(0) // across * HEIGHT + tl.arange(0, HEIGHT), tl.program_id(0) % across
    live, column = row < rows, (left * WIDTH + tl.arange(0, WIDTH))[None, :]
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for part in tl.static_range(PARTS):
        cells = parts + (part * rows + row)[:, None] * part_stride + column
        total += tl.load(cells, mask=live[:, None] & (column < part_stride), other=0.0)
    result = finish_tile(total, bias, left, ACTIVATION, None, None, False, HEIGHT, WIDTH)
    store_tile(out, row, live, left, result, out_width, padded_width, out_stride, COLUMNS)


def quantized_arguments(matrix: Matrix, rounded: Rounded | None, tile: Tile) -> dict[str, Any]:
    """What a kernel passes on to `quantized_product`."""
    return weight_arguments(matrix) | {
        "x_scales": rounded and rounded.scales,
        "x_height": rounded and len(rounded.integers),
        "STAGES": matrix.quantization and tile.stages,
        "UNROLL": matrix.quantization and stretches_in_a_stage(matrix.quantization, tile),
    }


def new_scratch(gpu: Gpu, rows: int) -> Scratch:
    """With room for the parts of any product that is spread: such a one has fewer folding tiles than processors."""
    cells = MOST_PARTS * gpu.chip.processors * FOLDING.height * FOLDING.width if gpu.variants.split_k else 0
    with gpu.allocating("a matmul's partial sums", 4 * cells, "Use a GPU with more free memory."):
        return Scratch(gpu.empty((cells,), torch.float32), Rounder(gpu, rows))


def _descriptors(tile: Tile, rows: int, x: Buffer, matrix: Matrix) -> tuple[TensorDescriptor, TensorDescriptor]:
    """Rows past the bucket's read as zeros, and cost no traffic."""
    panels = matrix.panels.view(-1, x.stride // DEPTH * PANEL, DEPTH)
    return (
        TensorDescriptor.from_tensor(x.values[:rows], [tile.height, DEPTH]),
        TensorDescriptor.from_tensor(panels, [tile.width // PANEL, PANEL, DEPTH]),
    )


def multiply(
    gpu: Gpu,
    count: Tensor,
    rows: int,
    x: Buffer,
    matrix: Matrix,
    activation: Activation | None,
    scratch: Scratch,
    out: Buffer,
) -> None:
    """`count` points at the number of live rows, which is at most `rows`."""
    tile, parts = choose_tile(gpu, rows, x, matrix), parts_of_k(gpu, matrix)
    tma = gpu.variants.tma and gpu.chip.architecture >= 90 and x.values.dtype == matrix.panels.dtype
    rounded = scratch.rounder(count, rows, x, matrix) if takes_integers(matrix) else None
    inputs = rounded.integers if rounded else x.values
    operands = _descriptors(tile, rows, x, matrix) if tma else (inputs, matrix.panels)

    def launch(bias: Tensor | None, activation: Activation | None, target: Buffer) -> None:
        gpu.launch(
            matmul_kernel,
            (count_programs(tile, rows, matrix.outputs, parts),),
            *(count, *operands, bias, target.values, x.stride, target.width, target.padded_width, target.stride),
            **quantized_arguments(matrix, rounded, tile),
            ACTIVATION=activation,
            DEPTH=DEPTH,
            PANEL=PANEL,
            HEIGHT=tile.height,
            WIDTH=tile.width,
            PARTS=parts,
            SPREAD=tile.spread,
            TMA=tma,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    if not tile.spread:
        launch(matrix.bias, activation, out)
        return
    stride = round_up(matrix.outputs, DEPTH)
    sums = Buffer(scratch.parts[: parts * rows * stride].view(parts * rows, stride), out.rows, matrix.outputs)
    launch(None, None, sums)
    gpu.launch(
        add_parts_kernel,
        (count_programs(_ADDING, rows, matrix.outputs),),
        *(count, sums.values, matrix.bias, out.values, stride, out.width, out.padded_width, out.stride),
        ACTIVATION=activation,
        HEIGHT=_ADDING.height,
        WIDTH=_ADDING.width,
        PARTS=parts,
        num_warps=_ADDING.warps,
    )
