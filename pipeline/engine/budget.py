"""Cost-aware drafting: which drafted tokens are worth a row, and whether the drafter is worth its time."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from drafters.protocol import Drafts
from pipeline.engine.acceptance import Acceptance
from pipeline.engine.costs import StepCosts
from pipeline.engine.verification import Kept

_ALLOWANCE = 0.004  # the share of the time that a drafter may lose, so that it can show when it pays again
_SAVINGS = 12.0  # the most credit that a drafter can hold, in steps
_LOOK_BELOW = 0.8  # of the chance that pays, so that chances just under it go on being learned
_GOLDEN = 0.618034  # its multiples spread evenly
_PROBES = 2 ** np.arange(12)


class Load(NamedTuple):
    """A step, before its drafts."""

    rows: int
    sampled: int
    cached: int


class Budget:
    """Spends rows on the likeliest tokens, for the most tokens a second that it expects.

    The drafter has an account. It earns the time that its accepted tokens save, and pays for their rows
    and for its own time. In debt it is not called, until a small allowance has paid the debt off.
    """

    def __init__(self) -> None:
        self.costs, self._acceptance = StepCosts(), Acceptance()
        self._balance = 0.0  # seconds
        self._token_worth = 0.0  # seconds for a token of plain decoding, in the latest step
        self._token_seconds = 0.0  # the drafter's, for each token that it offers
        self._calls = 0
        self._speedup = 1.0  # expected of the latest steps
        self._sampled_at_debt = 1 << 30  # so that the first step opens the account

    def floor(self, load: Load) -> float | None:
        """The stated chance that a token needs, or None if the drafter is not to be called."""
        if not self.costs.steps:
            return None
        plain, *more = self.costs.seconds(np.append(0, _PROBES) + load.sampled, load.cached).tolist()
        if 2 * load.sampled <= self._sampled_at_debt:  # a smaller batch has cheaper rows
            self._balance, self._sampled_at_debt = _SAVINGS * plain / load.sampled**0.5, 0
        self._balance = min(self._balance + _ALLOWANCE * plain, _SAVINGS * plain)
        if self._balance <= 0:
            self._sampled_at_debt = self._sampled_at_debt or load.sampled
            return None
        self._sampled_at_debt = 0
        row_seconds = ((np.array(more) - plain) / _PROBES)[: load.sampled.bit_length() + 2].min()
        needed = (row_seconds + self._token_seconds) * self._speedup * load.sampled / plain
        return _LOOK_BELOW * self._acceptance.stated(needed)

    def choose(self, load: Load, drafts: Drafts, most: int, drafter_seconds: float) -> np.ndarray:
        """How many of each sequence's tokens to verify, of at most `most` in all."""
        owners, nodes = np.nonzero(np.arange(drafts.tokens.shape[1]) < drafts.counts[:, None])
        stated = drafts.chances[owners, nodes]
        order = np.argsort(-stated, kind="stable")[:most]
        gains = np.append(0, self._acceptance.real(stated[order]).cumsum())
        extra = np.arange(len(gains))
        decoding = self.costs.seconds(load.sampled + extra, load.cached)
        rate = ((load.sampled + gains) / (decoding + drafter_seconds)).max()
        seconds = decoding if load.rows == load.sampled else self.costs.seconds(load.rows + extra, load.cached)
        count = int((gains - rate * seconds).argmax())
        # Steps of one size alone would never show that a smaller one is much cheaper.
        self._calls += 1
        if self._calls % (4 if self._calls < 128 else 32) == 0:
            count -= round(count / 2 * (self._calls * _GOLDEN % 1))

        self._token_worth = token_worth = decoding[0] / load.sampled
        self._balance -= drafter_seconds + seconds[count] - seconds[0]
        self._speedup += 0.1 * (max(rate * token_worth, 1) - self._speedup)
        each = min(drafter_seconds / max(len(stated), load.sampled), token_worth / 2)
        self._token_seconds += 0.1 * (each - self._token_seconds)
        return np.bincount(owners[order[:count]], minlength=len(drafts.counts)).astype(np.int32)

    def settle(self, offered: np.ndarray, drafts: Drafts, kept: Kept) -> None:
        """Learn the fate of the chosen tokens. `offered` counts each sequence's tokens before the choice."""
        self._acceptance.observe(offered, drafts, kept)
        self._balance += self._token_worth * int(np.maximum(kept.counts[offered > 0] - 1, 0).sum())
