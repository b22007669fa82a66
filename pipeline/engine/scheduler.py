"""Which sequences bring how many tokens to a step: admission, chunked prefill, preemption and half-batches."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Container, Hashable
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np

from pipeline.engine.kv.block_manager import BlockManager, CachedPrefix, PendingPrefix
from pipeline.engine.kv.forecast import KvForecast, Outlook
from pipeline.engine.request import EngineStats, Request
from pipeline.engine.sampling.compiled_params import CompiledParams
from pipeline.engine.sequences import NOT_SCORED
from pipeline.errors import JobError
from reprise_kernels.compiling import compiled
from reprise_kernels.interface import Limits

_NOT_STARTED = -1
_STEPS_BETWEEN_FORECASTS = 16  # after one that found no room, unless a sequence ends


class SchedulerOutput(NamedTuple):
    """The S sequences of a step, before any drafts."""

    seq_ids: np.ndarray  # [S]
    counts: np.ndarray  # [S] tokens to compute
    sampled: np.ndarray  # [S] whether they reach the sequence's end, so that a token is sampled
    scored: np.ndarray  # [S] how many of them, the last ones, each score the token that follows it

    def sampled_among(self, seq_ids: Container[int]) -> list[tuple[int, int]]:
        """The (index in the step, seq_id) of those of these sequences that sample a token."""
        if not seq_ids:
            return []
        return [(i, seq_id) for i, seq_id in enumerate(self.seq_ids.tolist()) if seq_id in seq_ids and self.sampled[i]]

    def scoring(self) -> list[tuple[int, int]]:
        """Likewise of the sequences that score a token."""
        return [(i, self.seq_ids.item(i)) for i in self.scored.nonzero()[0].tolist()]


NO_STEP = SchedulerOutput(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, np.bool_), np.empty(0, np.int32))


@dataclass(eq=False)
class RequestState:
    request: Request
    compiled: CompiledParams
    prompt: np.ndarray
    continuation: np.ndarray | None = None  # to score
    is_sibling: bool = False  # it scores after the same prompt as the request before it
    seq_id: int = _NOT_STARTED  # it keeps this while it is preempted
    waits_for: RequestState | None = None  # the request whose prefill it has been deferred to share

    @property
    def first_length(self) -> int:
        """The tokens to compute when it starts. A continuation's last is only scored."""
        return len(self.prompt) + (0 if self.continuation is None else len(self.continuation) - 1)


@compiled
def grant_in_order(wanted: np.ndarray, budget: int) -> np.ndarray:
    """Give each entry the tokens that it wants, from the first on, until the budget is used up."""
    granted = np.empty_like(wanted)
    for i in range(len(wanted)):
        granted[i] = min(wanted[i], budget)
        budget -= granted[i]
    return granted


@compiled
def _fill_step(
    seq_ids: np.ndarray,
    chunks: np.ndarray,
    computed: np.ndarray,
    lengths: np.ndarray,
    prompt_lengths: np.ndarray,
    scored_lengths: np.ndarray,
    rows_left: int,
    outputs_left: int,
) -> tuple[np.ndarray, ...]:
    """The fields of a `SchedulerOutput`: each sequence's chunk in turn, until the rows or the output rows run out.

    A scoring sequence pauses for a step before its prompt's last token. That is where its siblings branch off, and
    it might else finish, and free its last block, before they have started.
    """
    counts, scored, sampled = np.zeros_like(chunks), np.zeros_like(chunks), np.zeros(len(chunks), np.bool_)
    taken = 0
    for i in range(len(chunks)):
        if rows_left == 0 or outputs_left == 0:
            break
        seq_id = seq_ids[i]
        start, stop = computed[seq_id], computed[seq_id] + min(chunks[i], rows_left)
        if scored_lengths[seq_id] == NOT_SCORED:
            sampled[i] = stop == lengths[seq_id]
        else:
            branch, first_output = prompt_lengths[seq_id] - 1, scored_lengths[seq_id] - 1
            stop = min(stop, branch if start < branch else first_output + outputs_left)
            scored[i] = max(stop - first_output, 0)
        counts[i] = stop - start
        rows_left -= counts[i]
        outputs_left -= sampled[i] + scored[i]
        taken += 1
    return seq_ids[:taken], counts[:taken], sampled[:taken], scored[:taken]


@compiled
def _without(seq_ids: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Neither may be empty."""
    kept = np.ones(max(seq_ids.max(), others.max()) + 1, np.bool_)
    kept[others] = False
    return seq_ids[kept[seq_ids]]


class Scheduler:
    """With `split_from` running sequences or more, a step takes half of them, and two steps can be in flight."""

    def __init__(
        self,
        block_manager: BlockManager,
        forecast: KvForecast,
        limits: Limits,
        on_start: Callable[[RequestState], None],
        counters: EngineStats,
        split_from: int | None,
    ) -> None:
        self.waiting: deque[RequestState] = deque()
        self.started: dict[int, RequestState] = {}  # running or preempted, by seq_id
        self._block_manager, self._sequences = block_manager, block_manager.sequences
        self._limits, self._on_start, self._counters = limits, on_start, counters
        self._running = np.empty(0, np.int32)  # seq_ids, oldest first
        self._preempted: deque[RequestState] = deque()
        self._free_ids = list(reversed(range(self._sequences.capacity)))
        self._split_from = split_from
        self._in_flight: deque[np.ndarray] = deque()  # each step's seq_ids, oldest first
        self._last_scored_prompt = np.empty(0, np.int32)
        self._forecast = forecast
        self._admit_from_step = 0

    def add(self, state: RequestState, *, urgent: bool) -> None:
        if state.continuation is not None:
            state.is_sibling = np.array_equal(state.prompt, self._last_scored_prompt)
            self._last_scored_prompt = state.prompt
        if urgent:
            self.waiting.appendleft(state)
        else:
            self.waiting.append(state)

    def schedule(self) -> SchedulerOutput:
        """A step of sequences that are not in flight. NO_STEP if there are none, or a step must end first."""
        if len(self._in_flight) == 2 or (self._in_flight and not self._splits):
            return NO_STEP
        manager, ready = self._block_manager, self._ready()
        chunks = manager.reserve(ready)
        while np.count_nonzero(chunks) < len(chunks):
            if self._in_flight:  # the youngest sequence may be in that step
                return NO_STEP
            self._preempt_youngest()
            ready = self._running
            chunks = manager.reserve(ready)
        if (self._preempted or (self.waiting and self._free_ids)) and self._counters.steps >= self._admit_from_step:
            self._admit(self._limits.tokens - int(chunks.sum()))
            ready = self._ready()
            chunks = manager.reserve(ready)
        if self._splits:
            chunks = chunks[: (len(self._running) + 1) // 2]
        sequences, limits = self._sequences, self._limits
        lengths = manager.computed, sequences.length, sequences.prompt_length, sequences.scored_length
        scheduled = SchedulerOutput._make(_fill_step(ready, chunks, *lengths, limits.tokens, limits.outputs))
        if not len(scheduled.seq_ids):
            return NO_STEP
        self._in_flight.append(scheduled.seq_ids)
        return scheduled

    def end_oldest_step(self) -> None:
        self._in_flight.popleft()

    def finish(self, seq_id: int) -> None:
        state = self.started.pop(seq_id)
        state.waits_for = None
        if state in self._preempted:
            self._preempted.remove(state)
        self._running = self._running[self._running != seq_id]
        self._block_manager.release(seq_id)
        self._sequences.close(seq_id)
        self._free_ids.append(seq_id)
        self._admit_from_step = 0

    def cancel(self, keys: Collection[Hashable]) -> list[int]:
        """Drop these requests from the queue, and return the seq_ids of those that have started."""
        self.waiting = deque(state for state in self.waiting if state.request.key not in keys)
        return [seq_id for seq_id, state in self.started.items() if state.request.key in keys]

    @property
    def _splits(self) -> bool:
        return self._split_from is not None and len(self._running) >= self._split_from

    def _ready(self) -> np.ndarray:
        """The running sequences that are not in flight."""
        return _without(self._running, self._in_flight[0]) if self._in_flight else self._running

    def _preempt_youngest(self) -> None:
        youngest, self._running = int(self._running[-1]), self._running[:-1]
        self._block_manager.release(youngest)
        self._preempted.appendleft(self.started[youngest])
        self._counters.preemptions += 1
        self._admit_from_step = 0

    def _admit(self, token_budget: int) -> None:
        """Resume preempted sequences, and then start waiting ones.

        A sibling starts even if the step is full, while the sequence that it branches off is still there.
        """
        deferred: list[RequestState] = []
        while self._preempted or (self.waiting and len(deferred) < len(self._free_ids)):
            queue = self._preempted or self.waiting
            state = queue[0]
            is_new = state.seq_id == _NOT_STARTED
            if token_budget <= 0 and not (is_new and state.is_sibling):
                break
            tokens = state.prompt if is_new else self._sequences.settled_tokens(state.seq_id)
            length = state.first_length if is_new else self._sequences.length.item(state.seq_id)
            prefix, pending = self._block_manager.find_prefix(tokens)
            if is_new and self._should_defer(state, prefix, pending):
                self._block_manager.expect_branch(pending)
                state.waits_for = self.started[pending.seq_id]
                deferred.append(queue.popleft())
                continue
            if not self._fits(prefix, length):
                break
            outlook = self._outlook(state, prefix)
            if not self._will_fit(outlook, length):
                self._admit_from_step = self._counters.steps + _STEPS_BETWEEN_FORECASTS
                break
            queue.popleft()
            if is_new:
                state.seq_id = self._free_ids.pop()
                self.started[state.seq_id] = state
                self._sequences.open(state.seq_id, tokens, state.request.seed, state.compiled)
                if state.continuation is not None:
                    self._sequences.score(state.seq_id, state.continuation)
                self._on_start(state)
            self._block_manager.allocate(state.seq_id, prefix)
            self._forecast.start(state.seq_id, outlook)
            self._running = np.concatenate([self._running, [state.seq_id]], dtype=np.int32)
            self._counters.prefill_tokens += length - prefix.length
            token_budget -= length - prefix.length
        self.waiting.extendleft(reversed(deferred))

    def _should_defer(self, state: RequestState, prefix: CachedPrefix, pending: PendingPrefix) -> bool:
        """Whether to wait for another sequence's prefill, and share it.

        It pays for a block or more, and for the whole prompt. That other sequence may finish in its first step, and
        its partial block is then lost. So a request waits for less than a block behind one sequence only: otherwise
        children of one token each would run one at a time. A scoring sequence pauses for those that wait.
        """
        gain = pending.length - prefix.length
        if gain <= 0:
            return False
        if gain >= self._block_manager.block_size and self._block_manager.prefix_cache:
            return True
        whole_prompt = pending.length == len(state.prompt) - 1
        pauses = pending.seq_id in self._sequences.scoring
        return whole_prompt and (pauses or state.waits_for in (None, self.started[pending.seq_id]))

    def _outlook(self, state: RequestState, prefix: CachedPrefix) -> Outlook:
        shared = self._block_manager.tokens_in_use(prefix)
        if state.continuation is not None:  # it does not grow
            return Outlook(state.first_length, shared, 0, 1)
        return Outlook.of(state.request.params, len(state.prompt), shared, self._sequences.context)

    def _will_fit(self, outlook: Outlook, length: int) -> bool:
        """A small batch waits for the weights, so one more sequence gains it more than a preemption would cost."""
        reserve_from = self._block_manager.reserve_from
        if reserve_from is None or len(self._running) < reserve_from or outlook.most_output == 1:
            return True
        return self._forecast.has_room(self._running, outlook, length)

    def _fits(self, prefix: CachedPrefix, length: int) -> bool:
        """A spare block for each running sequence keeps a new one from being preempted at once."""
        manager = self._block_manager
        if length > manager.max_length:
            short = ceil(100 * (manager.peak_blocks(length) / manager.pool.size - 1))
            raise JobError(
                f"A sequence of {length} tokens does not fit in the KV cache, which holds {manager.max_length}. "
                f"Raise engine.kv_cache_gb by {short}% or more, and run the job again to resume it."
            )
        return manager.has_room(prefix, length, spare_blocks=len(self._running))
