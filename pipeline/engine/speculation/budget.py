"""The drafting budget: which drafted tokens are worth a row in the step, and whether the drafter is worth calling.

A drafted token costs a row, and if it is accepted it saves the time of decoding one token. `step_cost.py` learns what
rows cost, and `acceptance.py` how often tokens are accepted. With those, each step goes through three calls:

1. `min_prob` tells the drafter how likely a token must be to pay for a row, or says not to call the drafter at all.
2. `choose` takes the likeliest proposed tokens of the whole batch, as many as give the most tokens a second.
3. `observe` learns from how the step went.

A token's probability and its acceptance rate are those of its whole path: it counts only if its ancestors do.
Nothing here can change an output. It only decides how many tokens are verified at once.
"""

from __future__ import annotations

import itertools
import math

import numpy as np

from drafters.protocol import Drafts
from pipeline.engine.speculation.acceptance import CURVE_PROBS, AcceptanceRates
from pipeline.engine.speculation.step_cost import StepCostModel, StepSize, interpolate, step_seconds
from pipeline.engine.speculation.verification import AcceptedTokens
from reprise_kernels.compiling import compiled, inlined

_ALLOWANCE = 0.004  # the share of the time that a drafter may lose, so that it can show when it pays again
_MAX_CREDIT_STEPS = 12.0  # a drafter that stops paying uses up its credit after losing the time of so many steps
_MIN_PROB_MARGIN = 0.8  # ask for tokens a little under break-even too, so that their acceptance rate stays known
_ROW_MARKUP = 1.1  # on the cost of drafted rows: a token that would just break even is more often a loss than a gain
_LOOK_AHEAD_ROWS = 4  # for each sequence: how far to look for cheap rows
_SMOOTHING = 0.1  # the weight of the latest step in a moving average
_SORT_BUCKETS = 256

# Steps of one size alone would never show that a smaller one is much cheaper. So now and then a step leaves out a
# share of its chosen tokens: often in the drafter's first calls, and seldom after them.
_EXPLORATION_CUTS = (1 / 4, 1 / 2, 1 / 8, 3 / 8, 1 / 16)  # in turn
_EARLY_CALLS, _EXPLORE_EVERY_EARLY, _EXPLORE_EVERY_LATER = 128, 4, 32


@compiled
def _plain_step_and_row_seconds(sequences: int, cost_curve: np.ndarray) -> tuple[float, float]:
    """The time of a step with no drafts, and the least time for each row that 1, 2, 4, ... more rows add to it."""
    plain_seconds, row_seconds, extra = step_seconds(sequences, cost_curve), np.inf, 1
    while extra <= _LOOK_AHEAD_ROWS * sequences:
        row_seconds = min(row_seconds, (step_seconds(sequences + extra, cost_curve) - plain_seconds) / extra)
        extra *= 2
    return plain_seconds, row_seconds


@inlined
def _bucket(prob: float) -> int:
    """0 for the likeliest. The square root makes the buckets finer among small probabilities, where most tokens are."""
    return _SORT_BUCKETS - 1 - int(np.sqrt(prob) * (_SORT_BUCKETS - 1))


@inlined
def _rank(drafts: Drafts) -> tuple[np.ndarray, np.ndarray]:
    """The sequence and the probability of every drafted token, likeliest first.

    This is a counting sort, for speed. It is stable, so a sequence's tokens keep their order, parents first.
    """
    bucket_sizes = np.zeros(_SORT_BUCKETS, np.int64)
    for i in range(len(drafts.counts)):
        for node in range(drafts.counts[i]):
            bucket_sizes[_bucket(drafts.probs[i, node])] += 1
    next_rank = bucket_sizes.cumsum() - bucket_sizes
    sequences, probs = np.empty(drafts.counts.sum(), np.int32), np.empty(drafts.counts.sum(), np.float32)
    for i in range(len(drafts.counts)):
        for node in range(drafts.counts[i]):
            bucket = _bucket(drafts.probs[i, node])
            sequences[next_rank[bucket]], probs[next_rank[bucket]] = i, drafts.probs[i, node]
            next_rank[bucket] += 1
    return sequences, probs


@compiled
def _choose(
    drafts: Drafts,
    size: StepSize,
    max_rows: int,
    cost_curve: np.ndarray,
    fixed_seconds: float,
    acceptance_curve: np.ndarray,
    exploration_cut: float,
) -> tuple[np.ndarray, float, float, float]:
    """How many tokens of each draft to verify; the time that their rows add; the expected tokens a second; and the
    probability of the likeliest token for which there is no row, or 0.
    """
    sequences, probs = _rank(drafts)
    most = min(len(probs), max_rows)
    expected_tokens = np.zeros(most + 1)  # accepted, if the n likeliest are verified
    for n in range(most):
        expected_tokens[n + 1] = expected_tokens[n] + interpolate(probs[n], CURVE_PROBS, acceptance_curve)

    # What a second is worth: the best rate that these sequences could reach in a step with no prefill.
    tokens_per_second = 0.0
    for n in range(most + 1):
        seconds = step_seconds(size.sampled + n, cost_curve) + fixed_seconds
        tokens_per_second = max(tokens_per_second, (size.sampled + expected_tokens[n]) / seconds)

    # In the real step, drafted rows come on top of any prefill's. Take the number with the best profit, in tokens.
    chosen, best_profit = 0, -np.inf
    for n in range(most + 1):
        profit = expected_tokens[n] - _ROW_MARKUP * tokens_per_second * step_seconds(size.rows + n, cost_curve)
        if profit > best_profit:
            chosen, best_profit = n, profit
    chosen -= round(chosen * exploration_cut)

    counts = np.zeros_like(drafts.counts)
    for i in sequences[:chosen]:
        counts[i] += 1
    added_seconds = step_seconds(size.rows + chosen, cost_curve) - step_seconds(size.rows, cost_curve)
    return counts, added_seconds, tokens_per_second, probs[most] if most < len(probs) else 0.0


@compiled
def _total(counts: np.ndarray) -> int:
    """numpy's sum takes several times as long to set out."""
    return counts.sum()


@compiled
def _tokens_gained(proposed_counts: np.ndarray, accepted_counts: np.ndarray) -> int:
    return np.maximum(accepted_counts[proposed_counts > 0] - 1, 0).sum()


class _DrafterAccount:
    """The time that a drafter has saved, less what it and its rows have taken. In debt, it is not called."""

    def __init__(self) -> None:
        self.seconds = 0.0
        # A batch this small gets new credit. It is 0 while the drafter is not in debt, and infinite before any step.
        self._retry_at_sequences = math.inf

    def allows_call(self, sequences: int, plain_seconds: float) -> bool:
        """Call this once in a step. `plain_seconds` is that step's time without drafts."""
        max_credit = _MAX_CREDIT_STEPS * plain_seconds
        if sequences <= self._retry_at_sequences:
            # A larger batch shows in fewer steps whether drafting pays, so it needs less credit.
            self.seconds, self._retry_at_sequences = max_credit / math.sqrt(sequences), 0
        self.seconds = min(self.seconds + _ALLOWANCE * plain_seconds, max_credit)
        if self.seconds > 0:
            self._retry_at_sequences = 0
        elif not self._retry_at_sequences:  # it has just fallen into debt. Half the batch would have cheaper rows.
            self._retry_at_sequences = sequences / 2
        return self.seconds > 0


class DraftBudget:
    def __init__(self) -> None:
        self._costs, self._acceptance, self._account = StepCostModel(), AcceptanceRates(), _DrafterAccount()
        self._plain_token_seconds = 0.0  # to decode one token without drafts, in the latest step
        self._speedup = 1.0  # expected over plain decoding, as a moving average
        self._proposing_seconds = 0.0  # the drafter's time for each token that it proposes, likewise
        self._crowded_out_prob = 0.0  # below which tokens find no row in the step, likewise
        self._calls = 0
        self._exploration_cuts = itertools.cycle(_EXPLORATION_CUTS)

    def min_prob(self, size: StepSize) -> float | None:
        """The probability that the drafter's tokens need in this step, or None if it is not to be called."""
        if not self._costs.has_timed(size.sampled):
            return None
        plain_seconds, row_seconds = _plain_step_and_row_seconds(size.sampled, self._costs.curve)
        plain_seconds += self._costs.seconds_per_cached_token * size.cached
        self._plain_token_seconds = plain_seconds / size.sampled
        if not self._account.allows_call(size.sampled, plain_seconds):
            return None
        # A token breaks even when its acceptance rate, times the time that it would save, equals its cost.
        saved_seconds = self._plain_token_seconds / self._speedup
        break_even_rate = (row_seconds + self._proposing_seconds) / saved_seconds
        return _MIN_PROB_MARGIN * max(self._acceptance.prob_for(break_even_rate), self._crowded_out_prob)

    def choose(self, size: StepSize, proposed: Drafts, max_rows: int, drafter_seconds: float) -> np.ndarray:
        """How many of each sequence's proposed tokens to verify, and at most `max_rows` in all."""
        fixed_seconds = self._costs.seconds_per_cached_token * size.cached + drafter_seconds
        counts, added_seconds, tokens_per_second, crowded_out_prob = _choose(
            proposed, size, max_rows, self._costs.curve, fixed_seconds, self._acceptance.curve, self._exploration_cut()
        )
        self._account.seconds -= drafter_seconds + added_seconds
        self._crowded_out_prob += _SMOOTHING * (crowded_out_prob - self._crowded_out_prob)
        speedup = max(tokens_per_second * self._plain_token_seconds, 1)
        self._speedup += _SMOOTHING * (speedup - self._speedup)
        # Both bounds keep a drafter that proposes little from looking so dear that it is asked for even less.
        proposing_seconds = drafter_seconds / max(_total(proposed.counts), size.sampled)
        proposing_seconds = min(proposing_seconds, self._plain_token_seconds / 2)
        self._proposing_seconds += _SMOOTHING * (proposing_seconds - self._proposing_seconds)
        return counts

    def observe(
        self,
        size: StepSize,
        proposed: Drafts | None,
        verified_counts: np.ndarray,
        accepted: AcceptedTokens,
        seconds: float,
    ) -> None:
        """Learn from a step. `size` is without its drafts, and `proposed` is None if the drafter was not called."""
        drafted = _total(verified_counts)
        self._costs.observe(StepSize(size.rows + drafted, size.sampled + drafted, size.cached), seconds)
        if proposed is not None:
            self._acceptance.observe(proposed, verified_counts, accepted)
            self._account.seconds += self._plain_token_seconds * _tokens_gained(proposed.counts, accepted.counts)

    def _exploration_cut(self) -> float:
        self._calls += 1
        every = _EXPLORE_EVERY_EARLY if self._calls < _EARLY_CALLS else _EXPLORE_EVERY_LATER
        return next(self._exploration_cuts) if self._calls % every == 0 else 0.0
