"""Confidence intervals for a mean over rows. The answers to one prompt are not independent, but rows are."""

from __future__ import annotations

import math

CONFIDENCE = 0.95
_Z = 1.959963984540054  # the normal quantile for that
_DIGITS = 9  # the last bits of a quantile may differ between machines

Interval = tuple[float, float]


class RowMean:
    """The mean of one value for each row, in constant memory."""

    def __init__(self) -> None:
        self.rows = 0
        self.mean = 0.0
        self._sum = 0.0
        self._squared_deviations = 0.0

    def add(self, value: float) -> None:
        """Welford's update. The mean comes from the sum, so that a share of whole numbers is exact."""
        before = self.mean
        self.rows += 1
        self._sum += value
        self.mean = self._sum / self.rows
        self._squared_deviations += (value - before) * (value - self.mean)

    def t_interval(self) -> Interval | None:
        """Student's interval, for values on any scale, such as ratings or paired differences. One row gives none."""
        if self.rows < 2:
            return None
        margin = self._t_margin()
        return self._rounded(self.mean - margin, self.mean + margin)

    def share_interval(self) -> Interval:
        """Wilson's interval, for values from 0 to 1. It stays in that range, and has a width even if no row passes.

        Values between 0 and 1 vary less than coin flips do. They count as the number of flips that would give their
        t margin (Korn and Graubard's effective sample size), and never as fewer than there are rows.
        """
        share, flips = self.mean, float(self.rows)
        if self.rows > 1 and self._squared_deviations > 1e-12:
            flips = max(flips, share * (1 - share) * (_Z / self._t_margin()) ** 2)
        shrink = 1 + _Z**2 / flips
        centre = (share + _Z**2 / (2 * flips)) / shrink
        margin = _Z * math.sqrt(share * (1 - share) / flips + (_Z / (2 * flips)) ** 2) / shrink
        return self._rounded(max(centre - margin, 0.0), min(centre + margin, 1.0))

    def _t_margin(self) -> float:
        from scipy.special import stdtrit

        variance = max(self._squared_deviations, 0.0) / (self.rows - 1)
        return float(stdtrit(self.rows - 1, (1 + CONFIDENCE) / 2)) * math.sqrt(variance / self.rows)

    def _rounded(self, low: float, high: float) -> Interval:
        return min(float(f"{low:.{_DIGITS}g}"), self.mean), max(float(f"{high:.{_DIGITS}g}"), self.mean)
