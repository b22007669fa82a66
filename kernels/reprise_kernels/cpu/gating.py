"""Scaling activations by a gate, element by element."""

from __future__ import annotations

from typing import Any, NamedTuple

from reprise_kernels.cpu.arithmetic import exp, gelu_exponent
from reprise_kernels.cpu.program import kernel
from reprise_kernels.cpu.simd import F32, LANES, load, store

FUNCTIONS = ("sigmoid", "silu", "gelu_tanh")
_SIGMOID, _SILU, _GELU = range(3)


class Gate(NamedTuple):
    gate: F32
    function: int  # its place in FUNCTIONS
    x: F32
    width: int
    stride: int
    rows: int  # a `Count`
    grain: int


@kernel(Gate)
def apply_gate(arguments: Any, view: Any, task: int, scratch: F32) -> None:
    op = arguments[0]
    for row in range(task * op.grain, min((task + 1) * op.grain, view[0].counts[op.rows])):
        for i in range(row * op.stride, row * op.stride + op.width, LANES):
            gate, x = load(op.gate, i), load(op.x, i)
            exponent = gelu_exponent(gate) if op.function == _GELU else gate * -1.0
            store(op.x, i, (x if op.function == _SIGMOID else x * gate) / (exp(exponent) + 1.0))
