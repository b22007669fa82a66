"""The one owner of what is kept of each sequence: its computed length, its KV blocks and its recurrent state."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.engine.engine_config import MAX_DRAFT
from pipeline.engine.kv import block_tables
from pipeline.engine.kv.block_pool import NO_BLOCK, BlockPool
from pipeline.engine.kv.block_tables import AcceptedPaths, Tables
from pipeline.engine.kv.prefix_ids import NO_ID, PrefixIds
from pipeline.engine.kv.recurrent_states import RecurrentStates
from pipeline.engine.sequences import Sequences
from reprise_kernels.interface import NO_STATE_SLOTS, StateSlots

_NO_MARK = np.iinfo(np.int32).max
_NO_BLOCKS = np.empty(0, np.int32)
_NO_COPIES = np.empty((0, 3), np.int32)
# A chat template may write an earlier turn otherwise than it prompted it, as Qwen's drops its opening `<think>`. The
# next turn then parts from the prompt within so many tokens of its end.
_TEMPLATE_TAIL = 8


class CacheShape(NamedTuple):
    """All that the manager knows of a model and its device."""

    blocks: int
    block_size: int
    windows: Sequence[int]  # of each KV group; 0 is none
    slots: int  # for recurrent states; 0 if the model has none
    step_tokens: int

    @property
    def tokens(self) -> int:
        """That the blocks hold if no window frees any."""
        return self.blocks // len(self.windows) * self.block_size


class CachedPrefix(NamedTuple):
    """The first tokens of a sequence that need not be computed."""

    length: int
    blocks: np.ndarray  # [groups, any] the full ones
    partial_blocks: np.ndarray  # [groups] if `length` is no multiple of the block size
    snapshot: int  # the slot with its recurrent state, or NO_BLOCK
    kv_length: int  # what `length` would be if every snapshot existed
    ids: np.ndarray  # the prefix id at the end of each of the sequence's full blocks


class PendingPrefix(NamedTuple):
    """The longest prefix that will exist once a running sequence has been through its prefill."""

    length: int
    seq_id: int


class StepCache(NamedTuple):
    """The fields of a `Step` that say where its state lies."""

    blocks: np.ndarray
    copies: np.ndarray
    states: StateSlots


class BlockManager:
    def __init__(
        self, sequences: Sequences, shape: CacheShape, *, prefix_cache: bool, reserve_from: int | None = None
    ) -> None:
        self.sequences, self.shape, self.prefix_cache = sequences, shape, prefix_cache
        self.reserve_from = reserve_from  # as `engine.reserve_from`; None: never
        self.block_size, self.groups = shape.block_size, len(shape.windows)
        self.pool = BlockPool(shape.blocks)
        self.states = RecurrentStates(shape.slots, sequences.capacity) if shape.slots else None
        capacity, width = sequences.capacity, self.blocks_for(sequences.context + MAX_DRAFT)
        self.computed = np.zeros(capacity, np.int32)
        self.tables = Tables(
            blocks=np.zeros((capacity, self.groups, width), np.int32),
            first=np.zeros((capacity, self.groups), np.int32),
            stop=np.zeros((capacity, self.groups), np.int32),
            windows=np.array(shape.windows, np.int32),
            computed=self.computed,
            block_size=shape.block_size,
        )
        self.marks = np.full(capacity, _NO_MARK, np.int32)  # the lengths that sequences may be rewound to
        self._slides = any(shape.windows)
        self._max_chunks = np.zeros(capacity, np.int32)
        self._prefix_ids = PrefixIds(shape.blocks + 4 * width, shape.block_size)
        self._prompt_ids = np.zeros((capacity, width), np.int64)  # under which blocks that leave a window are cached
        self._copies: list[np.ndarray] = []
        # The longest sequence that fits when it is alone, up to the context.
        self.max_length = bisect_right(range(1, sequences.context + 1), shape.blocks, key=self.peak_blocks)

    @property
    def max_running(self) -> int:
        """Each running sequence has a seq_id, and with a recurrence a slot."""
        return min(self.sequences.capacity, self.states.max_running) if self.states else self.sequences.capacity

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def peak_blocks(self, length: int, chunk: int = 1) -> int:
        """The most that a sequence holds on its way to this length, in chunks of so many tokens."""
        whole = self.blocks_for(length)
        return sum(min(whole, self.blocks_for(size + chunk - 1) + 1) if size else whole for size in self.shape.windows)

    def is_running(self, seq_ids: np.ndarray) -> np.ndarray:
        return self.tables.stop[seq_ids, 0] > 0

    def find_prefix(self, tokens: np.ndarray, *, prompts_only: bool = False) -> tuple[CachedPrefix, PendingPrefix]:
        """The longest prefix in the cache and the running sequences. The last token is left, to be sampled from.

        With the prefix cache off, only a sequence with the same prompt is shared, as a sample's children are.
        """
        sequences, wanted = self.sequences, tokens[:-1]
        lengths = sequences.prompt_length if prompts_only or not self.prefix_cache else sequences.length
        matched, source, pending_length, pending_source = block_tables.match_running(
            self.tables, wanted, sequences.tokens, lengths, not self.prefix_cache
        )
        ids = self._prefix_ids.of_blocks(tokens)
        usable_ids = ids[: len(wanted) // self.block_size]
        blocks, usable = block_tables.find_blocks(self.pool.arrays, self.tables, usable_ids, source, matched)
        length = usable.item(-1)
        full, rest = divmod(length, self.block_size)
        partial_blocks = self.tables.blocks[source, :, full].copy() if rest else _NO_BLOCKS
        prefix = CachedPrefix(length, blocks, partial_blocks, NO_BLOCK, length, ids)
        if self.states:
            prefix = self._with_snapshot(self.states, prefix, wanted, usable.tolist())
            if pending_length < len(wanted):  # a snapshot at a block's end outlasts the sequence that makes it
                pending_length -= pending_length % self.block_size
            if pending_length <= self.computed[pending_source]:
                pending_length = 0
        return prefix, PendingPrefix(pending_length, pending_source)

    def _with_snapshot(
        self, states: RecurrentStates, prefix: CachedPrefix, wanted: np.ndarray, usable: list[int]
    ) -> CachedPrefix:
        """Change a prefix that has its KV blocks to the longest that has its recurrent state too."""
        boundary = max(length for length in usable if length % self.block_size == 0)
        within_blocks = {*range(boundary + 1, min(boundary + self.block_size, len(wanted) + 1)), prefix.length}
        for length in sorted(within_blocks - {boundary}, reverse=True):
            prefix_id = self._prefix_ids.of(wanted[:length], prefix.ids, add=False)
            if (snapshot := states.find(prefix_id)) == NO_BLOCK:
                continue
            if length == prefix.length:  # the partial blocks are a running sequence's
                return prefix._replace(length=length, snapshot=snapshot)
            partial_blocks = block_tables.find_partial_blocks(self.pool.arrays, self.tables, prefix_id)
            if NO_BLOCK not in partial_blocks:  # those of a sequence that ended here
                return prefix._replace(length=length, partial_blocks=partial_blocks, snapshot=snapshot)
        for length in reversed(usable):
            if length and length % self.block_size == 0:
                snapshot = states.find(prefix.ids.item(length // self.block_size - 1))
                if snapshot != NO_BLOCK:
                    return prefix._replace(length=length, partial_blocks=_NO_BLOCKS, snapshot=snapshot)
        return prefix._replace(length=0, partial_blocks=_NO_BLOCKS)

    def expect_branch(self, pending: PendingPrefix) -> None:
        """A sequence waits to share this prefix."""
        self._want_snapshot(pending.seq_id, pending.length)

    def has_room(self, prefix: CachedPrefix, length: int, spare_blocks: int = 0) -> bool:
        """Whether a sequence of this length and prefix can start, and leave so many blocks in each group."""
        if self.states and not self.states.has_room(prefix.snapshot):
            return False
        missing = self.peak_blocks(length, self._max_chunk(length)) + spare_blocks * self.groups - self.pool.free
        if missing <= 0:
            return True
        return missing <= block_tables.count_in_use(self.pool.arrays, self.tables, prefix.blocks, prefix.length)

    def tokens_in_use(self, prefix: CachedPrefix) -> int:
        """About how much of a prefix running sequences hold. The rest is cached, and counts as free."""
        if not prefix.length:
            return 0
        blocks = block_tables.count_in_use(self.pool.arrays, self.tables, prefix.blocks, prefix.length)
        return blocks * self.block_size // self.groups

    def allocate(self, seq_id: int, prefix: CachedPrefix) -> None:
        """Start a sequence for which there is room. Full blocks of the prefix are shared, and the rest is copied."""
        copies = block_tables.share_prefix(
            self.pool.arrays, self.tables, seq_id, prefix.blocks, prefix.partial_blocks, prefix.length
        )
        if len(copies):
            self._copies.append(copies)
        self._max_chunks[seq_id] = self._max_chunk(self.sequences.length.item(seq_id))
        self.reserve(np.array([seq_id], np.int32))
        if self._slides and self.prefix_cache:  # other sequences branch off a prompt, and seldom off an output
            self._prompt_ids[seq_id] = NO_ID
            self._prompt_ids[seq_id, : len(prefix.ids)] = prefix.ids
        if self.states:
            self.states.allocate(seq_id, prefix.snapshot)
            next_turn = self.sequences.prompt_length.item(seq_id) - _TEMPLATE_TAIL
            # What has been shared once, if only as keys and values, is likely to be shared again.
            for length in (prefix.kv_length, next_turn) if self.prefix_cache else ():
                self._want_snapshot(seq_id, length - length % self.block_size)

    def reserve(self, seq_ids: np.ndarray) -> np.ndarray:
        """Add blocks to each sequence in turn, while they last. Returns how many tokens each can now compute, or 0."""
        return block_tables.reserve(self.pool.arrays, self.tables, seq_ids, self.sequences.length, self._max_chunks)

    def reserve_drafts(self, seq_ids: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Likewise for so many drafted tokens after each sequence's own. Returns how many of them fit."""
        return block_tables.reserve_drafts(self.pool.arrays, self.tables, seq_ids, self.sequences.length, counts)

    def begin_step(self, seq_ids: np.ndarray, counts: np.ndarray, starts: np.ndarray, max_outputs: int) -> StepCache:
        """The copies run in order and before the step writes, so a block that has been freed is still good.

        A second step may begin before the first has ended, with other sequences. `max_outputs` is the device's limit.
        """
        blocks, copies = self.blocks_of(seq_ids), self.take_copies()
        if not self.states:
            return StepCache(blocks, copies, NO_STATE_SLOTS)
        states = self.states.begin_step(seq_ids, self.computed[seq_ids], counts, starts, max_outputs)
        return StepCache(blocks, copies, states)

    def blocks_of(self, seq_ids: np.ndarray) -> np.ndarray:
        """Their tables, as `Step.blocks`."""
        return self.tables.blocks[seq_ids, :, : self.tables.stop.take(seq_ids, 0).max()]

    def take_copies(self) -> np.ndarray:
        """The pending KV copies, which the caller must apply before anything else writes to the cache."""
        copies, self._copies = np.concatenate(self._copies) if self._copies else _NO_COPIES, []
        return copies

    def end_step(self, seq_ids: np.ndarray, counts: np.ndarray, paths: AcceptedPaths | None = None) -> None:
        """So many more of each sequence's tokens are computed, and after them the accepted part of its draft."""
        if paths is None:
            paths = AcceptedPaths(np.zeros_like(counts), _NO_COPIES, _NO_COPIES)
        copies = block_tables.advance(self.tables, seq_ids, counts, paths)
        if len(copies):
            self._copies.append(copies)
        if self._slides:
            block_tables.slide_windows(self.pool.arrays, self.tables, seq_ids, self.marks, self._prompt_ids)
        if self.states:
            self.states.end_step(seq_ids, paths)

    def mark(self, seq_id: int) -> bool:
        """Keep what it takes to rewind to the tokens computed so far. False if there is no room for that."""
        if self.marks[seq_id] == _NO_MARK:
            if self.states and not self.states.mark(seq_id):
                return False
            self.marks[seq_id] = self.computed[seq_id]
        return True

    def rewind(self, seq_id: int, length: int) -> None:
        """The sequence's tokens from `length` on have changed. If computed, they lie past its mark, which ends here."""
        if self.states:
            if length < self.computed[seq_id]:
                self.states.rewind(seq_id)
                length = self.marks.item(seq_id)
            self.states.unmark(seq_id)
        self.computed[seq_id], self.marks[seq_id] = min(self.computed[seq_id], length), _NO_MARK

    def release(self, seq_id: int) -> None:
        """With a recurrence the partial block is cached too, as the sequence's last state is of no use without it."""
        tokens = self.sequences.tokens[seq_id, : self.computed[seq_id] if self.prefix_cache else 0]
        ids = self._prefix_ids.of_blocks(tokens)
        if self.states:
            last_id = self._prefix_ids.of(tokens, ids)
            self.states.release(seq_id, last_id)
            ids = np.append(ids, last_id)[: self.blocks_for(len(tokens))]
        block_tables.release_all(self.pool.arrays, self.tables, seq_id, ids)
        self.marks[seq_id] = _NO_MARK

    def reset_prefix_cache(self) -> None:
        """Forget every cached block and recurrent state. No sequence may be running."""
        self.pool, self._copies = BlockPool(self.pool.size), []
        if self.states:
            self.states.drop_snapshots()

    def _max_chunk(self, length: int) -> int:
        """Window layers hold a chunk beside their window, so a long sequence in a small cache takes short ones."""
        chunk = self.shape.step_tokens
        while self._slides and chunk > 1 and self.peak_blocks(length, chunk) > self.pool.size:
            chunk //= 2
        return chunk

    def _want_snapshot(self, seq_id: int, length: int) -> None:
        if self.states and length > self.computed[seq_id]:
            tokens = self.sequences.tokens[seq_id, :length]
            self.states.want_snapshot(seq_id, length, self._prefix_ids.of(tokens, self._prefix_ids.of_blocks(tokens)))
