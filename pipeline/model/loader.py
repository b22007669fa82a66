"""Puts a checkpoint's tensors on a device, one kernel's worth at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pipeline.errors import UsageError
from pipeline.model.layers.parameters import Linear, RMSNorm, Shape, Shapes, Vector
from pipeline.model.layers.rotary import QueryScale, Rotary, query_scale_table, rotary_table
from pipeline.model.quantization.methods import REMEDY
from pipeline.model.weights import Weights
from reprise_kernels.interface import (
    Buffer,
    DeltaHeads,
    DeltaWeights,
    Experts,
    ExpertWeights,
    Kernels,
    Matrix,
    Mixture,
    Recurrence,
    Rows,
    Table,
)
from reprise_kernels.quantized import Quantized, Weight, stored_alike


class Handles:
    """What a device has packed for one part of a model, in order."""

    def __init__(self) -> None:
        self._all: list[Any] = []
        self._next = 0

    def rewind(self) -> None:
        self._next = 0

    def place(self, pack: Callable[..., Any], overwrite: Callable[..., None], *weights: Any) -> Any:
        """The next handle, with these weights in it. It is made only once."""
        if self._next == len(self._all):
            self._all.append(pack(*weights))
        else:
            overwrite(self._all[self._next], *weights)
        self._next += 1
        return self._all[self._next - 1]


@dataclass(frozen=True)
class Loader:
    """Layers pack their weights through this and never through `kernels`, so that each can be overwritten."""

    kernels: Kernels
    weights: Weights
    dtype: torch.dtype  # of the matrices
    max_context: int
    prefix: str = ""  # of the tensors' names
    embedding: Matrix = None  # the model's, for a layer that looks the tokens up again
    handles: Handles = field(default_factory=Handles)
    # A copy with another prefix shares these three, and so all layers do.
    vector_names: set[str] = field(default_factory=set)  # of all that `tensor` has read
    _tables: dict[Rotary | QueryScale, Table] = field(default_factory=dict)
    _buffers: dict[tuple[str, Rows, int, bool], Buffer] = field(default_factory=dict)

    def matrix(self, linear: Linear, columns: slice | None = None) -> Matrix:
        """Or some of its columns. The bias goes with the first column."""
        biases = [] if columns and columns.start else self._read(linear.shapes(), ".bias")
        parts = self._parts(linear)
        if columns:
            named = zip(linear.parts, parts, strict=True)
            parts = [_columns_of(part, columns, self.prefix + name) for name, part in named]
        return self.matrix_of(parts, torch.cat(biases) if biases else None)

    def matrix_of(self, parts: list[Weight], bias: Tensor | None = None) -> Matrix:
        return self.handles.place(self.kernels.matrix, self.kernels.overwrite_matrix, parts, bias)

    def lookup_table(self, table: Linear, columns: slice | None = None) -> Matrix:
        """A matrix for `Kernels.embed`, or some of its columns."""
        ((name, shape),) = table.shapes().items()
        weight = self._stored(name, shape)
        if isinstance(weight, Tensor):
            return self.matrix_of([weight[:, columns or slice(None)].to(self.dtype)])
        if weight.order is not None:
            raise _not_implemented(f"{name} is an embedding in act-order")
        return self.matrix_of([_columns_of(weight, columns, name) if columns else weight])

    def gated_matrix(self, gate_up: Linear) -> Matrix:
        """From two parts, or from one whose first half is the gate."""
        parts, half = self._parts(gate_up), gate_up.outputs // 2
        gate, up = parts if len(parts) == 2 else (parts[0][:half], parts[0][half:])
        if not stored_alike(gate, up):
            raise _not_implemented(f"{self.prefix}{' and '.join(gate_up.parts)} are not quantised alike")
        return self.handles.place(self.kernels.gated_matrix, self.kernels.overwrite_gated_matrix, gate, up)

    def experts(self, mixture: Mixture, experts: Iterable[ExpertWeights], scales: Tensor | None) -> Experts:
        checked = self._checked(experts)
        return self.handles.place(self.kernels.experts, self.kernels.overwrite_experts, mixture, checked, scales)

    def recurrence(self, heads: DeltaHeads, weights: DeltaWeights) -> Recurrence:
        return self.handles.place(self.kernels.recurrence, self.kernels.overwrite_recurrence, heads, weights)

    def table(self, values: Tensor) -> Table:
        return self.handles.place(self.kernels.table, self.kernels.overwrite_table, values)

    def norm(self, norm: RMSNorm, divisor: float = 1.0) -> Table:
        (weight,) = self._read(norm.shapes(), ".weight")
        return self.table((weight + norm.offset) / divisor)

    def vector(self, vector: Vector) -> Tensor:
        """In float32, on the host."""
        (values,) = self._read(vector.shapes(), "")
        return values

    def rotary(self, rotary: Rotary) -> Table:
        if rotary not in self._tables:
            self._tables[rotary] = self.kernels.table(torch.from_numpy(rotary_table(rotary, self.max_context)))
        return self._tables[rotary]

    def query_scales(self, scale: QueryScale) -> Table:
        if scale not in self._tables:
            self._tables[scale] = self.kernels.table(torch.from_numpy(query_scale_table(scale, self.max_context)))
        return self._tables[scale]

    def buffer(self, name: str, rows: Rows, width: int, *, float32: bool = False) -> Buffer:
        """Room for activations. Layers run in turn, so all that ask for the same one get the same memory."""
        key = name, rows, width, float32
        if key not in self._buffers:
            self._buffers[key] = self.kernels.buffer(rows, width, float32=float32)
        return self._buffers[key]

    def tensor(self, name: str, shape: Shape) -> Tensor:
        """One that is no matrix, in float32 on the host."""
        values = self.weights(self.prefix + name, shape)
        if not isinstance(values, Tensor):
            raise _not_implemented(f"{self.prefix}{name} is quantised though it is no matrix")
        self.vector_names.add(self.prefix + name)
        return values.float()

    def weight(self, name: str, shape: Shape, rows: slice = slice(None)) -> Weight:
        """A matrix on the host, or some of its rows."""
        weight = self._stored(name, shape)[rows]
        return weight.to(self.dtype) if isinstance(weight, Tensor) else weight

    def stack(self, name: str, shape: Shape, *, inputs_first: bool = False) -> Iterator[Weight]:
        """Each expert's matrix in turn, with a row for each output. `inputs_first` is of the 16-bit form."""
        stack = self.weights(self.prefix + name, shape)
        assert not isinstance(stack, Quantized)
        if not isinstance(stack, Tensor):
            return stack
        return (matrix.to(self.dtype) for matrix in (stack.mT if inputs_first else stack))

    def _stored(self, name: str, shape: Shape) -> Weight:
        weight = self.weights(self.prefix + name, shape)
        assert isinstance(weight, Tensor | Quantized)
        return weight

    def _parts(self, linear: Linear) -> list[Weight]:
        return [self.weight(name, shape) for name, shape in linear.shapes().items() if name.endswith(".weight")]

    def _read(self, shapes: Shapes, suffix: str) -> list[Tensor]:
        return [self.tensor(name, shape) for name, shape in shapes.items() if name.endswith(suffix)]

    def _checked(self, experts: Iterable[ExpertWeights]) -> Iterator[ExpertWeights]:
        first = None
        for index, expert in enumerate(experts):
            first = first or expert
            if any(isinstance(one, Quantized) and one.order is not None for one in expert[:3]):
                raise _not_implemented(f"The experts of {self.prefix[:-1]} are in act-order")
            pairs = (first.gate, expert.gate), (first.gate, expert.up), (first.down, expert.down)
            if not all(stored_alike(*pair) for pair in pairs):
                raise _not_implemented(f"Expert {index} of {self.prefix[:-1]} is not quantised as the others are")
            yield expert


def _columns_of(weight: Weight, columns: slice, name: str) -> Weight:
    if isinstance(weight, Tensor):
        return weight[:, columns]
    if weight.order is not None:
        raise _not_implemented(f"{name} is in act-order and is read in parts")
    if columns.start % weight.group:
        raise _not_implemented(f"{name} is read in parts, and one begins within a group of {weight.group}")
    groups = slice(columns.start // weight.group, -(-columns.stop // weight.group))
    zeros = None if weight.zeros is None else weight.zeros[:, groups].contiguous()
    codes, scales = weight.codes[:, columns].contiguous(), weight.scales[:, groups].contiguous()
    return replace(weight, codes=codes, scales=scales, zeros=zeros)


def _not_implemented(fault: str) -> UsageError:
    return UsageError(f"{fault}, which is not implemented. {REMEDY}")
