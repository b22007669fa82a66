"""The first attention of EAGLE-3, whose product takes the token's embedding beside the layer's input."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pipeline.model.layers.concat_linear import ConcatLinear
from pipeline.model.layers.layer import KVState
from pipeline.model.layers.parameters import Linear, RMSNorm, Shapes
from pipeline.model.layers.self_attention import LoadedAttention, SelfAttention
from reprise_kernels.interface import Buffer, Rows

if TYPE_CHECKING:
    from pipeline.model.loader import Loader


@dataclass(frozen=True)
class TokenAttention:
    attention: SelfAttention  # as it would be without the embedding
    embedding_norm: RMSNorm

    @property
    def state(self) -> KVState:
        return self.attention.state

    @property
    def output(self) -> Linear:
        return self.attention.output

    @property
    def _qkv(self) -> ConcatLinear:
        wide = replace(self.attention.qkv, inputs=2 * self.attention.qkv.inputs)
        return ConcatLinear(wide, (self.embedding_norm, None), self.attention.eps)

    def shapes(self) -> Shapes:
        return self.attention.shapes() | self._qkv.shapes()

    def load(self, loader: Loader, cache_layer: int) -> LoadedAttention:
        product = self._qkv.load(loader)
        embedded = loader.buffer("embedded", Rows.TOKENS, self.embedding_norm.width)

        def project(x: Buffer, qkv: Buffer) -> None:
            loader.kernels.embed(loader.embedding, 1.0, embedded)
            product([embedded, x], qkv)

        return LoadedAttention(self.attention, loader, cache_layer, project)
