"""The engine's side of drafting. Whatever a drafter says or does, it can cost time and never a token."""

from __future__ import annotations

import logging
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from drafters.protocol import Drafter, Drafts
from pipeline.engine.model_runner import ModelRunner, among
from pipeline.engine.scheduler import RequestState, SchedulerOutput, share_out
from pipeline.engine.speculation.budget import DraftBudget, StepSize
from pipeline.engine.speculation.verification import AcceptedTokens
from reprise_kernels.compiling import compiled

log = logging.getLogger(__name__)


@compiled
def _copy_sound(
    rows: np.ndarray,
    limits: np.ndarray,
    vocabulary: int,
    counts: np.ndarray,
    tokens: np.ndarray,
    parents: np.ndarray,
    chances: np.ndarray,
    to_counts: np.ndarray,
    to_tokens: np.ndarray,
    to_parents: np.ndarray,
    to_chances: np.ndarray,
) -> None:
    """Copy each draft up to its first token that is out of range, since kernels do not check."""
    for i in range(len(rows)):
        row, chance = rows[i], 1.0
        for node in range(min(counts[i], limits[i], tokens.shape[1])):
            if not (0 <= tokens[i, node] < vocabulary and -1 <= parents[i, node] < node and chances[i, node] >= 0):
                break
            chance = min(chance, chances[i, node])
            to_tokens[row, node], to_parents[row, node], to_chances[row, node] = (
                tokens[i, node],
                parents[i, node],
                chance,
            )
            to_counts[row] += 1


class SpecDecoder:
    def __init__(self, runner: ModelRunner, drafter: Drafter | None, max_draft: int, *, adaptive: bool) -> None:
        self.drafter = drafter
        self._runner, self._sequences, self._block_manager = runner, runner.sequences, runner.block_manager
        self._max_draft = max_draft
        self._budget = DraftBudget() if adaptive and drafter else None
        self._offered: np.ndarray | None = None
        self._load = StepSize(0, 0, 0)

    def start(self, ticket: RequestState) -> None:
        self._ask(lambda drafter: drafter.start(ticket.slot, ticket.prompt, ticket.request.seed, ticket.rules.settings))

    def finish(self, slot: int) -> None:
        self._ask(lambda drafter: drafter.finish(slot))

    def draft(self, plan: SchedulerOutput) -> Drafts:
        """Drafts for the plan's sequences, in the rows and blocks that it leaves over."""
        drafts = Drafts.empty(len(plan.slots), self._max_draft if self.drafter else 0)
        self._offered = None
        if self.drafter is None:
            return drafts
        sequences, limits = self._sequences, self._runner.decoder.kernels.limits
        self._load = load = StepSize(
            int(plan.counts.sum()),
            int(np.count_nonzero(plan.sampled)),
            int(self._block_manager.computed[plan.slots].sum()),
        )
        spare = min(limits.tokens - load.rows, limits.outputs - load.sampled)
        lengths = sequences.length[plan.slots]
        room = np.minimum(sequences.max_length[plan.slots] - lengths - 1, min(self._max_draft, spare)) * plan.sampled
        forced = self._force(plan, room, drafts)
        rows = np.flatnonzero((room > 0) & (lengths > sequences.prompt_length[plan.slots]) & (forced == 0))
        floor = None if not len(rows) else self._budget.floor(load) if self._budget else 0.0
        if floor is not None:
            began = perf_counter()
            self._ask(lambda drafter: self._propose(drafter, plan.slots[rows], rows, room[rows], floor, drafts))
            if self._budget:
                self._offered = drafts.counts.copy()
                self._budget.choose(load, drafts, spare, perf_counter() - began)
        counts = share_out(drafts.counts + forced, spare)
        if counts.any():
            held = self._block_manager.grow(plan.slots, lengths + counts)
            counts = np.minimum(counts, held - lengths)
        return drafts._replace(counts=counts)

    def learn(self, plan: SchedulerOutput, drafts: Drafts, kept: AcceptedTokens, seconds: float) -> None:
        """Tell the drafter the new tokens, and the budget what the step took and gave."""
        if self.drafter is None:
            return
        if self._budget:
            load = self._load
            self._budget.costs.observe(
                load.rows + int(drafts.counts.sum()), load.rows - load.sampled, load.cached, seconds
            )
            if self._offered is not None:
                self._budget.settle(self._offered, drafts, kept)
        grown = np.flatnonzero(kept.counts)
        if len(grown):
            counts = kept.counts[grown]
            tokens = kept.tokens[np.arange(kept.tokens.shape[1]) < kept.counts[:, None]]
            starts = np.append(np.int32(0), counts.cumsum(dtype=np.int32))
            wanted = self.drafter.wants_hidden
            hidden = self._runner.decoder.hidden_states()[kept.rows[grown, counts - 1].tolist()] if wanted else None
            self._ask(lambda drafter: drafter.extend(plan.slots[grown], starts, tokens, hidden))

    def _force(self, plan: SchedulerOutput, room: np.ndarray, drafts: Drafts) -> np.ndarray:
        """Write the tokens that a grammar forces as paths, and return their counts."""
        forced = np.zeros(len(room), np.int32)
        for i, slot in among(plan, self._sequences.grammars):
            tokens = self._sequences.grammars[slot].forced(self._sequences.output(slot))[: room[i]]
            if max(tokens, default=0) < self._sequences.vocabulary:
                count = forced[i] = len(tokens)
                drafts.tokens[i, :count], drafts.parents[i, :count] = tokens, np.arange(count) - 1
        return forced

    def _propose(
        self, drafter: Drafter, slots: np.ndarray, rows: np.ndarray, limits: np.ndarray, floor: float, drafts: Drafts
    ) -> None:
        given = drafter.propose(slots, limits, floor)
        shape = (len(slots), given.tokens.shape[1])
        if [array.shape for array in given] != [shape[:1], shape, shape, shape]:
            raise ValueError(f"its drafts do not have one row for each of {len(slots)} sequences")
        _copy_sound(rows, limits, self._sequences.vocabulary, *given, *drafts)

    def _ask(self, call: Callable[[Drafter], Any]) -> None:
        try:
            if self.drafter is not None:
                call(self.drafter)
        except Exception as error:
            log.warning(
                "The drafter failed (%r). This worker goes on without it: slower, with the same outputs.", error
            )
            self.drafter = None
