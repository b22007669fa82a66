"""The ways in which checkpoints store a layer's experts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from pipeline.model.layers.parameters import Index, Shapes
from reprise_kernels.interface import ExpertWeights, Mixture

if TYPE_CHECKING:
    from pipeline.model.loader import Loader


class ExpertTensors(Protocol):
    def shapes(self, mixture: Mixture) -> Shapes:
        """All the tensors."""

    def read(self, loader: Loader, mixture: Mixture) -> Iterator[ExpertWeights]:
        """Each expert in turn."""


@dataclass(frozen=True)
class StackedExperts:
    """Two tensors for all experts, as transformers 5 holds them. An expert's gate comes before its up."""

    gate_up: str
    down: str

    def shapes(self, mixture: Mixture) -> Shapes:
        count, width, inner = mixture.experts, mixture.width, mixture.inner
        return {self.gate_up: (count, 2 * inner, width), self.down: (count, width, inner)}

    def read(self, loader: Loader, mixture: Mixture) -> Iterator[ExpertWeights]:
        stacks = [loader.stack(name, shape) for name, shape in self.shapes(mixture).items()]
        for gate_up, down in zip(*stacks, strict=True):
            yield ExpertWeights(gate_up[: mixture.inner], gate_up[mixture.inner :], down)


@dataclass(frozen=True)
class SeparateExperts:
    """Three tensors for each expert, such as `mlp.experts.7.up_proj.weight`."""

    prefix: str
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"

    @property
    def stacked(self) -> StackedExperts:
        """The same experts in transformers' memory."""
        return StackedExperts(f"{self.prefix}.gate_up_proj", f"{self.prefix}.down_proj")

    def pieces_of(self, stack: str, mixture: Mixture) -> dict[str, Index]:
        """The tensors that make one of the two of `stacked`, and where each lies in it."""
        gate_and_up = {self.gate: slice(mixture.inner), self.up: slice(mixture.inner, None)}
        parts = gate_and_up if stack == self.stacked.gate_up else {self.down: slice(None)}
        return {
            f"{self.prefix}.{expert}.{part}.weight": (expert, rows)
            for expert in range(mixture.experts)
            for part, rows in parts.items()
        }

    def _shapes_of(self, expert: int, mixture: Mixture) -> Shapes:
        inward, outward = (mixture.inner, mixture.width), (mixture.width, mixture.inner)
        parts = {self.gate: inward, self.up: inward, self.down: outward}
        return {f"{self.prefix}.{expert}.{part}.weight": shape for part, shape in parts.items()}

    def shapes(self, mixture: Mixture) -> Shapes:
        shapes: Shapes = {}
        for expert in range(mixture.experts):
            shapes |= self._shapes_of(expert, mixture)
        return shapes

    def read(self, loader: Loader, mixture: Mixture) -> Iterator[ExpertWeights]:
        for expert in range(mixture.experts):
            shapes = self._shapes_of(expert, mixture)
            gate, up, down = (loader.weight(name, shape) for name, shape in shapes.items())
            yield ExpertWeights(gate, up, down)


@dataclass(frozen=True)
class InterleavedExperts:
    """gpt-oss's: stacked, with inputs before outputs, with biases, and with gate and up outputs in alternation."""

    prefix: str = "mlp.experts"

    def shapes(self, mixture: Mixture) -> Shapes:
        count, width, inner = mixture.experts, mixture.width, mixture.inner
        return {
            f"{self.prefix}.gate_up_proj": (count, width, 2 * inner),
            f"{self.prefix}.down_proj": (count, inner, width),
            f"{self.prefix}.gate_up_proj_bias": (count, 2 * inner),
            f"{self.prefix}.down_proj_bias": (count, width),
        }

    def read(self, loader: Loader, mixture: Mixture) -> Iterator[ExpertWeights]:
        named = list(self.shapes(mixture).items())
        matrices = [loader.stack(name, shape, inputs_first=True) for name, shape in named[:2]]
        biases = [loader.tensor(name, shape) for name, shape in named[2:]]
        for gate_up, down, gate_up_bias, down_bias in zip(*matrices, *biases, strict=True):
            own_biases = gate_up_bias[0::2], gate_up_bias[1::2], down_bias
            yield ExpertWeights(gate_up[0::2], gate_up[1::2], down, own_biases)
