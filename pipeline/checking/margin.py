"""By how much a token lost a draw, in logits. It tells a near tie under other numerics from a wrong token."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from reprise_kernels.cpu.gumbel import noise
from reprise_kernels.interface import SamplingMetadata
from reprise_kernels.reference import edited


def margin(logits: Tensor, sampling: SamplingMetadata, row: int, token: int) -> float:
    """How far the logits are from making `token` the row's pick. Infinite if a ban or the mask removes it.

    The token must pass the filters, and each rival must either score less or fail them. This is the largest of those
    gaps. It is in logits, not over the temperature, so that one rounding error gives one margin at any temperature.
    """
    x, temperature = edited(logits, sampling, row).numpy(), float(sampling.temperature[row])
    if x[token] == -np.inf:
        return np.inf
    if temperature == 0:
        return float(x.max() - x[token])
    scores = x + temperature * noise(int(sampling.seeds[row]), int(sampling.indices[row]), len(x))
    slack = _slack(x, temperature, int(sampling.top_k[row]), float(sampling.top_p[row]), float(sampling.min_p[row]))
    # A rival stops winning when it loses its lead or leaves the filters, whichever is nearer.
    rival_gaps = np.minimum(scores - scores[token], slack)
    return float(max(0, -slack[token], rival_gaps.max()))


def _slack(x: np.ndarray, temperature: float, top_k: int, top_p: float, min_p: float) -> np.ndarray:
    """How far each logit may fall and still pass the filters. Negative for a token that they remove."""
    slack = np.where(x > -np.inf, np.inf, x)
    if min_p > 0:
        slack = x - (x.max() + temperature * np.log(min_p))
    if not top_k and top_p >= 1:
        return slack
    order = np.argsort(-x, kind="stable")[: np.count_nonzero(x > -np.inf)]
    ranked = x[order]
    left = int(np.count_nonzero(slack >= 0))  # how many tokens have passed the filters so far
    if top_k:
        slack[order] = np.minimum(slack[order], _rank_slack(ranked, top_k))
        left = min(left, top_k)
    if top_p < 1:
        slack[order] = np.minimum(slack[order], _nucleus_slack(ranked, left, temperature, top_p))
    return slack


def _nucleus_slack(ranked: np.ndarray, left: int, temperature: float, top_p: float) -> np.ndarray:
    """An estimate, for the first `left` tokens as top_p sees them.

    A token crosses the edge when the mass ranked before it crosses top_p, or when it swaps ranks with a token on the
    other side. The nearer of the two counts.
    """
    mass = np.exp((ranked - ranked[0]) / temperature) * (np.arange(len(ranked)) < left)

    def shift(before: np.ndarray) -> np.ndarray:
        """How far the logits that have the mass `before` must all rise for their share to be top_p."""
        with np.errstate(divide="ignore"):
            odds = np.log(before.clip(0)) - np.log((mass.sum() - before).clip(0))
        return temperature * (np.log(top_p / (1 - top_p)) - odds)

    by_mass = shift(np.cumsum(mass) - mass)
    kept = int(np.count_nonzero(by_mass > 0))
    by_rank = _rank_slack(ranked, kept)
    slack = np.where(np.abs(by_mass) < np.abs(by_rank), by_mass, by_rank)
    # A kept token also leaves if it falls behind the last kept one, and the others' mass then reaches top_p.
    when_ranked_last = np.maximum(ranked[:kept] - ranked[kept - 1], shift(mass[:kept].sum() - mass[:kept]))
    slack[:kept] = np.minimum(slack[:kept], when_ranked_last)
    return slack


def _rank_slack(ranked: np.ndarray, kept: int) -> np.ndarray:
    """For a cut after `kept` tokens: the gap from each to the nearest token on the other side."""
    if kept >= len(ranked):
        return np.full(len(ranked), np.inf)
    return np.concatenate([ranked[:kept] - ranked[kept], ranked[kept:] - ranked[kept - 1]])
