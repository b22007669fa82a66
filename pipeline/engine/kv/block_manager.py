"""The one owner of what the KV cache holds: each sequence's block table, and how many of its tokens are computed."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pipeline.engine.engine_config import MAX_DRAFT
from pipeline.engine.kv.block_pool import BlockPool
from pipeline.engine.sequences import Sequences
from reprise_kernels.compiling import compiled


class CachedPrefix(NamedTuple):
    """The first tokens of a sequence whose keys and values exist already."""

    length: int
    blocks: np.ndarray  # the last is partly used if `length` is no multiple of the block size
    pending_length: int  # the length that will exist once `pending_seq_id` has been through its prefill
    pending_seq_id: int


@compiled
def _match_running(
    wanted: np.ndarray,
    tokens: np.ndarray,
    lengths: np.ndarray,
    num_blocks: np.ndarray,
    computed: np.ndarray,
    same_prompt_only: bool,
) -> tuple[int, int, int, int]:
    """The (length, seq_id) of the longest match with a running sequence: in computed tokens, and then in any."""
    length = source = pending_length = pending_source = 0
    for seq_id in range(len(tokens)):
        if not num_blocks[seq_id]:
            continue
        common, most = 0, min(len(wanted), lengths[seq_id])
        while common < most and tokens[seq_id, common] == wanted[common]:
            common += 1
        if same_prompt_only and not common == len(wanted) == lengths[seq_id] - 1:
            continue
        if min(common, computed[seq_id]) > length:
            length, source = min(common, computed[seq_id]), seq_id
        if common > pending_length:
            pending_length, pending_source = common, seq_id
    return length, source, pending_length, pending_source


class BlockManager:
    def __init__(self, sequences: Sequences, blocks: int, block_size: int, *, prefix_cache: bool) -> None:
        self.sequences, self.block_size, self.prefix_cache = sequences, block_size, prefix_cache
        self.pool = BlockPool(blocks, block_size)
        self.block_tables = np.zeros((sequences.capacity, self.blocks_for(sequences.context + MAX_DRAFT)), np.int32)
        self.num_blocks = np.zeros(sequences.capacity, np.int32)  # in use, of each table
        self.computed = np.zeros(sequences.capacity, np.int32)  # tokens whose keys and values are in the cache
        self._copies: list[np.ndarray] = []  # pairs of KV slots: from, to

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def find_prefix(self, tokens: np.ndarray, *, prompts_only: bool = False) -> CachedPrefix:
        """The longest prefix in the cache or in a running sequence. The last token is left, to be sampled from.

        With the prefix cache off, only a sequence with the same prompt is shared, as a sample's children are.
        """
        sequences, wanted = self.sequences, tokens[:-1]
        lengths = sequences.prompt_length if prompts_only or not self.prefix_cache else sequences.length
        length, source, pending_length, pending_source = _match_running(
            wanted, sequences.tokens, lengths, self.num_blocks, self.computed, not self.prefix_cache
        )
        cached = self.pool.find_cached(wanted)
        if len(cached) * self.block_size > length:
            return CachedPrefix(len(cached) * self.block_size, cached, pending_length, pending_source)
        return CachedPrefix(
            length, self.block_tables[source, : self.blocks_for(length)], pending_length, pending_source
        )

    def blocks_needed(self, prefix: CachedPrefix, length: int) -> int:
        """The free blocks that a sequence of this length and prefix takes."""
        shared = prefix.blocks[: prefix.length // self.block_size]
        return self.blocks_for(length) - int(np.count_nonzero(self.pool.ref_counts[shared]))

    def allocate(self, seq_id: int, prefix: CachedPrefix) -> None:
        """Give a sequence blocks for all its tokens. Full blocks of the prefix are shared, and the rest is copied."""
        full, rest = divmod(prefix.length, self.block_size)
        self.pool.share(prefix.blocks[:full])
        self.block_tables[seq_id, :full] = prefix.blocks[:full]
        self.num_blocks[seq_id], self.computed[seq_id] = full, prefix.length
        self.grow(np.array([seq_id], np.int32), self.sequences.length[seq_id : seq_id + 1])
        if rest:
            first_slots = np.array([prefix.blocks[full], self.block_tables[seq_id, full]], np.int32) * self.block_size
            self._copies.append(first_slots + np.arange(rest, dtype=np.int32)[:, None])

    def grow(self, seq_ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Add blocks for so many tokens to each sequence in turn, while they last. Returns the tokens each can hold."""
        return self.pool.allocate(self.block_tables, self.num_blocks, seq_ids, lengths)

    def advance(self, seq_ids: np.ndarray, counts: np.ndarray, copies: np.ndarray | None = None) -> None:
        """So many more tokens are computed, once `copies` have put a tree's accepted nodes in order."""
        self.computed[seq_ids] += counts
        if copies is not None and len(copies):
            self._copies.append(copies)

    def rewind(self, seq_id: int, length: int) -> None:
        """The sequence's tokens from `length` on have changed. They must lie past any shared prefix."""
        self.computed[seq_id] = min(self.computed[seq_id], length)

    def release(self, seq_id: int) -> None:
        cacheable = self.computed[seq_id] if self.prefix_cache else 0
        blocks = self.block_tables[seq_id, : self.num_blocks[seq_id]]
        self.pool.release(blocks, self.sequences.tokens[seq_id, :cacheable])
        self.num_blocks[seq_id] = self.computed[seq_id] = 0

    def take_copies(self) -> np.ndarray:
        """The copies for the next step. They run in order and before it writes, so a freed block is still good."""
        copies, self._copies = self._copies, []
        return np.concatenate(copies) if copies else np.empty((0, 2), np.int32)
