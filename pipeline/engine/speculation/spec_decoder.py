"""The engine's side of drafting. Whatever a drafter says or does, it can cost time and never a token."""

from __future__ import annotations

import logging
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from drafters.protocol import Drafter, Drafts, Ints
from pipeline.engine.model_runner import ModelRunner
from pipeline.engine.scheduler import RequestState, SchedulerOutput, grant_in_order
from pipeline.engine.speculation.budget import DraftBudget
from pipeline.engine.speculation.step_cost import StepSize
from pipeline.engine.speculation.verification import AcceptedTokens
from reprise_kernels.compiling import compiled

if TYPE_CHECKING:
    from pipeline.engine.speculation.head_drafter import HeadDrafter

log = logging.getLogger(__name__)


@compiled
def _copy_valid(given: Drafts, limits: np.ndarray, vocabulary: int, drafts: Drafts, rows: np.ndarray) -> None:
    """Copy each given draft into its row, up to its first token that is out of range, since kernels do not check."""
    for i, row in enumerate(rows):
        least_prob = 1.0
        for node in range(min(given.counts[i], limits[i], given.tokens.shape[1])):
            token, parent, prob = given.tokens[i, node], given.parents[i, node], given.probs[i, node]
            if not (0 <= token < vocabulary and -1 <= parent < node and prob >= 0):
                break
            least_prob = min(least_prob, prob)  # the budget relies on probabilities that never rise along a row
            drafts.tokens[row, node], drafts.parents[row, node], drafts.probs[row, node] = token, parent, least_prob
            drafts.counts[row] += 1


@compiled
def _size(scheduled: SchedulerOutput, computed: np.ndarray) -> tuple[int, int, int]:
    """The fields of a `StepSize`."""
    outputs = scheduled.sampled.sum() + scheduled.scored.sum()
    return scheduled.counts.sum(), outputs, computed[scheduled.seq_ids].sum()


@compiled
def _draft_limits(scheduled: SchedulerOutput, lengths: np.ndarray, max_lengths: np.ndarray, most: int) -> np.ndarray:
    limits = np.zeros(len(scheduled.seq_ids), np.int32)
    for i, seq_id in enumerate(scheduled.seq_ids):
        if scheduled.sampled[i]:
            tokens_left = max_lengths[seq_id] - lengths[seq_id] - 1  # after the one that the step samples anyway
            limits[i] = min(tokens_left, most)
    return limits


@compiled
def _rows_to_propose(
    seq_ids: np.ndarray, limits: np.ndarray, forced_counts: np.ndarray, lengths: np.ndarray, prompt_lengths: np.ndarray
) -> np.ndarray:
    has_output = lengths[seq_ids] > prompt_lengths[seq_ids]
    return np.flatnonzero((limits > 0) & has_output & (forced_counts == 0))


@compiled
def _new_tokens(seq_ids: np.ndarray, accepted: AcceptedTokens) -> tuple[np.ndarray, ...]:
    """The first three arguments of `Drafter.extend`, and the output row of each of those sequences' last token."""
    grown = np.flatnonzero(accepted.counts)
    starts, last_rows = np.zeros(len(grown) + 1, np.int32), np.empty(len(grown), np.int32)
    tokens = np.empty(accepted.counts.sum(), np.int32)
    for at, i in enumerate(grown):
        count = accepted.counts[i]
        for depth in range(count):
            tokens[starts[at] + depth] = accepted.tokens[i, depth]
        starts[at + 1], last_rows[at] = starts[at] + count, accepted.rows[i, count - 1]
    return seq_ids[grown], starts, tokens, last_rows


class StepDrafts(NamedTuple):
    """A step's drafts, and what the budget needs in order to learn from that step."""

    drafts: Drafts  # to run
    size: StepSize = StepSize(0, 0, 0)  # without them
    proposed: Drafts | None = None  # all that the budget chose among


class SpecDecoder:
    def __init__(
        self,
        runner: ModelRunner,
        drafter: Drafter | None,
        max_draft: int,
        *,
        adaptive: bool,
        head: HeadDrafter | None = None,
    ) -> None:
        """`head` is the drafter, or a part of it, if that shares the target's KV cache."""
        self.drafter, self._head, self._runner = drafter, head, runner
        self._decoder, self._sequences, self._block_manager = runner.decoder, runner.sequences, runner.block_manager
        self._max_draft = max_draft
        self._budget = DraftBudget() if adaptive and drafter else None

    def start(self, state: RequestState) -> None:
        self._call(lambda drafter: drafter.start(state.seq_id, state.prompt, state.request.seed, state.request.params))

    def finish(self, seq_id: int) -> None:
        self._call(lambda drafter: drafter.finish(seq_id))

    def draft(self, scheduled: SchedulerOutput, *, device_is_busy: bool) -> StepDrafts:
        """Drafts for the scheduled sequences, in the rows and KV blocks that the scheduler has left over.

        While the device is busy with another step, the drafter's time costs nothing.
        """
        seq_ids = scheduled.seq_ids
        if self.drafter is None:
            return StepDrafts(Drafts.empty(len(seq_ids), 0))
        sequences, step_limits = self._sequences, self._decoder.kernels.limits
        size = StepSize._make(_size(scheduled, self._block_manager.computed))
        spare_rows = min(step_limits.tokens - size.rows, step_limits.outputs - size.sampled)
        limits = _draft_limits(scheduled, sequences.length, sequences.max_length, min(self._max_draft, spare_rows))

        drafts = Drafts.empty(len(seq_ids), self._max_draft)
        forced_counts = self._write_forced(scheduled, limits, drafts)
        rows = _rows_to_propose(seq_ids, limits, forced_counts, sequences.length, sequences.prompt_length)
        proposed = None
        min_prob = self._min_prob(size) if len(rows) else None
        counts = drafts.counts
        if min_prob is not None:
            if self._head:
                self._runner.apply_copies()
            began = perf_counter()
            self._call(lambda drafter: self._propose(drafter, seq_ids[rows], limits[rows], min_prob, drafts, rows))
            if self._budget:
                proposed = drafts
                drafter_seconds = 0.0 if device_is_busy else perf_counter() - began
                counts = self._budget.choose(size, drafts, spare_rows, drafter_seconds)

        counts = grant_in_order(counts + forced_counts, spare_rows)
        # A draft is cut short where blocks run out, and preempts nothing.
        counts = self._block_manager.reserve_drafts(seq_ids, counts)
        return StepDrafts(Drafts(counts, drafts.tokens, drafts.parents, drafts.probs), size, proposed)

    def observe(
        self, scheduled: SchedulerOutput, drafted: StepDrafts, accepted: AcceptedTokens, seconds: float
    ) -> None:
        """Tell the budget what the step took and gave, and the drafter the new tokens."""
        if self.drafter is None:
            return
        if self._budget:
            self._budget.observe(drafted.size, drafted.proposed, drafted.drafts.counts, accepted, seconds)
        if self._head:
            self._follow(self._head, scheduled, drafted.drafts, accepted)
        seq_ids, starts, tokens, last_rows = _new_tokens(scheduled.seq_ids, accepted)
        if len(seq_ids) and self.drafter:
            hidden = self._decoder.hidden_states()[last_rows.tolist()] if self.drafter.wants_hidden else None
            self._call(lambda drafter: drafter.extend(seq_ids, starts, tokens, hidden))

    def _follow(self, head: HeadDrafter, scheduled: SchedulerOutput, drafts: Drafts, accepted: AcceptedTokens) -> None:
        """The copies are the target's, so they are no part of the call that may fail."""
        states = self._call(lambda _: self._decoder.head_inputs())
        self._runner.apply_copies()  # else those of a tree's accepted path would overwrite what the head stores
        self._call(lambda _: head.follow(scheduled, drafts, accepted, states))

    def _min_prob(self, size: StepSize) -> float | None:
        return self._budget.min_prob(size) if self._budget else 0.0

    def _write_forced(self, scheduled: SchedulerOutput, limits: np.ndarray, drafts: Drafts) -> np.ndarray:
        """Write the tokens that a grammar forces as paths. Their counts are returned, as they need no budget."""
        counts = np.zeros(len(limits), np.int32)
        for i, seq_id in scheduled.sampled_among(self._sequences.grammars):
            tokens = self._sequences.grammars[seq_id].forced(self._sequences.output_tokens(seq_id))[: limits[i]]
            if max(tokens, default=0) < self._sequences.vocabulary:
                counts[i] = len(tokens)
                drafts.tokens[i, : len(tokens)] = tokens
                drafts.parents[i, : len(tokens)] = np.arange(len(tokens)) - 1
        return counts

    def _propose(
        self, drafter: Drafter, seq_ids: Ints, limits: Ints, min_prob: float, drafts: Drafts, rows: np.ndarray
    ) -> None:
        """Write the drafter's proposals into these rows of `drafts`."""
        given = drafter.propose(seq_ids, limits, min_prob)
        shape = (len(seq_ids), given.tokens.shape[1])
        if [array.shape for array in given] != [shape[:1], shape, shape, shape]:
            raise ValueError(f"its drafts do not have one row for each of {len(seq_ids)} sequences")
        _copy_valid(given, limits, self._sequences.vocabulary, drafts, rows)

    def _call(self, call: Callable[[Drafter], Any]) -> Any:
        """Call the drafter, and drop it if it fails. The result is None once it has."""
        try:
            return None if self.drafter is None else call(self.drafter)
        except Exception as error:
            log.warning(
                "The drafter failed (%r). This worker goes on without it: slower, with the same outputs.", error
            )
            self.drafter = None
            return None
