"""Puts a checkpoint's tensors on a device, one kernel's worth at a time."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from pipeline.model.layers.parameters import Linear, RMSNorm, Shape, Shapes, Vector
from pipeline.model.layers.rotary import QueryScale, Rotary, query_scale_table, rotary_table
from pipeline.model.weights import Weights
from reprise_kernels.interface import Buffer, Kernels, Matrix, Rows, Table


@dataclass(frozen=True)
class Loader:
    kernels: Kernels
    weights: Weights
    dtype: torch.dtype  # of the matrices
    max_context: int
    prefix: str = ""  # of the tensors' names
    embedding: Matrix = None  # the model's, for a layer that looks the tokens up again
    # A copy with another prefix shares these two, and so all layers do.
    _tables: dict[Rotary | QueryScale, Table] = field(default_factory=dict)
    _buffers: dict[tuple[str, Rows, int, bool], Buffer] = field(default_factory=dict)

    def matrix(self, linear: Linear) -> Matrix:
        parts = self._read(linear.shapes(), ".weight", self.dtype)
        biases = self._read(linear.shapes(), ".bias", torch.float32)
        return self.kernels.matrix(parts, torch.cat(biases) if biases else None)

    def gated_matrix(self, gate_up: Linear) -> Matrix:
        """From two parts, or from one whose first half is the gate."""
        parts = self._read(gate_up.shapes(), ".weight", self.dtype)
        gate, up = parts if len(parts) == 2 else parts[0].chunk(2)
        return self.kernels.gated_matrix(gate, up)

    def norm(self, norm: RMSNorm, divisor: float = 1.0) -> Table:
        (weight,) = self._read(norm.shapes(), ".weight", torch.float32)
        return self.kernels.table((weight + norm.offset) / divisor)

    def vector(self, vector: Vector) -> Tensor:
        """In float32, on the host."""
        (values,) = self._read(vector.shapes(), "", torch.float32)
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

    def tensor(self, name: str, shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
        """As the checkpoint has it, and not yet on the device."""
        return self.weights(self.prefix + name, shape).to(dtype)

    def _read(self, shapes: Shapes, suffix: str, dtype: torch.dtype) -> list[Tensor]:
        names = [name for name in shapes if name.endswith(suffix)]
        return [self.tensor(name, shapes[name], dtype) for name in names]
