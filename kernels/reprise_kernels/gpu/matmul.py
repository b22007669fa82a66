"""The tensor-core matmul, alone or with a gated activation."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from reprise_kernels.gpu.device import Chip, Gpu
from reprise_kernels.gpu.storage import DEPTH, PANEL, Buffer, Matrix, pack_matrix
from reprise_kernels.interface import Activation, DeviceError, Rows

WIDE = 12_288  # from this many outputs on, tiles of 128 outputs fill a GPU even for one row
MOST_STAGES = 9


class Tile(NamedTuple):
    """The outputs that one program owns."""

    height: int
    width: int


class Family(NamedTuple):
    """The tiles that may serve one weight, smallest first. They all compile to one kind of instruction."""

    warps: int
    tiles: tuple[Tile, ...]


@triton.jit
def _activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    slope = x
    if KIND == "gelu_tanh":
        # (1 + tanh(u)) / 2 is the sigmoid of 2u.
        slope = x * tl.fma(x * x, 0.07135481627260025, 1.5957691216057308)
    return x / (1.0 + tl.exp(-slope))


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
    """x [count, depth] times the panels' transpose.

    Each output is one float32 accumulator, which takes k in ascending order, 16 products to an instruction.
    Nothing splits k, so HEIGHT and WIDTH only choose the program that holds the accumulator.
    """
    COLUMNS: tl.constexpr = WIDTH if ACTIVATION is None else WIDTH // 2
    BAND: tl.constexpr = 1024 // HEIGHT
    rows = tl.load(count)
    down, across = tl.cdiv(rows, HEIGHT), tl.cdiv(out_width, COLUMNS)
    program = tl.program_id(0)
    if program >= down * across:
        return
    # Programs that run together share a band of rows and a few panels, which stay in the L2 cache.
    band, within = program // (BAND * across) * BAND, program % (BAND * across)
    band_height = tl.minimum(down - band, BAND)
    top, left = (band + within % band_height) * HEIGHT, within // band_height

    row, column, k = tl.arange(0, HEIGHT), tl.arange(0, WIDTH), tl.arange(0, DEPTH)
    live = (top + row < rows)[:, None]
    x += top.to(tl.int64) * depth
    panels += left.to(tl.int64) * WIDTH * depth
    inputs = row[:, None] * depth + k[None, :]
    weights = (column // PANEL * PANEL * depth + column % PANEL * DEPTH)[None, :] + k[:, None]
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for _ in range(depth // DEPTH):
        weight = tl.load(panels + weights)
        total = tl.dot(tl.load(x + inputs, mask=live, other=0.0).to(weight.dtype), weight, total)
        x += DEPTH
        panels += PANEL * DEPTH

    if bias is not None:
        total += tl.load(bias + left * WIDTH + column)[None, :]
    if ACTIVATION is None:
        result = total
    else:
        gate, up = tl.split(tl.reshape(total, (HEIGHT, COLUMNS, 2)))
        result = _activate(gate, ACTIVATION) * up
    # Writing the padding's zeros too keeps the stores whole vectors at any width.
    place = (left * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    result = tl.where(place < out_width, result, 0.0).to(out.dtype.element_ty)
    out += top.to(tl.int64) * out_stride
    tl.store(out + (row[:, None] * out_stride + place), result, mask=live & (place < out_stride))


def family(chip: Chip, outputs: int) -> Family:
    short = not chip.tall_instructions
    if outputs >= WIDE:
        tiles = [Tile(16, 128)] * short + [Tile(64, 128), Tile(128, 128)]
        return Family(8, tuple(tiles + [Tile(128, 256)] * (chip.shared_bytes >= 150_000)))
    return Family(4, tuple([Tile(16, 32)] * short + [Tile(64, 32), Tile(64, 64), Tile(64, 128), Tile(128, 128)]))


def _programs(tile: Tile, rows: int, outputs: int) -> int:
    return -(-rows // tile.height) * -(-outputs // tile.width)


def choose_tile(chip: Chip, rows: int, outputs: int) -> Tile:
    """The largest tile that still keeps most processors busy."""
    tiles = family(chip, outputs).tiles
    for tile in reversed(tiles):
        if tile.height <= max(rows, tiles[0].height) and _programs(tile, rows, outputs) >= 0.7 * chip.processors:
            return tile
    return tiles[0]


def _stages(chip: Chip, tile: Tile, programs: int, input_bytes: int) -> int:
    """Loads run as far ahead as shared memory allows: all of it, or half where two programs share a processor."""
    stage = DEPTH * (tile.height * input_bytes + tile.width * 2)
    room = chip.shared_bytes - (input_bytes - 2) * DEPTH * tile.height  # float32 rows are converted in there too
    in_registers = not chip.tall_instructions  # the stage in use, which then needs no buffer
    whole, half = room // stage + in_registers, room // 2 // stage + in_registers
    return min(half if programs > chip.processors and half >= 3 else whole, MOST_STAGES)


def _launch(
    gpu: Gpu, count: Tensor, rows: int, x: Buffer, matrix: Matrix, out: Buffer, kind: str | None, warps: int, tile: Tile
) -> None:
    programs = _programs(tile, rows, matrix.outputs)
    gpu.launch(
        matmul_kernel,
        (programs,),
        *(count, x.values, matrix.panels, matrix.bias, out.values, x.stride, out.width, out.stride),
        ACTIVATION=kind,
        DEPTH=DEPTH,
        PANEL=PANEL,
        HEIGHT=tile.height,
        WIDTH=tile.width,
        num_warps=warps,
        num_stages=_stages(gpu.chip, tile, programs, x.values.itemsize),
    )


def multiply(
    gpu: Gpu, count: Tensor, rows: int, x: Buffer, matrix: Matrix, activation: Activation | None, out: Buffer
) -> None:
    """`count` points at the number of live rows, which is at most `rows`."""
    if (x.width, out.width * (2 if activation else 1)) != (matrix.inputs, matrix.outputs):
        raise ValueError(f"A matrix [{matrix.outputs}, {matrix.inputs}] cannot take {x.width} columns to {out.width}.")
    warps, tile = family(gpu.chip, matrix.outputs).warps, choose_tile(gpu.chip, rows, matrix.outputs)
    _launch(gpu, count, rows, x, matrix, out, activation, warps, tile)


@functools.cache
def prove_tiles_equal(gpu: Gpu, dtype: torch.dtype, tiles: Family) -> None:
    """Row invariance rests on the hardware summing alike in every tile, so have this GPU show that it does."""
    rows, depth, width = 128, 4 * DEPTH, 256
    values = torch.randn(rows + width, depth, generator=torch.Generator().manual_seed(0)).to(dtype)
    x = Buffer(values[:rows].to(gpu.device), Rows.TOKENS, depth)
    matrix = pack_matrix(gpu, dtype, [values[rows:]])
    count = torch.tensor([rows], dtype=torch.int32, device=gpu.device)
    results = gpu.empty((len(tiles.tiles), rows, width), torch.float32)
    for tile, result in zip(tiles.tiles, results, strict=True):
        _launch(gpu, count, rows, x, matrix, Buffer(result, Rows.TOKENS, width), None, tiles.warps, tile)
        if not torch.equal(result, results[0]):
            raise DeviceError(
                f"On {gpu.chip.name} with Triton {triton.__version__}, the matmul's {tile} and {tiles.tiles[0]} give "
                "different sums, so outputs would depend on the batch. Use another Triton or GPU, or engine.device=cpu."
            )
