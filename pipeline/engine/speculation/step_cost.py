"""How long a step takes by its size, fitted to the steps that the job has timed."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import scipy  # `scipy.optimize` is slow to import, and loads at its first use

from reprise_kernels.compiling import inlined

# The numbers of rows at which the cost of one more row may change.
_KNOTS = np.array([*range(1, 9), 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 4096, 2.0**18])
_SEGMENT_ROWS = np.diff(_KNOTS)

# The model's coefficients, in seconds: for a step; for a row in each segment between two knots; saved by a row that
# is not sampled; and for a cached token.
_COEFFICIENTS = len(_SEGMENT_ROWS) + 3
_FIXED, _SLOPES, _UNSAMPLED, _CACHED = 0, slice(1, -2), -2, -1

# What is fitted is each slope's rise over the one before. No rise is negative, so the curve has a roofline's shape, and
# noise cannot make some stretch of rows look free.
_FROM_RISES = np.eye(_COEFFICIENTS)
_FROM_RISES[_SLOPES, _SLOPES] = np.tri(len(_SEGMENT_ROWS))

_DECAY = 0.998  # of a timed step's weight, for each later step
_DRIFT = 0.85  # the share of a step's error that the next is taken to have too, as a machine's speed drifts slowly
_REFIT_EVERY = 16  # steps
_WARM_UP_STEPS = 32  # from a step of a new size on, the model is fitted after each of so many
_NEW_SIZE_RATIO = 1.5  # a size is new if it is this many times larger or smaller than all before it
_OUTLIER_RATIO = 1.5  # a step that takes longer than this many times the prediction is cut down to that,
_MAX_OUTLIER_CUT = 8  # but by no more than this factor, so that a real slowdown is still learned
_MIN_FIXED_SHARE = 0.1  # of the fastest step, so that no step is predicted to be free


class StepSize(NamedTuple):
    rows: int  # tokens that go through the model
    sampled: int  # of those rows. Before drafts are added, this is the number of sequences that decode.
    cached: int  # tokens in the KV cache that the step's sequences attend to


@inlined
def interpolate(x: float, xs: np.ndarray, ys: np.ndarray) -> float:
    """As `np.interp`, but for one x, with no allocation, and continued in a straight line past the ends."""
    i = 1
    while i < len(xs) - 1 and xs[i] < x:
        i += 1
    return ys[i - 1] + (ys[i] - ys[i - 1]) * (x - xs[i - 1]) / (xs[i] - xs[i - 1])


@inlined
def step_seconds(rows: int, cost_curve: np.ndarray) -> float:
    """The time for so many sampled rows with nothing cached, by a `StepCostModel.curve`."""
    return interpolate(rows, _KNOTS, cost_curve)


class StepCostModel:
    """A step's seconds, as a piecewise linear function of its rows, plus terms for unsampled rows and cached tokens.

    The fit is by least squares on relative errors, with no coefficient below zero. It goes mainly by the differences
    between neighbouring steps: a job's steps change in size as slowly as the machine drifts, and would mirror that.
    """

    def __init__(self) -> None:
        self._steps = self._warm_up_until = 0
        self._fewest_rows, self._most_rows = np.inf, 0  # of any step so far
        self.curve = np.zeros(len(_KNOTS))  # seconds at each knot, with all rows sampled and nothing cached
        self.seconds_per_cached_token = 0.0
        self._coefficients = np.zeros(_COEFFICIENTS)
        self._fastest_seconds = np.inf
        self._new_steps: list[tuple[int, int, int, float]] = []
        # The equations of all earlier steps, right-hand side last. Their QR factor stands for them in a fixed size.
        self._equations: Any = np.empty((0, _COEFFICIENTS + 1))
        self._last_equation = np.zeros(_COEFFICIENTS + 1)
        self._equation_sum = np.zeros(_COEFFICIENTS + 1)  # by their weights

    def has_timed(self, rows: int) -> bool:
        """Whether some step was about this small. Prefills alone do not show how much of their time is fixed."""
        return self._fewest_rows <= rows * _NEW_SIZE_RATIO

    def observe(self, size: StepSize, seconds: float) -> None:
        self._new_steps.append((size.rows, size.sampled, size.cached, max(seconds, 1e-9)))
        if not self.has_timed(size.rows) or size.rows > self._most_rows * _NEW_SIZE_RATIO:
            self._warm_up_until = self._steps + _WARM_UP_STEPS
        self._fewest_rows, self._most_rows = min(self._fewest_rows, size.rows), max(self._most_rows, size.rows)
        self._steps += 1
        if self._steps <= self._warm_up_until or self._steps % _REFIT_EVERY == 0:
            self._add_equations()
            self._fit()

    def _add_equations(self) -> None:
        """Each new step asks that predicted seconds / measured seconds = 1."""
        rows, sampled, cached, seconds = np.array(self._new_steps).T
        self._new_steps.clear()
        rows_by_segment = np.clip(rows[:, None] - _KNOTS[:-1], 0, _SEGMENT_ROWS)
        ones = np.ones_like(rows)
        features = np.column_stack([ones, rows_by_segment, sampled - rows, cached])
        if self._steps > self._warm_up_until:  # a pause, or a CUDA graph's capture, must not bend the curve
            seconds = np.clip(_OUTLIER_RATIO * features @ self._coefficients, seconds / _MAX_OUTLIER_CUT, seconds)
        self._fastest_seconds = min(self._fastest_seconds, seconds.min())
        new = np.column_stack([features / seconds[:, None], ones])
        without_drift = new - _DRIFT * np.vstack([self._last_equation, new[:-1]])
        decay = _DECAY ** len(new)
        self._equations = np.linalg.qr(np.vstack([np.sqrt(decay) * self._equations, without_drift]), mode="r")
        self._last_equation, self._equation_sum = new[-1], decay * self._equation_sum + new.sum(axis=0)

    def _priors(self) -> np.ndarray:
        """Weak equations with a right-hand side of zero, which settle the sizes that no step has had.

        There a slope follows its neighbours, and leans to zero. So untried rows look cheap, the budget tries them, and
        their cost is learned. A `weight` counts in timed steps: 1 pulls as hard as one of those does.
        """
        # Times its scale, a coefficient is the share that it adds to a step of a size where it matters.
        scale = np.empty(_COEFFICIENTS)
        weight = np.empty(_COEFFICIENTS)
        scale[_FIXED], weight[_FIXED] = 1 / self._fastest_seconds, 0.0001
        scale[_SLOPES], weight[_SLOPES] = _KNOTS[:-1] / np.maximum(self.curve[:-1], self._fastest_seconds), 0.002
        scale[_UNSAMPLED], weight[_UNSAMPLED] = 64 / self._fastest_seconds, 0.05  # a prefill of 64 rows
        scale[_CACHED], weight[_CACHED] = 512 / self._fastest_seconds, 0.05  # a context of 512 tokens
        smoothness_weight = 0.2

        near_zero = np.diag(np.sqrt(weight) * scale)
        slope_changes = np.diff(np.eye(_COEFFICIENTS)[_SLOPES], axis=0)
        near_neighbour = np.sqrt(smoothness_weight) * scale[_SLOPES][:-1, None] * slope_changes
        return np.vstack([near_zero, near_neighbour])

    def _fit(self) -> None:
        priors = self._priors()
        left = np.vstack([self._equations[:, :-1], priors])
        right = np.concatenate([self._equations[:, -1], np.zeros(len(priors))])
        rises, _ = scipy.optimize.nnls(left @ _FROM_RISES, right, maxiter=100 * _COEFFICIENTS)
        shape = _FROM_RISES @ rises
        # Differences say little of the scale. That is set so that the predictions are right on average.
        mean_ratio = self._equation_sum[:-1] @ shape / self._equation_sum[-1]
        self._coefficients = shape / mean_ratio if mean_ratio > 0 else shape
        fixed = max(self._coefficients[_FIXED], _MIN_FIXED_SHARE * self._fastest_seconds)
        self.curve = np.concatenate([[fixed], self._coefficients[_SLOPES] * _SEGMENT_ROWS]).cumsum()
        self.seconds_per_cached_token = float(self._coefficients[_CACHED])
