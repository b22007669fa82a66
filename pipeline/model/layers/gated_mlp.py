"""The dense feed-forward: down(activation(gate(x)) * up(x))."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipeline.model.layers.layer import RunFeedForward
from pipeline.model.layers.parameters import Linear, Shapes
from reprise_kernels.interface import Activation, Buffer, Rows

if TYPE_CHECKING:
    from pipeline.model.loader import Loader


@dataclass(frozen=True)
class GatedMLP:
    gate_up: Linear
    down: Linear
    activation: Activation

    @property
    def width(self) -> int:
        return self.down.inputs

    def shapes(self) -> Shapes:
        return self.gate_up.shapes() | self.down.shapes()

    def load(self, loader: Loader, rows: Rows) -> RunFeedForward:
        kernels = loader.kernels
        gate_up = loader.gated_matrix(self.gate_up)
        down = loader.matrix(self.down)
        inner = loader.buffer("inner", rows, self.width)

        def forward(x: Buffer, residual: Buffer, out: Buffer) -> None:
            kernels.gated(x, gate_up, self.activation, inner)
            kernels.linear(inner, down, out)

        return forward
