"""A decoder layer: a mixer, a feed-forward, and the norms around them. Its tensors' names are relative to the layer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from pipeline.model.layers.parameters import Linear, RMSNorm, Shapes, Vector
from reprise_kernels.interface import Buffer, Cache, DeltaHeads, Heads, Rows

if TYPE_CHECKING:
    from pipeline.model.loader import Loader

# A part's kernel calls, once its weights are on a device.
RunMixer = Callable[[Buffer, Cache, Buffer], None]  # (x, the KV cache or the layer's recurrent states, out)
RunFeedForward = Callable[[Buffer, Buffer, Buffer], None]  # (x, the residual of which x is the norm, out)


class KVState(NamedTuple):
    """What attention keeps of a sequence: a key and a value for each token, in 16 bits."""

    heads: Heads
    window: int  # only so many of the latest tokens are read; 0 is all
    source: int | None = None  # an earlier layer, of the same heads and window, whose cache this one reads instead


class RecurrentState(NamedTuple):
    """What a recurrence keeps of a sequence: one state of a fixed size, which every token replaces."""

    heads: DeltaHeads


class Mixer(Protocol):
    """The part of a layer in which a token reads earlier ones."""

    @property
    def state(self) -> KVState | RecurrentState:
        """What it keeps of each sequence between steps."""

    @property
    def output(self) -> Linear:
        """Its last product. The decoder runs this one, since in the last layer only the sampled rows need it."""

    def shapes(self) -> Shapes:
        """All its tensors, those of `output` included."""

    def load(self, loader: Loader, cache_layer: int) -> RunMixer:
        """Put its weights on the device. The result runs on every token of a step, and writes `output`'s input."""


class FeedForward(Protocol):
    """The part of a layer that treats each token alone."""

    @property
    def width(self) -> int:
        """Of its inner activations."""

    def shapes(self) -> Shapes:
        """All its tensors."""

    def load(self, loader: Loader, rows: Rows) -> RunFeedForward:
        """Put its weights on the device. The result runs on buffers that have these rows."""


class Branch(NamedTuple):
    """x += post_norm(feed_forward(norm(x)))."""

    norm: RMSNorm | None
    feed_forward: FeedForward
    post_norm: RMSNorm | None


@dataclass(frozen=True)
class Layer:
    """x += post_mixer_norm(mixer(mixer_norm(x))), then the same with the feed-forward and any extra, and x *= scale."""

    mixer_norm: RMSNorm
    mixer: Mixer
    feed_forward_norm: RMSNorm
    feed_forward: FeedForward
    post_mixer_norm: RMSNorm | None = None
    post_feed_forward_norm: RMSNorm | None = None
    extra: Branch | None = None
    scale: Vector | None = None  # of one element

    @property
    def branches(self) -> list[Branch]:
        """What follows the mixer."""
        first = Branch(self.feed_forward_norm, self.feed_forward, self.post_feed_forward_norm)
        return [first, self.extra] if self.extra else [first]

    def shapes(self) -> Shapes:
        shapes = self.mixer.shapes()
        parts = [part for branch in self.branches for part in (branch.feed_forward, branch.norm, branch.post_norm)]
        for part in (*parts, self.mixer_norm, self.post_mixer_norm, self.scale):
            if part:
                shapes |= part.shapes()
        return shapes
