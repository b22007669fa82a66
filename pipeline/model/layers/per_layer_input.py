"""Gemma 4's per-layer embeddings: down(gelu(gate(residual)) * input), where each layer has its own input for a token.

That input is the sum of two parts, over the root of two: the token's row of a table, and a normed projection of its
ordinary embedding. The table and the projection hold all layers side by side, and each layer loads its own slice.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pipeline.model.layers.layer import RunFeedForward
from pipeline.model.layers.parameters import Linear, RMSNorm, Shapes
from reprise_kernels.interface import Activation, Buffer, Rows

if TYPE_CHECKING:
    from pipeline.model.loader import Loader


@dataclass(frozen=True)
class PerLayerTables:
    """What all layers share. These names are not relative to a layer."""

    table: Linear  # [vocabulary, layers * width]
    projection: Linear  # [layers * width, the model's width]
    norm: RMSNorm

    def shapes(self) -> Shapes:
        return self.table.shapes() | self.projection.shapes() | self.norm.shapes()


@dataclass(frozen=True)
class PerLayerInput:
    tables: PerLayerTables
    index: int  # of the layer
    gate: Linear
    down: Linear
    activation: Activation
    eps: float

    @property
    def width(self) -> int:
        return self.down.inputs

    def shapes(self) -> Shapes:
        return self.gate.shapes() | self.down.shapes()

    def load(self, loader: Loader, rows: Rows) -> RunFeedForward:
        kernels, width = loader.kernels, self.width
        own = slice(self.index * width, (self.index + 1) * width)
        unprefixed = replace(loader, prefix="")
        (whole_projection,) = self.tables.projection.shapes().items()
        table = unprefixed.lookup_table(self.tables.table, own)
        projection = loader.matrix_of([unprefixed.weight(*whole_projection, own)])
        norm = unprefixed.norm(self.tables.norm)
        gate, down = loader.matrix(self.gate), loader.matrix(self.down)

        embedded = loader.buffer("embedded", Rows.TOKENS, self.gate.inputs)
        looked_up, projected = (loader.buffer(name, Rows.TOKENS, width) for name in ("looked up", "projected"))
        inputs = loader.buffer("per-layer input", Rows.TOKENS, width)
        gated = loader.buffer("per-layer input", rows, width)  # `inputs`, or its sampled rows
        opening = loader.buffer("per-layer gate", rows, width)

        def forward(x: Buffer, residual: Buffer, out: Buffer) -> None:
            if self.index == 0:  # unscaled, since Gemma divides the projection by the embedding's scale
                kernels.embed(loader.embedding, 1.0, embedded)
            kernels.embed(table, math.sqrt(width), looked_up)
            kernels.linear(embedded, projection, projected)
            kernels.add_norm(looked_up, projected, norm, None, self.eps, inputs, math.sqrt(0.5))
            if rows == Rows.OUTPUTS:
                kernels.take(inputs, gated)
            kernels.linear(x, gate, opening)
            kernels.apply_gate(opening, self.activation, gated)
            kernels.linear(gated, down, out)

        return forward
