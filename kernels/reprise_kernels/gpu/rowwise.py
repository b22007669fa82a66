"""Kernels that treat each row alone: the embedding, the residual and its norm, a gate, and taking output rows."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from reprise_kernels.gpu import records as r
from reprise_kernels.gpu.device import Gpu
from reprise_kernels.gpu.matmul import activate
from reprise_kernels.gpu.storage import DEPTH, PANEL, Buffer, Matrix, power_of_two
from reprise_kernels.interface import GateFunction


@triton.jit
def _cells(count: tl.tensor, WIDTH: tl.constexpr, HEIGHT: tl.constexpr, SPAN: tl.constexpr) -> tuple:
    """This program's rows and columns, which of the rows are live, and which cells."""
    row = (tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    column = tl.arange(0, SPAN)[None, :]
    live = row < count
    return row, column, live, live & (column < WIDTH)


@triton.jit
def inverse_rms(squares: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Each row is summed in one tree, whose shape is set by the tile and the warps."""
    return tl.rsqrt(tl.sum(squares, axis=1) * (1.0 / WIDTH) + eps)[:, None]


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def embed_kernel(
    step: tl.tensor,
    panels: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    DEPTH: tl.constexpr,
    PANEL: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    HEIGHT: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    row, column, live, cells = _cells(r.header(step, r.TOKENS), WIDTH, HEIGHT, SPAN)
    token = tl.load(step + r.HEADER + r.TOKEN + row * r.TOKEN_WORDS, mask=live, other=0).to(tl.int64)
    start = token // PANEL * (PANEL * STRIDE) + token % PANEL * DEPTH
    values = tl.load(panels + start + (column // DEPTH * (PANEL * DEPTH) + column % DEPTH), mask=cells)
    tl.store(out + row * STRIDE + column, values.to(tl.float32) * scale, mask=cells)


@triton.jit
def add_norm_kernel(
    count: tl.tensor,
    residual: tl.tensor,
    delta: tl.tensor,
    delta_weight: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    HEIGHT: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    row, column, _, cells = _cells(tl.load(count), WIDTH, HEIGHT, SPAN)
    offsets = row * STRIDE + column
    if weight is not None:
        gain = tl.load(weight + column, mask=column < WIDTH)
    x = tl.load(residual + offsets, mask=cells, other=0.0).to(tl.float32)
    if delta is not None:
        change = tl.load(delta + offsets, mask=cells, other=0.0).to(tl.float32)
        if delta_weight is not None:
            change *= inverse_rms(change * change, eps, WIDTH)
            change *= tl.load(delta_weight + column, mask=column < WIDTH, other=0.0)
        x = (x + change) * scale
    normed = x
    if weight is not None:
        normed = x * inverse_rms(x * x, eps, WIDTH) * gain
    # In a small tile several threads load each cell, and all must have done so before one overwrites it.
    tl.debug_barrier()
    if delta is not None:
        tl.store(residual + offsets, x, mask=cells)
    tl.store(out + offsets, normed, mask=cells)


@triton.jit
def gate_kernel(
    count: tl.tensor,
    gate: tl.tensor,
    x: tl.tensor,
    FUNCTION: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    HEIGHT: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    row, column, _, cells = _cells(tl.load(count), WIDTH, HEIGHT, SPAN)
    offsets = row * STRIDE + column
    gates = tl.load(gate + offsets, mask=cells, other=0.0).to(tl.float32)
    values = tl.load(x + offsets, mask=cells, other=0.0).to(tl.float32)
    gated = values * sigmoid(gates) if FUNCTION == "sigmoid" else activate(gates, values, FUNCTION, None, None)
    tl.debug_barrier()  # as in `add_norm_kernel`
    tl.store(x + offsets, gated, mask=cells)


@triton.jit
def take_kernel(
    step: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    HEIGHT: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    row, column, live, cells = _cells(r.header(step, r.OUTPUTS), WIDTH, HEIGHT, SPAN)
    sampling = step + r.header(step, r.SAMPLING_AT)
    source = tl.load(sampling + r.ROW + row * r.SAMPLING_WORDS, mask=live, other=0).to(tl.int64)
    tl.store(out + row * STRIDE + column, tl.load(x + source * STRIDE + column, mask=cells), mask=cells)


@triton.jit
def soft_cap_kernel(count: tl.tensor, x: tl.tensor, cap: tl.tensor, STRIDE: tl.constexpr, SPAN: tl.constexpr) -> None:
    """A program takes SPAN cells. tanh(y) = 1 - 2 / (exp(2y) + 1), which keeps the padding's zeros."""
    cell = tl.program_id(0).to(tl.int64) * SPAN + tl.arange(0, SPAN)
    live = cell < tl.load(count).to(tl.int64) * STRIDE
    values = tl.load(x + cell, mask=live, other=0.0).to(tl.float32)
    capped = cap * (1.0 - 2.0 / (tl.exp(values * (2.0 / cap)) + 1.0))
    tl.store(x + cell, tl.where(tl.abs(values) < float("inf"), capped, float("nan")), mask=live)


def _launch(gpu: Gpu, kernel: object, rows: int, out: Buffer, *args: object) -> None:
    """The tile and the warps follow from the width alone."""
    span = power_of_two(out.width)
    height = min(max(2048 // span, 1), 16)
    warps = min(max(span // 512, 4), 16)
    grid = (-(-rows // height),)
    gpu.launch(kernel, grid, *args, WIDTH=out.width, STRIDE=out.stride, HEIGHT=height, SPAN=span, num_warps=warps)


def embed(gpu: Gpu, step: Tensor, rows: int, matrix: Matrix, scale: float, out: Buffer) -> None:
    _launch(gpu, embed_kernel, rows, out, step, matrix.panels, out.values, float(scale), DEPTH, PANEL)


def add_norm(
    gpu: Gpu,
    count: Tensor,
    rows: int,
    residual: Buffer,
    delta: Buffer | None,
    weights: tuple[Tensor | None, Tensor | None],
    eps: float,
    out: Buffer,
    scale: float,
) -> None:
    change = None if delta is None else delta.values
    _launch(
        gpu, add_norm_kernel, rows, out, count, residual.values, change, *weights, out.values, float(eps), float(scale)
    )


def soft_cap(gpu: Gpu, count: Tensor, rows: int, x: Buffer, cap: float) -> None:
    """A row of logits is too wide for one program."""
    span = 4096
    grid = (-(-rows * x.stride // span),)
    gpu.launch(soft_cap_kernel, grid, count, x.values, float(cap), STRIDE=x.stride, SPAN=span, num_warps=4)


def apply_gate(gpu: Gpu, count: Tensor, rows: int, gate: Buffer, function: GateFunction, x: Buffer) -> None:
    _launch(gpu, gate_kernel, rows, x, count, gate.values, x.values, function)


def take(gpu: Gpu, step: Tensor, rows: int, x: Buffer, out: Buffer) -> None:
    _launch(gpu, take_kernel, rows, out, step, x.values, out.values)
