"""What a step costs and what a drafted token is worth, both learned while the job runs."""

from __future__ import annotations

import numpy as np

from drafters.protocol import Drafts
from pipeline.engine.verification import Kept
from reprise_kernels.compiling import compiled

_KNOTS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 2048, 1 << 18], np.float64)
_SEGMENTS = len(_KNOTS) - 1
_MEMORY = 0.998  # of a step's weight, for each later step
_REFIT_EVERY = 16
_EDGES = np.array([0, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.96, 1.001], np.float32)
_CENTRES = (_EDGES[:-1] + _EDGES[1:]) / 2
_TRUST = 6.0  # a drafter's stated chance counts as this many accepted tokens


class StepCosts:
    """Seconds for a step = a constant + a broken line in its rows + terms for cached tokens and unsampled rows.

    The fit is by least squares on relative errors. Where there is no data, a slope follows its neighbours, and
    leans to zero: that tempts the scheduler to try more rows, and so to learn what they cost.
    """

    def __init__(self) -> None:
        size = _SEGMENTS + 3
        self._gram, self._moments = np.zeros((size, size)), np.zeros(size)
        self._weights = np.zeros(size)
        self._line = np.zeros(len(_KNOTS))
        self._unit = 0.0  # seconds of the first step, which sets the priors' scale
        self._seen: list[tuple[int, int, int, float]] = []
        self.steps = 0

    def observe(self, rows: int, unsampled: int, cached: int, seconds: float) -> None:
        self._seen.append((rows, unsampled, cached, max(seconds, 1e-9)))
        self.steps += 1
        if self.steps <= 2 * _REFIT_EVERY or self.steps % _REFIT_EVERY == 0:
            self._refit()

    def seconds(self, rows: np.ndarray, cached: int) -> np.ndarray:
        """For steps with so many rows, all sampled."""
        return np.interp(rows, _KNOTS, self._line) + self._weights[-1] * cached

    def _refit(self) -> None:
        rows, unsampled, cached, seconds = np.array(self._seen).T
        self._seen.clear()
        spans = np.clip(rows[:, None] - _KNOTS[:-1], 0, np.diff(_KNOTS))
        features = np.column_stack([np.ones_like(rows), spans, -unsampled, cached])
        if self.steps > 2 * _REFIT_EVERY:  # a pause, or a graph's capture, must not bend the line
            seconds = np.minimum(seconds, np.maximum(1.5 * features @ self._weights, seconds / 8))
        scaled, fading = features / seconds[:, None], _MEMORY ** len(rows)
        self._gram = fading * self._gram + scaled.T @ scaled
        self._moments = fading * self._moments + scaled.sum(0)
        self._unit = min(self._unit or np.inf, seconds.min())
        # What a weight would have to be for its feature alone to double a step of the size where it applies.
        typical = np.maximum(self._line, self._unit)
        reach = np.concatenate([[1 / self._unit], _KNOTS[:-1] / typical[:-1], np.array([64, 512]) / self._unit])
        prior = np.diag(np.concatenate([[1e-4], np.full(_SEGMENTS, 2e-3), [0.05, 0.05]]) * reach**2)
        bends = (np.eye(len(reach), k=1) - np.eye(len(reach)))[1:_SEGMENTS] * reach[1:_SEGMENTS, None]
        system, free = self._gram + prior + 0.2 * bends.T @ bends, np.ones(len(reach), bool)
        while True:  # no cost is negative: hold such weights at zero, and fit the others again
            self._weights = np.zeros(len(reach))
            self._weights[free] = np.linalg.solve(system[np.ix_(free, free)], self._moments[free])
            if self._weights.min() >= 0:
                break
            free &= self._weights > 0
        rises = self._weights[1 : 1 + _SEGMENTS] * np.diff(_KNOTS)
        self._line = max(self._weights[0], 0.1 * self._unit) + np.concatenate([[0], rises.cumsum()])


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
    stated: np.ndarray,
    hits: np.ndarray,
) -> None:
    for i in range(len(offered)):
        for node in range(offered[i]):
            if parents[i, node] < verified[i]:
                band = 0
                while chances[i, node] >= _EDGES[band + 1]:
                    band += 1
                stated[band] += chances[i, node]
                for depth in range(kept_counts[i]):
                    parent = kept_nodes[i, depth - 1] if depth else -1
                    hits[band] += parent == parents[i, node] and kept_tokens[i, depth] == tokens[i, node]


class Acceptance:
    """A drafter's real acceptance, by the chance that it states.

    A token is scored whenever its parent was verified, even if it was not itself: the step tells its fate all
    the same. So chances too low to be used are still learned, at no cost.
    """

    def __init__(self) -> None:
        self._stated, self._hits = np.zeros(len(_CENTRES)), np.zeros(len(_CENTRES))
        self._points = np.concatenate([[0], _CENTRES, [1]])
        self._real = self._points
        self._steps = 0

    def observe(self, offered: np.ndarray, drafts: Drafts, kept: Kept) -> None:
        """`drafts` counts the tokens that were verified, and `offered` all that the drafter gave."""
        _score(offered, *drafts, kept.counts, kept.tokens, kept.nodes, self._stated, self._hits)
        self._steps += 1
        if self._steps % 4 == 0:
            self._stated *= _MEMORY**4
            self._hits *= _MEMORY**4
            trust = _TRUST * np.sqrt(_CENTRES)
            factors = (self._hits + trust) / (self._stated + trust)
            real = np.minimum(self._points * np.concatenate([[1], factors, factors[-1:]]), 1)
            rising = (np.maximum.accumulate(real) + np.minimum.accumulate(real[::-1])[::-1]) / 2
            self._real = rising + 1e-6 * self._points

    def real(self, stated: np.ndarray) -> np.ndarray:
        return np.interp(stated, self._points, self._real)

    def stated(self, real: float) -> float:
        return float(np.interp(real, self._real, self._points))
