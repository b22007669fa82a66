"""The least arithmetic and memory traffic that some outputs need, whichever engine makes them."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, prod
from typing import NamedTuple

from pipeline.model.architecture import Architecture
from pipeline.model.layers.layer import FeedForward, KVState
from pipeline.model.layers.routed_experts import ExpertsBesideMLP, RoutedExperts


class Need(NamedTuple):
    flops: int
    traffic: int  # bytes of 16-bit weights, without speculation


def _used_weights(feed_forward: FeedForward) -> int:
    """Those that one token goes through. A step reads no fewer, and more if its tokens choose other experts."""
    stored = sum(prod(shape) for shape in feed_forward.shapes().values() if len(shape) > 1)
    experts = feed_forward.experts if isinstance(feed_forward, ExpertsBesideMLP) else feed_forward
    if not isinstance(experts, RoutedExperts):
        return stored
    mixture = experts.mixture
    return stored - (mixture.experts - mixture.top_k) * 3 * mixture.width * mixture.inner


def need(model: Architecture, prompts: Sequence[Sequence[int]], lengths: Sequence[int], in_flight: int) -> Need:
    """For an output of each length after its prompt. Matrices and attention count, and nothing else.

    A prefix that prompts share is computed once. Where no token is sampled, the last layer gives only keys and values.
    """
    heads, layers = model.heads, len(model.layers)
    windows = [layer.mixer.state.window for layer in model.layers if isinstance(layer.mixer.state, KVState)]
    keys_and_values = 2 * heads.kv * heads.size * model.width
    feed_forward = sum(_used_weights(layer.feed_forward) for layer in model.layers) // layers
    layer = keys_and_values + 2 * heads.query * heads.size * model.width + feed_forward
    head = model.vocabulary * model.width

    def through(count: int, positions: range) -> int:
        seen = sum(min(at + 1, window or at + 1) for window in windows[:count] for at in positions)
        return len(positions) * count * layer + 2 * heads.query * heads.size * seen

    def sampled(positions: range) -> int:
        return through(layers, positions) + len(positions) * head

    products = 0
    previous: tuple[int, ...] = ()
    for prompt in sorted(set(map(tuple, prompts))):
        last = len(prompt) - 1
        unshared = range(next((at for at in range(last) if previous[at : at + 1] != prompt[at : at + 1]), last), last)
        products += through(layers - 1, unshared) + len(unshared) * keys_and_values + sampled(range(last, last + 1))
        previous = prompt
    for given, length in zip(prompts, lengths, strict=True):
        products += sampled(range(len(given), len(given) + length - 1))
    passes = max(*lengths, ceil(sum(lengths) / in_flight))
    return Need(2 * products, 2 * passes * (layers * layer + head))
