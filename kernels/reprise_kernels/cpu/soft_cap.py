"""Soft-capping of logits. It is imported, and so compiled, only for a model that has it."""

from __future__ import annotations

from typing import Any, NamedTuple

from reprise_kernels.cpu.arithmetic import exp
from reprise_kernels.cpu.program import kernel
from reprise_kernels.cpu.simd import F32, LANES, at, load, store


class Cap(NamedTuple):
    x: F32
    stride: int
    width: int
    cap: float


@kernel(Cap)
def soft_cap(arguments: Any, view: Any, task: int, scratch: F32) -> None:
    """A task is a row. tanh(y) = (exp(2y) - 1) / (exp(2y) + 1), and x - x is NaN unless x is finite."""
    op = arguments[0]
    row, slope = at(op.x, task * op.stride), 2.0 / op.cap
    for i in range(0, op.width, LANES):
        x = load(row, i)
        power = exp(x * slope)
        store(row, i, (power - 1.0) / (power + 1.0) * op.cap + (x - x))
