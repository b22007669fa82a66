"""Attention whose result is scaled, element by element, by the sigmoid of another product of its input."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pipeline.model.layers.layer import KVState
from pipeline.model.layers.parameters import Linear, Shape, Shapes
from pipeline.model.layers.self_attention import LoadedAttention, SelfAttention
from reprise_kernels.interface import Buffer, Cache, Kernels, Matrix, Rows

if TYPE_CHECKING:
    from pipeline.model.loader import Loader

_QUERIES, _GATES = range(2)


@dataclass(frozen=True)
class GatedAttention:
    attention: SelfAttention
    shared: str  # the part of `attention.qkv` that stores each head's query and then its gate, so is twice as tall

    @property
    def state(self) -> KVState:
        return self.attention.state

    @property
    def output(self) -> Linear:
        return self.attention.output

    @property
    def _gate(self) -> Linear:
        return replace(self.attention.qkv, parts={self.shared: self.output.inputs})

    def shapes(self) -> Shapes:
        stored = {name: (2 * rows, *rest) for name, (rows, *rest) in self._gate.shapes().items()}
        return self.attention.shapes() | stored

    def load(self, loader: Loader, cache_layer: int) -> _LoadedGatedAttention:
        return _LoadedGatedAttention(
            kernels=loader.kernels,
            attention=self.attention.load(self._reading_only(_QUERIES, loader), cache_layer),
            matrix=self._reading_only(_GATES, loader).matrix(self._gate),
            gate=loader.buffer("attention gate", Rows.TOKENS, self._gate.outputs),
        )

    def _reading_only(self, half: int, loader: Loader) -> Loader:
        """A loader to which the shared part's tensors hold the queries alone, or the gates alone."""
        import torch

        stored = {loader.prefix + name: self.shapes()[name] for name in self._gate.shapes()}
        rows = torch.arange(2 * self._gate.outputs).view(-1, 2, self.state.heads.size)[:, half].flatten()

        def read(name: str, shape: Shape) -> Any:
            values: Any = loader.weights(name, stored.get(name, shape))
            return values[rows] if name in stored else values

        return replace(loader, weights=read)


@dataclass(frozen=True)
class _LoadedGatedAttention:
    kernels: Kernels
    attention: LoadedAttention
    matrix: Matrix
    gate: Buffer

    def store(self, x: Buffer, cache: Cache) -> None:
        self.attention.store(x, cache)

    def __call__(self, x: Buffer, cache: Cache, out: Buffer) -> None:
        self.attention(x, cache, out)
        self.kernels.linear(x, self.matrix, self.gate)
        self.kernels.apply_gate(self.gate, "sigmoid", out)
