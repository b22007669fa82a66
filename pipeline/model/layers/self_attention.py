"""The attention mixer: causal, with grouped queries, over the whole sequence or a sliding window."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from pipeline.model.layers.layer import KVState
from pipeline.model.layers.parameters import Linear, RMSNorm, Shapes, Vector
from pipeline.model.layers.rotary import QueryScale, Rotary
from reprise_kernels.interface import Buffer, Cache, QkvOptions, QkvParts, Rows

if TYPE_CHECKING:
    from pipeline.model.loader import Loader


@dataclass(frozen=True)
class SelfAttention:
    state: KVState
    qkv: Linear
    output: Linear
    rotary: Rotary | None
    scale: float  # of the scores
    head_norms: tuple[RMSNorm, RMSNorm] | None  # on each query head, and on each key head
    eps: float  # of those norms
    qkv_parts: QkvParts = "qkv"  # which of the three `qkv` gives
    norms_values: bool = False  # an RMSNorm without a weight on each value head
    query_scale: QueryScale | None = None
    sinks: Vector | None = None  # for each query head, a score that joins the softmax and has no value

    def with_keys_as_values(self) -> SelfAttention:
        """With no product for the values."""
        return replace(self, qkv=self._first_parts(2), qkv_parts="qk")

    def reading_kv_of(self, source: int) -> SelfAttention:
        """With queries alone, over the keys and values that an earlier layer has stored."""
        norms = self.head_norms and (self.head_norms[0], self.head_norms[0])  # no key meets the second
        state = self.state._replace(source=source)
        return replace(self, state=state, qkv=self._first_parts(1), qkv_parts="q", head_norms=norms)

    def _first_parts(self, count: int) -> Linear:
        return replace(self.qkv, parts=dict(list(self.qkv.parts.items())[:count]))

    def shapes(self) -> Shapes:
        shapes = self.qkv.shapes() | self.output.shapes()
        for norm in self.head_norms or ():
            shapes |= norm.shapes()
        return shapes | (self.sinks.shapes() if self.sinks else {})

    def load(self, loader: Loader, cache_layer: int) -> LoadedAttention:
        matrix = loader.matrix(self.qkv)
        return LoadedAttention(self, loader, cache_layer, lambda x, qkv: loader.kernels.linear(x, matrix, qkv))


class StoresKV(Protocol):
    """Any loaded attention."""

    def store(self, x: Buffer, cache: Cache) -> None:
        """Do only what later tokens need: store the keys and values."""


class LoadedAttention:
    """A `RunMixer`. `project(x, qkv)` is the product that gives the queries, keys and values."""

    def __init__(
        self, attention: SelfAttention, loader: Loader, cache_layer: int, project: Callable[[Buffer, Buffer], None]
    ) -> None:
        self._attention, self._kernels, self._cache_layer, self._project = (
            attention,
            loader.kernels,
            cache_layer,
            project,
        )
        rotary, norms = attention.rotary, attention.head_norms
        self._rotary = loader.rotary(rotary) if rotary else None
        self._norms = (loader.norm(norms[0]), loader.norm(norms[1])) if norms else None
        self._options = QkvOptions(
            parts=attention.qkv_parts,
            norms_values=attention.norms_values,
            pairs_halves=bool(rotary and rotary.pairs_halves),
            query_scales=loader.query_scales(attention.query_scale) if attention.query_scale else None,
        )
        self._sinks = loader.table(loader.vector(attention.sinks)) if attention.sinks else None
        self._qkv = loader.buffer("qkv", Rows.TOKENS, attention.qkv.outputs)

    def store(self, x: Buffer, cache: Cache) -> None:
        self._project(x, self._qkv)
        eps = self._attention.eps
        self._kernels.rotate_store(self._qkv, cache, self._cache_layer, self._rotary, self._norms, eps, self._options)

    def __call__(self, x: Buffer, cache: Cache, out: Buffer) -> None:
        self.store(x, cache)
        scale, window = self._attention.scale, self._attention.state.window
        self._kernels.attend(self._qkv, cache, self._cache_layer, scale, window, out, self._sinks)
