"""A product whose input is several buffers side by side: linear(cat(norm_0(x_0), norm_1(x_1), ...)).

No kernel joins buffers. So each input is multiplied by its own columns of the matrix, and the results are added.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipeline.model.layers.parameters import Linear, RMSNorm, Shapes
from reprise_kernels.interface import Buffer, Rows

if TYPE_CHECKING:
    from pipeline.model.loader import Loader

RunConcatLinear = Callable[[Sequence[Buffer], Buffer], None]  # (inputs, out), with a row for each token


@dataclass(frozen=True)
class ConcatLinear:
    linear: Linear
    norms: tuple[RMSNorm | None, ...]  # one for each input. An input with none must be a buffer without `float32`.
    eps: float

    @property
    def input_width(self) -> int:
        """Of each."""
        return self.linear.inputs // len(self.norms)

    def shapes(self) -> Shapes:
        shapes = self.linear.shapes()
        for norm in filter(None, self.norms):
            shapes |= norm.shapes()
        return shapes

    def load(self, loader: Loader) -> RunConcatLinear:
        kernels, width = loader.kernels, self.input_width
        norms = [norm and loader.norm(norm) for norm in self.norms]
        matrices = [
            loader.matrix(self.linear, slice(first, first + width)) for first in range(0, self.linear.inputs, width)
        ]
        normed = loader.buffer("normed input", Rows.TOKENS, width)
        term = loader.buffer("term", Rows.TOKENS, self.linear.outputs)

        def forward(inputs: Sequence[Buffer], out: Buffer) -> None:
            for index, (x, norm, matrix) in enumerate(zip(inputs, norms, matrices, strict=True)):
                if norm is not None:
                    kernels.add_norm(x, None, None, norm, self.eps, normed)
                kernels.linear(x if norm is None else normed, matrix, term if index else out)
                if index:
                    kernels.add_norm(out, term, None, None, self.eps, out)

        return forward
