"""A checkpoint's matrices and norms, by name and shape."""

from __future__ import annotations

from dataclasses import dataclass

Shape = tuple[int, ...]
Shapes = dict[str, Shape]  # by the tensor's name
Index = tuple[int | slice, ...]  # of some of a tensor's elements; () is all


@dataclass(frozen=True)
class Linear:
    """One product. The checkpoint may store its matrix in parts, which are stacked in this order."""

    inputs: int
    parts: dict[str, int]  # each one's name and outputs
    bias: bool = False

    @property
    def outputs(self) -> int:
        return sum(self.parts.values())

    def shapes(self) -> Shapes:
        weights: Shapes = {f"{name}.weight": (outputs, self.inputs) for name, outputs in self.parts.items()}
        biases: Shapes = {f"{name}.bias": (outputs,) for name, outputs in self.parts.items()}
        return weights | biases if self.bias else weights


@dataclass(frozen=True)
class Vector:
    """A small tensor that is neither a matrix nor a norm's weight."""

    name: str  # in full
    size: int

    def shapes(self) -> Shapes:
        return {self.name: (self.size,)}


@dataclass(frozen=True)
class RMSNorm:
    name: str
    width: int
    offset: float = 0.0  # added to the stored weight

    def shapes(self) -> Shapes:
        return {f"{self.name}.weight": (self.width,)}
