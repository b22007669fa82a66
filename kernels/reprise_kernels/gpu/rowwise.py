"""Kernels that treat each row alone: the residual and its norm, a gate, the soft cap, and taking output rows."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from reprise_kernels.gpu import records as r
from reprise_kernels.gpu.arithmetic import exact_exp, inverse_rms
from reprise_kernels.gpu.device import Gpu
from reprise_kernels.gpu.storage import Buffer, power_of_two
from reprise_kernels.interface import GateFunction


@triton.jit
def _cells(count: tl.tensor, WIDTH: tl.constexpr, HEIGHT: tl.constexpr, SPAN: tl.constexpr) -> tuple:
    """This program's rows and columns, which of the rows are live, and which cells."""
    row = (tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    column = tl.arange(0, SPAN)[None, :]
    live = row < count
    return row, column, live, live & (column < WIDTH)


@triton.jit
def _quick_inverse_rms(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Each row is summed in one tree, whose shape is set by the tile and the warps."""
    return tl.rsqrt(tl.sum(x * x, axis=1) * (1.0 / WIDTH) + eps)[:, None]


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
    EXACT: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    HEIGHT: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    row, column, live, cells = _cells(tl.load(count), WIDTH, HEIGHT, SPAN)
    start = row * STRIDE
    if weight is not None:
        gain = tl.load(weight + column, mask=column < WIDTH)
    x = tl.load(residual + start + column, mask=cells, other=0.0).to(tl.float32)
    if delta is not None:
        change = tl.load(delta + start + column, mask=cells, other=0.0).to(tl.float32)
        if delta_weight is not None:
            change *= inverse_rms(delta + start, live, eps, WIDTH) if EXACT else _quick_inverse_rms(change, eps, WIDTH)
            change *= tl.load(delta_weight + column, mask=column < WIDTH, other=0.0)
        x = (x + change) * scale
        # In a small tile several threads load each cell, and all must have done so before one overwrites it.
        tl.debug_barrier()
        tl.store(residual + start + column, x, mask=cells)
    if weight is not None:
        if EXACT:
            tl.debug_barrier()  # other threads stored what this reads
            x *= inverse_rms(residual + start, live, eps, WIDTH)
        else:
            x *= _quick_inverse_rms(x, eps, WIDTH)
        x *= gain
    tl.debug_barrier()  # `out` may be one of the inputs
    tl.store(out + start + column, x, mask=cells)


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
    exponent = gates * tl.fma(gates * gates, -0.07135481627, -1.5957691216) if FUNCTION == "gelu_tanh" else -gates
    gated = tl.div_rn(values if FUNCTION == "sigmoid" else values * gates, exact_exp(exponent) + 1.0)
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
def soft_cap_kernel(
    count: tl.tensor, x: tl.tensor, cap: tl.tensor, slope: tl.tensor, STRIDE: tl.constexpr, SPAN: tl.constexpr
) -> None:
    """A program takes SPAN cells. tanh(y) = (exp(2y) - 1) / (exp(2y) + 1), which keeps the padding's zeros."""
    cell = tl.program_id(0).to(tl.int64) * SPAN + tl.arange(0, SPAN)
    live = cell < tl.load(count).to(tl.int64) * STRIDE
    values = tl.load(x + cell, mask=live, other=0.0).to(tl.float32)
    power = exact_exp(values * slope)
    capped = tl.div_rn(power - 1.0, power + 1.0) * cap
    tl.store(x + cell, tl.where(tl.abs(values) < float("inf"), capped, float("nan")), mask=live)


def _launch(gpu: Gpu, kernel: object, rows: int, out: Buffer, *args: object) -> None:
    """The tile and the warps follow from the width alone."""
    span = power_of_two(out.width)
    height = min(max(2048 // span, 1), 16)
    warps = min(max(span // 512, 4), 16)
    grid = (-(-rows // height),)
    gpu.launch(kernel, grid, *args, WIDTH=out.width, STRIDE=out.stride, HEIGHT=height, SPAN=span, num_warps=warps)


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
    *,
    exact: bool,
) -> None:
    tensors = count, residual.values, None if delta is None else delta.values, *weights, out.values
    _launch(gpu, add_norm_kernel, rows, out, *tensors, float(eps), float(scale), exact)


def soft_cap(gpu: Gpu, count: Tensor, rows: int, x: Buffer, cap: float) -> None:
    """A row of logits is too wide for one program."""
    span = 4096
    grid = (-(-rows * x.stride // span),)
    gpu.launch(soft_cap_kernel, grid, count, x.values, float(cap), 2 / cap, STRIDE=x.stride, SPAN=span, num_warps=4)


def apply_gate(gpu: Gpu, count: Tensor, rows: int, gate: Buffer, function: GateFunction, x: Buffer) -> None:
    _launch(gpu, gate_kernel, rows, x, count, gate.values, x.values, function)


def take(gpu: Gpu, step: Tensor, rows: int, x: Buffer, out: Buffer) -> None:
    _launch(gpu, take_kernel, rows, out, step, x.values, out.values)
