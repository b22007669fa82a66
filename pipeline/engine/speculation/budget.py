"""Cost-aware drafting: which drafted tokens are worth a row, and whether the drafter is worth its time."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from drafters.protocol import Drafts
from pipeline.engine.speculation.acceptance import POINTS, AcceptanceRates
from pipeline.engine.speculation.step_cost import StepCostModel, interpolate, step_seconds
from pipeline.engine.speculation.verification import AcceptedTokens
from reprise_kernels.compiling import compiled

_ALLOWANCE = 0.004  # the share of the time that a drafter may lose, so that it can show when it pays again
_SAVINGS = 12.0  # the most credit that a drafter can hold, in steps
_LOOK_BELOW = 0.8  # of the chance that pays, so that chances just under it go on being learned
_LEVELS = 255
_GOLDEN = 0.618034  # its multiples spread evenly


class StepSize(NamedTuple):
    """A step, before its drafts."""

    rows: int
    sampled: int
    cached: int


@compiled
def _threshold(
    sampled: int, line: np.ndarray, context_seconds: float, real: np.ndarray, token_seconds: float, speedup: float
) -> tuple[float, float]:
    """The seconds of a plain step, and the stated chance at which a token pays for the cheapest further row."""
    plain, row_seconds, extra = step_seconds(sampled, line), np.inf, 1
    while extra <= 4 * sampled:
        row_seconds = min(row_seconds, (step_seconds(sampled + extra, line) - plain) / extra)
        extra *= 2
    plain += context_seconds
    return plain, min(interpolate((row_seconds + token_seconds) * speedup * sampled / plain, real, POINTS), 1.0)


@compiled
def _spend(
    counts: np.ndarray,
    chances: np.ndarray,
    rows: int,
    sampled: int,
    most: int,
    line: np.ndarray,
    fixed_seconds: float,
    real: np.ndarray,
    held_back: float,
) -> tuple[float, float, int]:
    """Lower `counts` to the tokens worth verifying. Returns the rate, their seconds and the number offered.

    Tokens are ranked in _LEVELS of stated chance. Within a level they go in order, so a parent is before its children.
    """
    starts, offered = np.zeros(_LEVELS + 2, np.int64), counts.sum()
    owners, gains = np.empty(offered, np.int32), np.zeros(offered + 1, np.float64)
    for placing in (False, True):
        for i in range(len(counts)):
            for node in range(counts[i]):
                level = _LEVELS - int(np.sqrt(chances[i, node]) * _LEVELS)
                if placing:
                    owners[starts[level]], gains[starts[level] + 1] = i, interpolate(chances[i, node], POINTS, real)
                starts[level + (not placing)] += 1
        for level in range(0 if placing else _LEVELS + 1):
            starts[level + 1] += starts[level]
    # The rate of decoding alone says what time is worth. A prefill in the step changes only what the rows cost.
    rate, best, chosen = 0.0, -np.inf, 0
    for extra in range(min(offered, most) + 1):
        gains[extra] += gains[extra - 1] if extra else 0
        rate = max(rate, (sampled + gains[extra]) / (step_seconds(sampled + extra, line) + fixed_seconds))
    for extra in range(min(offered, most) + 1):
        worth = gains[extra] - rate * step_seconds(rows + extra, line)
        if worth > best:
            best, chosen = worth, extra
    chosen -= round(chosen * held_back)
    counts[:] = 0
    for owner in owners[:chosen]:
        counts[owner] += 1
    return rate, step_seconds(rows + chosen, line) - step_seconds(rows, line), offered


class DraftBudget:
    """Spends rows on the likeliest tokens, for the most tokens a second that it expects.

    The drafter has an account. It earns the time that its accepted tokens save, and pays for their rows
    and for its own time. In debt it is not called, until a small allowance has paid the debt off.
    """

    def __init__(self) -> None:
        self.costs, self._acceptance = StepCostModel(), AcceptanceRates()
        self._balance = 0.0  # seconds
        self._token_worth = 0.0  # seconds for a token of plain decoding, in the latest step
        self._token_seconds = 0.0  # the drafter's, for each token that it offers
        self._calls = 0
        self._speedup = 1.0  # expected of the latest steps
        self._sampled_at_debt = 1 << 30  # so that the first step opens the account

    def floor(self, load: StepSize) -> float | None:
        """The stated chance that a token needs, or None if the drafter is not to be called."""
        if not self.costs.steps:
            return None
        curves = self.costs.line, self.costs.cached_seconds * load.cached, self._acceptance.real
        plain, needed = _threshold(load.sampled, *curves, self._token_seconds, self._speedup)
        self._token_worth = plain / load.sampled
        if 2 * load.sampled <= self._sampled_at_debt:  # a smaller batch has cheaper rows
            self._balance, self._sampled_at_debt = _SAVINGS * plain / load.sampled**0.5, 0
        self._balance = min(self._balance + _ALLOWANCE * plain, _SAVINGS * plain)
        if self._balance <= 0:
            self._sampled_at_debt = self._sampled_at_debt or load.sampled
            return None
        self._sampled_at_debt = 0
        return _LOOK_BELOW * needed

    def choose(self, load: StepSize, drafts: Drafts, most: int, drafter_seconds: float) -> None:
        """Lower the drafts' counts to what is worth verifying, and to `most` in all."""
        # Steps of one size alone would never show that a smaller one is much cheaper.
        self._calls += 1
        held_back = self._calls * _GOLDEN % 1 / 2 if self._calls % (4 if self._calls < 128 else 32) == 0 else 0.0
        curves = self.costs.line, self.costs.cached_seconds * load.cached + drafter_seconds, self._acceptance.real
        rate, seconds, offered = _spend(
            drafts.counts, drafts.chances, load.rows, load.sampled, most, *curves, held_back
        )
        self._balance -= drafter_seconds + seconds
        self._speedup += 0.1 * (max(rate * self._token_worth, 1) - self._speedup)
        each = min(drafter_seconds / max(offered, load.sampled), self._token_worth / 2)
        self._token_seconds += 0.1 * (each - self._token_seconds)

    def settle(self, offered: np.ndarray, drafts: Drafts, kept: AcceptedTokens) -> None:
        """Learn the fate of the chosen tokens. `offered` counts each sequence's tokens before the choice."""
        self._acceptance.observe(offered, drafts, kept)
        self._balance += self._token_worth * int(np.maximum(kept.counts[offered > 0] - 1, 0).sum())
