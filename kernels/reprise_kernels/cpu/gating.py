"""Scaling activations by a gate, element by element."""

from __future__ import annotations

from typing import Any, NamedTuple

from reprise_kernels.cpu.arithmetic import exp
from reprise_kernels.cpu.program import kernel
from reprise_kernels.cpu.simd import F32, LANES, load, store


class Gate(NamedTuple):
    gate: F32
    x: F32
    width: int
    stride: int
    rows: int  # a `Count`
    grain: int


@kernel(Gate)
def sigmoid_gate(arguments: Any, view: Any, task: int, scratch: F32) -> None:
    op = arguments[0]
    for row in range(task * op.grain, min((task + 1) * op.grain, view[0].counts[op.rows])):
        for i in range(row * op.stride, row * op.stride + op.width, LANES):
            store(op.x, i, load(op.x, i) / (exp(load(op.gate, i) * -1.0) + 1.0))
