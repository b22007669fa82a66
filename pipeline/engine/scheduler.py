"""Which sequences bring how many tokens to a step: admission, chunked prefill and preemption."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Container, Hashable
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np

from pipeline.engine.kv.block_manager import BlockManager, CachedPrefix, PendingPrefix
from pipeline.engine.request import EngineStats, Request
from pipeline.engine.sampling.compiled_params import CompiledParams
from pipeline.errors import JobError
from reprise_kernels.compiling import compiled

_NOT_STARTED = -1


class SchedulerOutput(NamedTuple):
    """The S sequences of a step, before any drafts."""

    seq_ids: np.ndarray  # [S]
    counts: np.ndarray  # [S] tokens to compute
    sampled: np.ndarray  # [S] whether they reach the sequence's end, so that a token is sampled

    def sampled_among(self, seq_ids: Container[int]) -> list[tuple[int, int]]:
        """The (index in the step, seq_id) of those of these sequences that sample a token."""
        if not seq_ids:
            return []
        return [(i, seq_id) for i, seq_id in enumerate(self.seq_ids.tolist()) if seq_id in seq_ids and self.sampled[i]]


@dataclass(eq=False)
class RequestState:
    request: Request
    compiled: CompiledParams
    prompt: np.ndarray
    seq_id: int = _NOT_STARTED  # it keeps this while it is preempted
    waits_for: RequestState | None = None  # the request whose prefill it has been deferred to share


@compiled
def grant_in_order(wanted: np.ndarray, budget: int) -> np.ndarray:
    """Give each entry the tokens that it wants, from the first on, until the budget is used up."""
    granted = np.empty_like(wanted)
    for i in range(len(wanted)):
        granted[i] = min(wanted[i], budget)
        budget -= granted[i]
    return granted


class Scheduler:
    def __init__(
        self,
        block_manager: BlockManager,
        step_tokens: int,
        on_start: Callable[[RequestState], None],
        counters: EngineStats,
    ) -> None:
        self.waiting: deque[RequestState] = deque()
        self.started: dict[int, RequestState] = {}  # running or preempted, by seq_id
        self._block_manager, self._sequences = block_manager, block_manager.sequences
        self._step_tokens, self._on_start, self._counters = step_tokens, on_start, counters
        self._running = np.empty(0, np.int32)  # seq_ids, oldest first
        self._preempted: deque[RequestState] = deque()
        self._free_ids = list(reversed(range(self._sequences.capacity)))

    def schedule(self) -> SchedulerOutput:
        chunks = self._reserve_or_preempt()
        if self._preempted or (self.waiting and self._free_ids):
            self._admit(self._step_tokens - int(chunks.sum()))
            chunks = self._block_manager.reserve(self._running)
        counts = grant_in_order(chunks, self._step_tokens)
        taken = np.count_nonzero(counts)
        return SchedulerOutput(self._running[:taken], counts[:taken], (counts == self._uncomputed())[:taken])

    def finish(self, seq_id: int) -> None:
        state = self.started.pop(seq_id)
        state.waits_for = None
        if state in self._preempted:
            self._preempted.remove(state)
        self._running = self._running[self._running != seq_id]
        self._block_manager.release(seq_id)
        self._sequences.close(seq_id)
        self._free_ids.append(seq_id)

    def cancel(self, keys: Collection[Hashable]) -> list[int]:
        """Drop these requests from the queue, and return the seq_ids of those that have started."""
        self.waiting = deque(state for state in self.waiting if state.request.key not in keys)
        return [seq_id for seq_id, state in self.started.items() if state.request.key in keys]

    def _uncomputed(self) -> np.ndarray:
        return (self._sequences.length - self._block_manager.computed)[self._running]

    def _reserve_or_preempt(self) -> np.ndarray:
        """Preempt the youngest sequences until the others have blocks. Returns how many tokens each can compute."""
        while True:
            chunks = self._block_manager.reserve(self._running)
            if chunks.all():
                return chunks
            self._preempt_youngest()

    def _preempt_youngest(self) -> None:
        youngest, self._running = int(self._running[-1]), self._running[:-1]
        self._block_manager.release(youngest)
        self._preempted.appendleft(self.started[youngest])
        self._counters.preemptions += 1

    def _admit(self, token_budget: int) -> None:
        """Resume preempted sequences, and then start waiting ones."""
        deferred: list[RequestState] = []
        while token_budget > 0 and (self._preempted or (self.waiting and len(deferred) < len(self._free_ids))):
            queue = self._preempted or self.waiting
            state = queue[0]
            is_new = state.seq_id == _NOT_STARTED
            tokens = state.prompt if is_new else self._sequences.all_tokens(state.seq_id)
            prefix, pending = self._block_manager.find_prefix(tokens)
            if is_new and self._should_defer(state, prefix, pending):
                self._block_manager.expect_branch(pending)
                state.waits_for = self.started[pending.seq_id]
                deferred.append(queue.popleft())
                continue
            if not self._fits(prefix, len(tokens)):
                break
            queue.popleft()
            if is_new:
                state.seq_id = self._free_ids.pop()
                self.started[state.seq_id] = state
                self._sequences.open(state.seq_id, tokens, state.request.seed, state.compiled)
                self._on_start(state)
            self._block_manager.allocate(state.seq_id, prefix)
            self._running = np.concatenate([self._running, [state.seq_id]], dtype=np.int32)
            self._counters.prefill_tokens += len(tokens) - prefix.length
            token_budget -= len(tokens) - prefix.length
        self.waiting.extendleft(reversed(deferred))

    def _should_defer(self, state: RequestState, prefix: CachedPrefix, pending: PendingPrefix) -> bool:
        """Whether to wait for another sequence's prefill, and share it.

        It pays for a block or more, and for the whole prompt. That other sequence may finish in its first step, and
        its partial block is then lost. So a request waits for less than a block behind one sequence only: otherwise
        children of one token each would run one at a time.
        """
        gain = pending.length - prefix.length
        if gain <= 0:
            return False
        if gain >= self._block_manager.block_size and self._block_manager.prefix_cache:
            return True
        whole_prompt = pending.length == len(state.prompt) - 1
        return whole_prompt and state.waits_for in (None, self.started[pending.seq_id])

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
