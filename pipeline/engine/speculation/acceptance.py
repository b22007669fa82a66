"""A drafter's real acceptance by its stated chance, learned while the job runs."""

from __future__ import annotations

import numpy as np

from drafters.protocol import Drafts
from pipeline.engine.speculation.verification import AcceptedTokens
from reprise_kernels.compiling import compiled

_EDGES = np.array([0, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.96, np.inf])
POINTS = np.array([0, *(_EDGES[:-1] + np.minimum(_EDGES[1:], 1)) / 2, 1])  # the bands' centres, and both ends
_TRUST = 6.0  # in each band, the first estimate counts as this many tokens
_MEMORY = 0.9995  # of a token's weight, for each later step
_REFIT_EVERY = 16


@compiled
def _score(
    offered: np.ndarray,
    verified: np.ndarray,
    tokens: np.ndarray,
    parents: np.ndarray,
    chances: np.ndarray,
    kept_counts: np.ndarray,
    kept_tokens: np.ndarray,
    kept_nodes: np.ndarray,
    seen: np.ndarray,
    stated: np.ndarray,
    hits: np.ndarray,
) -> None:
    for i in range(len(offered)):
        for node in range(offered[i]):
            if parents[i, node] < verified[i]:
                band = 0
                while chances[i, node] >= _EDGES[band + 1]:
                    band += 1
                seen[band] += 1
                stated[band] += chances[i, node]
                for depth in range(kept_counts[i]):
                    parent = kept_nodes[i, depth - 1] if depth else -1
                    hits[band] += parent == parents[i, node] and kept_tokens[i, depth] == tokens[i, node]


@compiled
def _make_rising(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Isotonic regression, by its min-max formula."""
    rising = np.zeros(len(values))
    for first in range(len(values)):
        least = np.inf
        for last in range(len(values) - 1, first - 1, -1):
            total = weight = 0.0
            for i in range(first, last + 1):
                total, weight = total + values[i] * weights[i], weight + weights[i]
            least = min(least, total / weight)
            rising[last] = max(rising[last], least)
    return rising


class AcceptanceRates:
    """A token is scored whenever its parent was verified, even if it was not itself.

    The step tells its fate all the same, so chances too low to be used are still learned, at no cost.
    """

    def __init__(self) -> None:
        self._tallies = np.zeros((3, len(_EDGES) - 1))  # for each band: tokens, their stated chances, those accepted
        self.real = POINTS  # at each of these stated chances
        self._steps = 0

    def observe(self, offered: np.ndarray, drafts: Drafts, kept: AcceptedTokens) -> None:
        """`drafts` counts the tokens that were verified, and `offered` all that the drafter gave."""
        _score(offered, *drafts, kept.counts, kept.tokens, kept.nodes, *self._tallies)
        self._tallies *= _MEMORY
        if self._steps < _REFIT_EVERY or self._steps % _REFIT_EVERY == 0:
            centres, factor, factors = POINTS[1:-1], 1.0, []
            # A band that has seen little errs as the one above it does.
            for stated, hits, trust in np.vstack([self._tallies[1:], _TRUST * centres]).T[::-1].tolist():
                factor = (hits + trust * factor) / (stated + trust)
                factors.append(factor)
            real = _make_rising(centres * factors[::-1], self._tallies[0] + 0.1)
            # The small slope keeps the drafter's order among tokens of equal worth, and the curve invertible.
            self.real = np.minimum([0, *real, real[-1] / centres[-1]], 1) + 1e-6 * POINTS
        self._steps += 1
