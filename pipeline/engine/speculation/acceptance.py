"""Calibration: how often a drafted token is accepted, by the probability that its drafter gave it."""

from __future__ import annotations

import numpy as np
import scipy  # `scipy.optimize` is slow to import, and loads at its first use

from drafters.protocol import Drafts
from pipeline.engine.speculation.verification import AcceptedTokens
from reprise_kernels.compiling import compiled

_BIN_EDGES = np.array([0, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.96, 1])
_BIN_CENTRES = (_BIN_EDGES[:-1] + _BIN_EDGES[1:]) / 2
CURVE_PROBS = np.array([0, *_BIN_CENTRES, 1])  # the drafter's probabilities at which `AcceptanceRates.curve` is given
_DRAFTED, _EXPECTED, _ACCEPTED = range(3)  # a bin's totals: its tokens, the sum of their probabilities, those accepted

_PRIOR_TOKENS = 6.0  # in each bin, the first estimate counts as this many tokens
_EMPTY_BIN_WEIGHT = 0.1  # in tokens: the regression needs every weight to be positive
_DECAY = 0.9995  # of a token's weight, for each later step
_REFIT_EVERY = 16  # steps between two fits of the curve. It is also fitted after each of the first 16.


@compiled
def _count(proposed: Drafts, verified_counts: np.ndarray, accepted: AcceptedTokens, totals: np.ndarray) -> None:
    """Add each proposed token to the totals of its probability's bin."""
    for i in range(len(proposed.counts)):
        for node in range(proposed.counts[i]):
            token, parent, prob = proposed.tokens[i, node], proposed.parents[i, node], proposed.probs[i, node]
            if parent >= verified_counts[i]:
                continue
            bin_ = 0
            while bin_ + 1 < len(_BIN_CENTRES) and prob >= _BIN_EDGES[bin_ + 1]:
                bin_ += 1
            totals[_DRAFTED, bin_] += 1
            totals[_EXPECTED, bin_] += prob
            for depth in range(accepted.counts[i]):
                sampled_after = accepted.nodes[i, depth - 1] if depth else -1
                if sampled_after == parent and accepted.tokens[i, depth] == token:
                    totals[_ACCEPTED, bin_] += 1


class AcceptanceRates:
    """A proposed token is counted whenever its parent was verified, even if it was not itself.

    The token that was sampled after the parent tells whether it was right. So the rates of probabilities that are too
    low to be worth a row are still learned, at no cost.
    """

    def __init__(self) -> None:
        self.curve = CURVE_PROBS  # the acceptance rate at each of CURVE_PROBS: at first the drafter is believed
        self._totals = np.zeros((3, len(_BIN_CENTRES)))
        self._steps = 0

    def observe(self, proposed: Drafts, verified_counts: np.ndarray, accepted: AcceptedTokens) -> None:
        """Of each sequence's proposal, the first `verified_counts` tokens went through the model."""
        _count(proposed, verified_counts, accepted, self._totals)
        self._totals *= _DECAY
        if self._steps < _REFIT_EVERY or self._steps % _REFIT_EVERY == 0:
            self._fit()
        self._steps += 1

    def prob_for(self, rate: float) -> float:
        """The drafter's probability for tokens that are accepted at this rate, or 1 if none are."""
        return float(np.interp(rate, self.curve, CURVE_PROBS))

    def _fit(self) -> None:
        drafted, expected, accepted = self._totals
        # Accepted over expected, in each bin. One with few tokens stays near the ratio of the bin above it.
        rates, ratio = np.empty(len(_BIN_CENTRES)), 1.0
        for bin_ in reversed(range(len(rates))):
            prior = _PRIOR_TOKENS * _BIN_CENTRES[bin_]
            ratio = (accepted[bin_] + prior * ratio) / (expected[bin_] + prior)
            rates[bin_] = ratio * _BIN_CENTRES[bin_]
        rates = scipy.optimize.isotonic_regression(rates, weights=drafted + _EMPTY_BIN_WEIGHT).x
        rate_of_certain = rates[-1] / _BIN_CENTRES[-1]
        # The small slope keeps the curve strictly rising, so that it can be inverted.
        self.curve = np.minimum([0, *rates, rate_of_certain], 1) + 1e-6 * CURVE_PROBS
