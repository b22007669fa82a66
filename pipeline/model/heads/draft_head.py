"""What a draft head computes, whichever kind it is.

Its row at position p takes a hidden state and the token at p + 1, and predicts the token at p + 2. For a real token
that state comes from the target's row at p. For a drafted one it is the head's own, from its row before.
"""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.model.layers.concat_linear import ConcatLinear
from pipeline.model.layers.layer import KVState, Layer
from pipeline.model.layers.parameters import Linear, RMSNorm, Shapes


@dataclass(frozen=True)
class DraftHead:
    layers: tuple[Layer, ...]  # each with attention for a mixer
    prefix: str  # of the layers' tensors, before "layers.0."
    final_norm: RMSNorm
    eps: float
    # It reads the target's residual stream after so many layers each. With none, it reads the final, normed state.
    aux_layers: tuple[int, ...] = ()
    aux_projection: ConcatLinear | None = None  # from those to one hidden state
    entry: ConcatLinear | None = None  # from the embedding and the hidden state to the residual; None: it is that state
    norms_residual: bool = False  # the first layer's residual starts as its normed input
    feeds_back_normed: bool = True  # the next row's hidden state is taken after the final norm, or else before it
    embedding: Linear | None = None  # None: the target's
    output: Linear | None = None  # to the logits; None: the target's head

    @property
    def states(self) -> list[KVState]:
        """What it keeps in the target's KV cache.

        A layer with a window keeps every token too. It can then join the target's groups, and the engine frees none
        of its blocks while the sequence runs.
        """
        states = (layer.mixer.state for layer in self.layers)
        return [state._replace(window=0) for state in states if isinstance(state, KVState)]

    def layer_prefix(self, index: int) -> str:
        return f"{self.prefix}layers.{index}."

    def shapes(self) -> Shapes:
        """Every tensor that its checkpoint must have."""
        shapes = self.final_norm.shapes()
        for part in (self.aux_projection, self.entry, self.embedding, self.output):
            if part:
                shapes |= part.shapes()
        for index, layer in enumerate(self.layers):
            shapes |= {self.layer_prefix(index) + name: shape for name, shape in layer.shapes().items()}
        return shapes
