"""The one owner of what the KV cache holds: each slot's blocks, and how many of its tokens are in them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pipeline.engine.engine_config import MAX_DRAFT
from pipeline.engine.kv.block_pool import BlockPool
from pipeline.engine.sequences import Sequences
from reprise_kernels.compiling import compiled


class CachedPrefix(NamedTuple):
    """The start of a text whose keys and values exist already."""

    length: int
    blocks: np.ndarray  # the last is partly used if `length` is no multiple of the block size
    coming: int  # the length that will exist once the slot `source` has been through its prefill
    source: int


@compiled
def _best_donors(
    text: np.ndarray, tokens: np.ndarray, lengths: np.ndarray, held: np.ndarray, computed: np.ndarray, whole: bool
) -> tuple[int, int, int, int]:
    """The (length, slot) of the longest prefix that is computed, and of the longest that is known."""
    ready = donor = coming = source = 0
    for slot in range(len(tokens)):
        common, most = 0, min(len(text), lengths[slot]) if held[slot] else 0
        while common < most and tokens[slot, common] == text[common]:
            common += 1
        if whole and not common == len(text) == lengths[slot] - 1:
            continue
        if min(common, computed[slot]) > ready:
            ready, donor = min(common, computed[slot]), slot
        if common > coming:
            coming, source = common, slot
    return ready, donor, coming, source


class BlockManager:
    def __init__(self, sequences: Sequences, blocks: int, block_size: int, *, prefix_cache: bool) -> None:
        self.sequences, self.block_size, self.prefix_cache = sequences, block_size, prefix_cache
        self.pool = BlockPool(blocks, block_size)
        slots = len(sequences.length)
        self.blocks = np.zeros((slots, self.blocks_for(sequences.context + MAX_DRAFT)), np.int32)
        self.held = np.zeros(slots, np.int32)  # blocks
        self.computed = np.zeros(slots, np.int32)  # tokens
        self._copies: list[np.ndarray] = []

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def find(self, text: np.ndarray, *, prompts_only: bool = False) -> CachedPrefix:
        """The longest prefix in the cache or in a running sequence. The last token is left, to be sampled from.

        With the prefix cache off, only a sequence with the same prompt is shared, as a sample's children are.
        """
        sequences, wanted = self.sequences, text[:-1]
        lengths = sequences.prompt_length if prompts_only or not self.prefix_cache else sequences.length
        running = sequences.tokens, lengths, self.held, self.computed
        length, donor, coming, source = _best_donors(wanted, *running, not self.prefix_cache)
        blocks, stored = self.blocks[donor, : self.blocks_for(length)], self.pool.find(wanted)
        if len(stored) * self.block_size > length:
            length, blocks = len(stored) * self.block_size, stored
        return CachedPrefix(length, blocks, coming, source)

    def cost(self, prefix: CachedPrefix, length: int) -> int:
        """The free blocks that a text of this length and prefix takes."""
        shared = prefix.blocks[: prefix.length // self.block_size]
        return self.blocks_for(length) - int(np.count_nonzero(self.pool.holders[shared]))

    def open(self, slot: int, prefix: CachedPrefix) -> None:
        """Give the slot blocks for all its known tokens. Full blocks of the prefix are shared; the rest is copied."""
        whole, rest = divmod(prefix.length, self.block_size)
        self.pool.share(prefix.blocks[:whole])
        self.blocks[slot, :whole], self.held[slot], self.computed[slot] = prefix.blocks[:whole], whole, prefix.length
        self.grow(np.array([slot], np.int32), self.sequences.length[slot : slot + 1])
        if rest:
            firsts = np.array([prefix.blocks[whole], self.blocks[slot, whole]], np.int32) * self.block_size
            self._copies.append(firsts + np.arange(rest, dtype=np.int32)[:, None])

    def grow(self, slots: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Make room for so many tokens in each slot, in order, while blocks last. Returns the room of each."""
        return self.pool.fill(self.blocks, self.held, slots, lengths)

    def advance(self, slots: np.ndarray, counts: np.ndarray, moves: np.ndarray | None = None) -> None:
        """So many more tokens are in the cache, once the moves have put a tree's accepted nodes in their places."""
        self.computed[slots] += counts
        if moves is not None and len(moves):
            self._copies.append(moves)

    def rewind(self, slot: int, length: int) -> None:
        """The slot's tokens from `length` on have changed. They must lie past any shared prefix."""
        self.computed[slot] = min(self.computed[slot], length)

    def release(self, slot: int) -> None:
        computed = self.sequences.tokens[slot, : self.computed[slot] if self.prefix_cache else 0]
        self.pool.give_back(self.blocks[slot, : self.held[slot]], computed)
        self.held[slot] = self.computed[slot] = 0

    def take_copies(self) -> np.ndarray:
        """The copies for the next step. They run in order and before it writes, so a freed block is still good."""
        copies, self._copies = self._copies, []
        return np.concatenate(copies) if copies else np.empty((0, 2), np.int32)

    def check(self) -> None:
        """Assert the invariants that hold between steps."""
        self.pool.check()
        rows = [self.blocks[slot, :held] for slot, held in enumerate(self.held)]
        holders = np.bincount(np.concatenate(rows), minlength=self.pool.size)
        assert (holders == self.pool.holders).all(), "holders are miscounted"
        assert (self.computed <= np.minimum(self.held * self.block_size, self.sequences.length)).all()
        for row, computed in zip(rows, self.computed, strict=True):
            assert (holders[row[computed // self.block_size :]] == 1).all(), "a shared block is open to writes"
