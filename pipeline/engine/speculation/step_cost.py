"""What a step costs, learned while the job runs."""

from __future__ import annotations

import numpy as np

from reprise_kernels.compiling import inlined

_KNOTS = np.array([*range(1, 8), *(base << shift for shift in range(2, 9) for base in (2, 3)), 1024, 4096, 2.0**18])
_SEGMENTS = len(_KNOTS) - 1
_MEMORY = 0.998  # of a step's weight, for each later step
_REFIT_EVERY = 16


@inlined
def interpolate(x: float, xs: np.ndarray, ys: np.ndarray) -> float:
    """The broken line through rising `xs`, continued past its ends."""
    i = 1
    while i < len(xs) - 1 and xs[i] < x:
        i += 1
    return ys[i - 1] + (ys[i] - ys[i - 1]) * (x - xs[i - 1]) / (xs[i] - xs[i - 1])


@inlined
def step_seconds(rows: int, line: np.ndarray) -> float:
    return interpolate(rows, _KNOTS, line)


class StepCostModel:
    """Seconds for a step = a constant + a broken line in its rows + terms for cached tokens and unsampled rows.

    The fit is by least squares on relative errors. Where there is no data, a slope follows its neighbours, and
    leans to zero: that tempts the scheduler to try more rows, and so to learn what they cost.
    """

    def __init__(self) -> None:
        size = _SEGMENTS + 3
        self._gram, self._moments = np.zeros((size, size)), np.zeros(size)
        self._weights = np.zeros(size)
        self.line = np.zeros(len(_KNOTS))  # seconds at each knot, with all rows sampled and nothing cached
        self.cached_seconds = 0.0  # for each cached token
        self._unit = 0.0  # seconds of the first step, which sets the priors' scale
        self._seen: list[tuple[int, int, int, float]] = []
        self.steps = 0

    def observe(self, rows: int, unsampled: int, cached: int, seconds: float) -> None:
        self._seen.append((rows, unsampled, cached, max(seconds, 1e-9)))
        self.steps += 1
        if self.steps <= 2 * _REFIT_EVERY or self.steps % _REFIT_EVERY == 0:
            self._refit()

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
        typical = np.maximum(self.line, self._unit)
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
        self.line = max(self._weights[0], 0.1 * self._unit) + np.concatenate([[0], rises.cumsum()])
        self.cached_seconds = float(self._weights[-1])
