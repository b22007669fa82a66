"""Which slot holds each sequence's recurrent state, and the snapshots from which other sequences can start.

A running sequence owns one slot, which it advances in place. A snapshot is a slot that is cached under the id of a
prefix. It is never written again: a sequence that starts from it reads it in its first step, and writes its own.
A draft changes no slot. The next step to begin replays its accepted path, so there is nothing to undo.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

from pipeline.engine.kv.block_pool import NO_BLOCK, NO_KEY, BlockPool, find, release, share, take
from pipeline.engine.kv.block_tables import AcceptedPaths
from reprise_kernels.interface import NO_STATE_SLOTS, StateSlots

MIN_SLOTS = 2  # a sequence's own, and the snapshot that it starts from
_SPARE_SHARE = 8  # one slot in so many is left to snapshots, however many sequences wait


class _Snapshot(NamedTuple):
    """One that a step in flight writes."""

    sequence: int  # its index in the step
    slot: int
    prefix_id: int
    last: bool  # after the sequence's last row before any draft, which then does not write its own slot


class _OpenStep(NamedTuple):
    """One that has begun and not ended."""

    snapshots: list[_Snapshot]
    keep_from: int  # as in `StateSlots`


class RecurrentStates:
    def __init__(self, slots: int, max_sequences: int) -> None:
        self.pool = BlockPool(slots)
        self.max_running = slots - slots // _SPARE_SHARE
        self.own = np.full(max_sequences, NO_BLOCK, np.int32)
        # With the state after the computed tokens. If it is not the sequence's own, it has a reference of its own.
        self.current = np.full(max_sequences, NO_BLOCK, np.int32)
        self.marked: dict[int, int] = {}  # by seq_id: the slot to rewind to
        self._wanted: dict[int, dict[int, int]] = {}  # by seq_id: the lengths to snapshot at, and their prefix ids
        self._taken: dict[int, list[int]] = {}  # by seq_id: the prefix ids of the snapshots that it has made
        self._open_steps: deque[_OpenStep] = deque()
        self._replays = NO_STATE_SLOTS

    def find(self, prefix_id: int) -> int:
        """The slot of a prefix's snapshot, or NO_BLOCK."""
        return find(self.pool.arrays, prefix_id)

    def drop_snapshots(self) -> None:
        """No sequence may be running."""
        self.pool, self._replays = BlockPool(self.pool.size), NO_STATE_SLOTS

    def has_room(self, snapshot: int) -> bool:
        """For one more sequence, which starts from this slot or from NO_BLOCK."""
        needed = 1 + (snapshot != NO_BLOCK and not self.pool.ref_counts[snapshot])
        return self.pool.size - self.pool.free + needed <= self.max_running

    def allocate(self, seq_id: int, snapshot: int) -> None:
        if snapshot != NO_BLOCK:
            share(self.pool.arrays, snapshot)
        self.own[seq_id], self.current[seq_id] = take(self.pool.arrays), snapshot

    def want_snapshot(self, seq_id: int, length: int, prefix_id: int) -> None:
        """Have the sequence's prefill leave one after so many tokens, if a slot is free then."""
        self._wanted.setdefault(seq_id, {})[length] = prefix_id

    def begin_step(
        self, seq_ids: np.ndarray, computed: np.ndarray, counts: np.ndarray, starts: np.ndarray, max_outputs: int
    ) -> StateSlots:
        """For a step in which each sequence's rows are `counts` of its own tokens, and then its draft."""
        # Two steps in flight keep their drafts apart, as the first one's are replayed only after the second.
        first_half_taken = any(other.keep_from == 0 for other in self._open_steps)
        step = _OpenStep([], keep_from=max_outputs if first_half_taken else 0)
        self._open_steps.append(step)
        writes = np.full(starts[-1], NO_BLOCK, np.int32)
        writes[starts[:-1] + counts - 1] = self.own[seq_ids]
        for i, seq_id in enumerate(seq_ids.tolist() if self._wanted else ()):
            for length, prefix_id in self._take_wanted(seq_id, computed[i] + counts[i]):
                if length > computed[i] and self.pool.free and self.find(prefix_id) == NO_BLOCK:
                    row = length - computed[i] - 1
                    slot = writes[starts[i] + row] = take(self.pool.arrays)
                    step.snapshots.append(_Snapshot(i, slot, prefix_id, row == counts[i] - 1))
        replays, self._replays = self._replays, NO_STATE_SLOTS
        return replays._replace(reads=self.current[seq_ids], writes=writes, keep_from=step.keep_from)

    def end_step(self, seq_ids: np.ndarray, paths: AcceptedPaths) -> None:
        """Steps end in the order in which they began."""
        step = self._open_steps.popleft()
        for seq_id in seq_ids[self.current[seq_ids] != self.own[seq_ids]].tolist():
            self._move_to(seq_id, self.own.item(seq_id))
        before_drafts = self.own[seq_ids]
        for i, slot, prefix_id, last in step.snapshots:
            seq_id = seq_ids.item(i)
            if last and paths.counts[i] > 1:  # the replay reads it before any row can overwrite it
                before_drafts[i] = slot
            elif last:
                self._move_to(seq_id, slot)
            release(self.pool.arrays, slot, prefix_id)
            self._taken.setdefault(seq_id, []).append(prefix_id)
        if (paths.counts > 1).any():
            self._replays = _add_replays(self._replays, before_drafts, self.own[seq_ids], paths, step.keep_from)

    def mark(self, seq_id: int) -> bool:
        """Keep the current state for `rewind`, and go on in another slot. False if none is free."""
        if not self.pool.free:
            return False
        slot = self.marked[seq_id] = self.current.item(seq_id)
        share(self.pool.arrays, slot)
        if slot == self.own[seq_id]:  # its reference as `own` becomes that as `current`
            self.own[seq_id] = take(self.pool.arrays)
        return True

    def rewind(self, seq_id: int) -> None:
        self._move_to(seq_id, self.marked[seq_id])

    def unmark(self, seq_id: int) -> None:
        if seq_id in self.marked:
            release(self.pool.arrays, self.marked.pop(seq_id), NO_KEY)

    def release(self, seq_id: int, prefix_id: int) -> None:
        """The sequence's last state becomes a snapshot, unless the id is NO_ID."""
        self.unmark(seq_id)
        self._wanted.pop(seq_id, None)
        own, current = self.own.item(seq_id), self.current.item(seq_id)
        for slot in {own, current} - {NO_BLOCK}:
            release(self.pool.arrays, slot, prefix_id if slot == current else NO_KEY)
        self.own[seq_id] = self.current[seq_id] = NO_BLOCK
        for slot in map(self.find, self._taken.pop(seq_id, ())):
            if slot != NO_BLOCK:  # a later turn may come now, so it is the most recently used
                share(self.pool.arrays, slot)
                release(self.pool.arrays, slot, NO_KEY)

    def _take_wanted(self, seq_id: int, end: int) -> list[tuple[int, int]]:
        wanted = self._wanted.pop(seq_id, {})
        if later := {length: prefix_id for length, prefix_id in wanted.items() if length > end}:
            self._wanted[seq_id] = later
        return [(length, prefix_id) for length, prefix_id in wanted.items() if length <= end]

    def _move_to(self, seq_id: int, slot: int) -> None:
        own, current = self.own.item(seq_id), self.current.item(seq_id)
        if slot != own:
            share(self.pool.arrays, slot)
        if current not in (own, NO_BLOCK):
            release(self.pool.arrays, current, NO_KEY)
        self.current[seq_id] = slot


def _add_replays(
    waiting: StateSlots, reads: np.ndarray, slots: np.ndarray, paths: AcceptedPaths, keep_from: int
) -> StateSlots:
    """Advance each state over its accepted nodes, into `slots`. A node's output row is that of the token after it."""
    moving = paths.counts > 1
    slots, lengths, rows = slots[moving], paths.counts[moving] - 1, paths.rows[moving, 1:]
    ends = lengths.cumsum(dtype=np.int32)
    writes = np.full(ends[-1], NO_BLOCK, np.int32)
    writes[ends - 1] = slots
    kept_rows = keep_from + rows[np.arange(rows.shape[1]) < lengths[:, None]]
    return waiting._replace(
        replay_reads=np.concatenate([waiting.replay_reads, reads[moving]]),
        replay_starts=np.concatenate([waiting.replay_starts, waiting.replay_starts[-1] + ends]),
        replay_outputs=np.concatenate([waiting.replay_outputs, kept_rows]),
        replay_writes=np.concatenate([waiting.replay_writes, writes]),
    )
