"""Kernels that treat each row by itself: RMSNorm, and the choice of output rows."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from reprise_kernels.compiling import inlined
from reprise_kernels.cpu.program import Count, kernel
from reprise_kernels.cpu.simd import F32, LANES, at, floats, fma, lanes, load, store, total, where


@inlined
def inverse_rms(x: F32, width: int, eps: float) -> np.float32:
    """Lane i chains the squares of elements i, i + 16, ...; `total` adds the lanes."""
    squares = floats(0)
    for i in range(0, width, LANES):
        part = where(lanes() < width - i, load(x, i), 0.0)
        squares = fma(part, part, squares)
    return np.float32(1) / np.sqrt(total(squares) / np.float32(width) + np.float32(eps))


@inlined
def rms_norm(x: F32, width: int, weight: F32, eps: float, out: F32) -> None:
    """Nothing past `width` changes."""
    scale = inverse_rms(x, width, eps)
    for i in range(0, width, LANES):
        store(out, i, where(lanes() < width - i, load(x, i) * scale * load(weight, i), load(out, i)))


class Norm(NamedTuple):
    residual: F32
    adds: int
    delta: F32
    norms_delta: int
    delta_weight: F32
    scale: float
    norms_out: int
    weight: F32
    eps: float
    width: int
    stride: int
    rows: int  # a `Count`
    grain: int
    out: F32


@kernel(Norm)
def add_norm(arguments: Any, view: Any, task: int, scratch: F32) -> None:
    op = arguments[0]
    for row in range(task * op.grain, min((task + 1) * op.grain, view[0].counts[op.rows])):
        residual, out = at(op.residual, row * op.stride), at(op.out, row * op.stride)
        if op.adds:
            delta = at(op.delta, row * op.stride)
            if op.norms_delta:
                rms_norm(delta, op.width, op.delta_weight, op.eps, scratch)
                delta = scratch
            for i in range(0, op.width, LANES):
                added = (load(residual, i) + load(delta, i)) * op.scale
                store(residual, i, where(lanes() < op.width - i, added, 0.0))
        if op.norms_out:
            rms_norm(residual, op.width, op.weight, op.eps, out)
        else:
            for i in range(0, op.width, LANES):
                store(out, i, load(residual, i))


class Take(NamedTuple):
    x: F32
    stride: int
    grain: int
    out: F32


@kernel(Take)
def take(arguments: Any, view: Any, task: int, scratch: F32) -> None:
    op, step = arguments[0], view[0]
    for row in range(task * op.grain, min((task + 1) * op.grain, step.counts[Count.OUTPUTS.value])):
        for i in range(0, op.stride, LANES):
            store(op.out, row * op.stride + i, load(op.x, step.outputs[row] * op.stride + i))
