"""The attention mixer: causal, with grouped queries, over the whole sequence or a sliding window."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pipeline.model.layers.layer import KVState, RunMixer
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

    def load(self, loader: Loader, cache_layer: int) -> RunMixer:
        kernels = loader.kernels
        matrix = loader.matrix(self.qkv)
        rotary = loader.rotary(self.rotary) if self.rotary else None
        norms = (loader.norm(self.head_norms[0]), loader.norm(self.head_norms[1])) if self.head_norms else None
        options = QkvOptions(
            parts=self.qkv_parts,
            norms_values=self.norms_values,
            pairs_halves=bool(self.rotary and self.rotary.pairs_halves),
            query_scales=loader.query_scales(self.query_scale) if self.query_scale else None,
        )
        sinks = loader.table(loader.vector(self.sinks)) if self.sinks else None
        qkv = loader.buffer("qkv", Rows.TOKENS, self.qkv.outputs)

        def forward(x: Buffer, cache: Cache, out: Buffer) -> None:
            kernels.linear(x, matrix, qkv)
            kernels.rotate_store(qkv, cache, cache_layer, rotary, norms, self.eps, options)
            kernels.attend(qkv, cache, cache_layer, self.scale, self.state.window, out, sinks)

        return forward
