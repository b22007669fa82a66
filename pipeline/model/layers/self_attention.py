"""The attention mixer: causal, with grouped queries, over the whole sequence or a sliding window."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipeline.model.layers.layer import KVState, RunMixer
from pipeline.model.layers.parameters import Linear, RMSNorm, Shapes
from pipeline.model.layers.rotary import Rotary
from reprise_kernels.interface import Buffer, Cache, Rows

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

    def shapes(self) -> Shapes:
        shapes = self.qkv.shapes() | self.output.shapes()
        for norm in self.head_norms or ():
            shapes |= norm.shapes()
        return shapes

    def load(self, loader: Loader, cache_layer: int) -> RunMixer:
        kernels = loader.kernels
        matrix = loader.matrix(self.qkv)
        rotary = loader.rotary(self.rotary) if self.rotary else None
        norms = (loader.norm(self.head_norms[0]), loader.norm(self.head_norms[1])) if self.head_norms else None
        qkv = loader.buffer("qkv", Rows.TOKENS, self.qkv.outputs)

        def forward(x: Buffer, cache: Cache, out: Buffer) -> None:
            kernels.linear(x, matrix, qkv)
            kernels.rotate_store(qkv, cache, cache_layer, rotary, norms, self.eps)
            kernels.attend(qkv, cache, cache_layer, self.scale, self.state.window, out)

        return forward
