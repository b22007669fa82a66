"""Which sequences bring how many tokens to a step: admission, chunked prefill and preemption."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.engine.kv.block_manager import BlockManager, CachedPrefix
from pipeline.engine.request import EngineStats, Request
from pipeline.engine.sampling.compiled_params import CompiledParams
from pipeline.errors import JobError
from reprise_kernels.compiling import compiled


class SchedulerOutput(NamedTuple):
    """The known tokens of a step, before any drafts."""

    slots: np.ndarray
    counts: np.ndarray
    sampled: np.ndarray  # whether they reach the sequence's end, so that a token is drawn


@dataclass(eq=False)
class RequestState:
    """A request's place in the scheduler. Once it has a slot it keeps it, also while it is preempted."""

    request: Request
    rules: CompiledParams
    prompt: np.ndarray
    slot: int = -1
    waits_for: RequestState | None = None


@compiled
def share_out(wanted: np.ndarray, budget: int) -> np.ndarray:
    """Grant each wish in order, while the budget lasts."""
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
        self.block_manager, self.sequences = block_manager, block_manager.sequences
        self.waiting: deque[RequestState] = deque()
        self.tickets: dict[int, RequestState] = {}  # by slot
        self._step_tokens, self._on_start, self._counters = step_tokens, on_start, counters
        self._running = np.empty(0, np.int32)  # oldest first, so only the last ones can be in their prefill
        self._paused: deque[RequestState] = deque()
        self._free_slots = list(range(len(block_manager.held) - 1, -1, -1))

    def schedule(self) -> SchedulerOutput:
        self._make_room()
        if self._paused or (self.waiting and self._free_slots):
            self._admit(self._step_tokens - int(self._pending().sum()))
        pending = self._pending()
        counts = share_out(pending, self._step_tokens)
        taken = np.count_nonzero(counts)
        return SchedulerOutput(self._running[:taken], counts[:taken], (counts == pending)[:taken])

    def finish(self, slot: int) -> None:
        ticket = self.tickets.pop(slot)
        ticket.waits_for = None
        if ticket in self._paused:
            self._paused.remove(ticket)
        self._running = self._running[self._running != slot]
        self.block_manager.release(slot)
        self.sequences.close(slot)
        self._free_slots.append(slot)

    def withdraw(self, keys: Collection[Hashable]) -> list[int]:
        """Drop these requests from the queue, and return the slots of those that have started."""
        self.waiting = deque(ticket for ticket in self.waiting if ticket.request.key not in keys)
        return [slot for slot, ticket in self.tickets.items() if ticket.request.key in keys]

    def _pending(self) -> np.ndarray:
        return (self.sequences.length - self.block_manager.computed)[self._running]

    def _make_room(self) -> None:
        """Preempt the youngest sequences until the others have blocks for their known tokens."""
        while True:
            lengths = self.sequences.length[self._running]
            if (self.block_manager.grow(self._running, lengths) >= lengths).all():
                return
            slot, self._running = int(self._running[-1]), self._running[:-1]
            self.block_manager.release(slot)
            self._paused.appendleft(self.tickets[slot])
            self._counters.preemptions += 1

    def _admit(self, budget: int) -> None:
        deferred: list[RequestState] = []
        while budget > 0 and (self._paused or (self.waiting and len(deferred) < len(self._free_slots))):
            queue = self._paused or self.waiting
            ticket = queue[0]
            text = ticket.prompt if ticket.slot < 0 else self.sequences.known(ticket.slot)
            prefix = self.block_manager.find(text)
            if ticket.slot < 0 and self._should_wait(ticket, prefix):
                deferred.append(queue.popleft())
                continue
            if not self._fits(prefix, len(text)):
                break
            queue.popleft()
            if ticket.slot < 0:
                ticket.slot = self._free_slots.pop()
                self.tickets[ticket.slot] = ticket
                self.sequences.open(ticket.slot, text, ticket.request.seed, ticket.rules)
                self._on_start(ticket)
            self.block_manager.open(ticket.slot, prefix)
            self._running = np.concatenate([self._running, [ticket.slot]], dtype=np.int32)
            self._counters.prefill_tokens += len(text) - prefix.length
            budget -= len(text) - prefix.length
        self.waiting.extendleft(reversed(deferred))

    def _should_wait(self, ticket: RequestState, prefix: CachedPrefix) -> bool:
        """Whether to let another sequence's prefill do the work first.

        That sequence may end at once and take its partial block along. Then nobody waits again for so little,
        or children of one token each would run one at a time.
        """
        gain = prefix.coming - prefix.length
        if gain <= 0:
            return False
        source = self.tickets[prefix.source]
        sibling = prefix.coming == len(ticket.prompt) - 1 and ticket.waits_for in (None, source)
        if sibling or (gain >= self.block_manager.block_size and self.block_manager.prefix_cache):
            ticket.waits_for = source
            return True
        return False

    def _fits(self, prefix: CachedPrefix, length: int) -> bool:
        """A spare block for each running sequence keeps a newcomer from being preempted at once."""
        pool = self.block_manager.pool
        if self.block_manager.blocks_for(length) > pool.size:
            raise JobError(
                f"A sequence of {length} tokens does not fit in the KV cache, which holds "
                f"{pool.size * self.block_manager.block_size}. "
                "Raise engine.kv_cache_gb, and run the job again to resume it."
            )
        return self.block_manager.cost(prefix, length) + len(self._running) <= pool.free
