"""The router, and the sum of a row's experts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from reprise_kernels.exact.arithmetic import exp
from reprise_kernels.exact.fused import fma
from reprise_kernels.exact.products import linear
from reprise_kernels.exact.rowwise import activate, sigmoid
from reprise_kernels.interface import ExpertWeights, Floats, Mixture


def route(logits: Floats, mixture: Mixture, scales: Floats | None = None) -> tuple[NDArray[np.intp], Floats]:
    """Each row's experts [T, top_k], the best first, and their weights. NaN ranks as infinity.

    The softmax's sum is one chain: of the chosen experts by rank, or of all of them by number.
    """
    logits = logits[:, : mixture.experts]
    chosen = np.argsort(-np.where(np.isnan(logits), np.inf, logits), axis=1, kind="stable")[:, : mixture.top_k]
    powers = exp(logits - np.take_along_axis(logits, chosen[:, :1], axis=1))
    own_powers = np.take_along_axis(powers, chosen, axis=1)
    total = np.zeros(len(logits), np.float32)
    for term in (own_powers if mixture.normalise else powers).T:
        total += term
    weights = own_powers / total[:, None]
    return chosen, weights if scales is None else weights * scales[chosen]


def _expert(x: Floats, mixture: Mixture, expert: ExpertWeights) -> Floats:
    gate_bias, up_bias, down_bias = [bias.numpy() for bias in expert.biases] if expert.biases else [None] * 3
    inner = activate(linear(x, expert.gate, gate_bias), linear(x, expert.up, up_bias), mixture.activation)
    return linear(inner, expert.down, down_bias)


def mix_experts(
    x: Floats,
    logits: Floats,
    mixture: Mixture,
    experts: Sequence[ExpertWeights],
    scales: Floats | None = None,
    shared: Floats | None = None,
) -> Floats:
    """One chain over a row's experts by rank, and then the shared expert, whose logit is the last."""
    chosen, weights = route(logits, mixture, scales)
    terms = np.stack([_expert(x, mixture, expert) for expert in experts])
    total = np.zeros_like(x)
    for rank in range(mixture.top_k):
        total = fma(weights[:, rank, None], terms[chosen[:, rank], np.arange(len(x))], total)
    return total if shared is None else fma(sigmoid(logits[:, mixture.experts, None]), shared, total)
