"""The one owner of what the KV cache holds: each slot's blocks, and how many of its tokens are in them."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

from pipeline.engine.blocks import BlockPool, block_names
from pipeline.engine.config import MAX_DRAFT
from pipeline.engine.sequences import Sequences
from reprise_kernels.compiling import compiled


class Prefix(NamedTuple):
    """The start of a text whose keys and values exist already."""

    length: int
    blocks: list[int]  # the last is partly used if `length` is no multiple of the block size
    coming: int  # the length that will exist once the slot `source` has been through its prefill
    source: int


@compiled
def _common_lengths(text: np.ndarray, tokens: np.ndarray, lengths: np.ndarray, held: np.ndarray) -> np.ndarray:
    common = np.zeros(len(tokens), np.int32)
    for slot in range(len(tokens)):
        most = min(len(text), lengths[slot]) if held[slot] else 0
        while common[slot] < most and tokens[slot, common[slot]] == text[common[slot]]:
            common[slot] += 1
    return common


class Ledger:
    def __init__(self, sequences: Sequences, blocks: int, block_size: int, *, prefix_cache: bool) -> None:
        self.sequences, self.block_size, self.prefix_cache = sequences, block_size, prefix_cache
        self.pool = BlockPool(blocks)
        slots = len(sequences.length)
        self.blocks = np.zeros((slots, self.blocks_for(sequences.context + MAX_DRAFT)), np.int32)
        self.held = np.zeros(slots, np.int32)  # blocks
        self.computed = np.zeros(slots, np.int32)  # tokens
        self._copies: list[np.ndarray] = []

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def find(self, text: np.ndarray, *, prompts_only: bool = False) -> Prefix:
        """The longest prefix in the cache or in a running sequence. The last token is left, to be sampled from.

        With the prefix cache off, only a sequence with the same prompt is shared, as a sample's children are.
        """
        sequences, wanted = self.sequences, text[:-1]
        lengths = sequences.prompt_length if prompts_only else sequences.length
        common = _common_lengths(wanted, sequences.tokens, lengths, self.held)
        if not self.prefix_cache:
            common *= (common == len(wanted)) & (sequences.prompt_length == len(text))
        ready = np.minimum(common, self.computed)
        donor, source = ready.argmax(), int(common.argmax())
        length = int(ready[donor])
        blocks = self.blocks[donor, : self.blocks_for(length)].tolist()
        if len(wanted) // self.block_size > length // self.block_size:
            stored = self.pool.find(block_names(wanted, self.block_size))
            if len(stored) * self.block_size > length:
                length, blocks = len(stored) * self.block_size, stored
        return Prefix(length, blocks, int(common[source]), source)

    def cost(self, prefix: Prefix, length: int) -> int:
        """The free blocks that a text of this length and prefix takes."""
        shared = prefix.blocks[: prefix.length // self.block_size]
        return self.blocks_for(length) - sum(self.pool.holders[block] > 0 for block in shared)

    def open(self, slot: int, prefix: Prefix) -> None:
        """Give the slot blocks for all its known tokens. Full blocks of the prefix are shared; the rest is copied."""
        whole, rest = divmod(prefix.length, self.block_size)
        for block in prefix.blocks[:whole]:
            self.pool.share(block)
        fresh = [self.pool.take() for _ in range(self.blocks_for(int(self.sequences.length[slot])) - whole)]
        self.held[slot], self.computed[slot] = whole + len(fresh), prefix.length
        self.blocks[slot, : self.held[slot]] = prefix.blocks[:whole] + fresh
        if rest:
            firsts = np.array([prefix.blocks[whole], fresh[0]], np.int32) * self.block_size
            self._copies.append(firsts + np.arange(rest, dtype=np.int32)[:, None])

    def grow(self, slots: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Make room for so many tokens in each slot, in order, while blocks last. Returns the room of each."""
        missing = -(-lengths // self.block_size) - self.held[slots]
        short = np.flatnonzero(missing > 0)
        for slot, count in zip(slots[short].tolist(), missing[short].tolist(), strict=True):
            for _ in range(min(count, self.pool.free)):
                self.blocks[slot, self.held[slot]] = self.pool.take()
                self.held[slot] += 1
        return self.held[slots] * self.block_size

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
        names = list(block_names(computed, self.block_size))
        # Last first, so that a cached prefix is evicted from its end.
        for index, block in reversed(list(enumerate(self.blocks[slot, : self.held[slot]].tolist()))):
            self.pool.give_back(block, names[index] if index < len(names) else None)
        self.held[slot] = self.computed[slot] = 0

    def take_copies(self) -> np.ndarray:
        """The copies for the next step. They run in order and before it writes, so a freed block is still good."""
        copies, self._copies = self._copies, []
        return np.concatenate(copies) if copies else np.empty((0, 2), np.int32)

    def check(self) -> None:
        """Assert the invariants that hold between steps."""
        self.pool.check()
        rows = [self.blocks[slot, :held].tolist() for slot, held in enumerate(self.held)]
        holders = Counter(block for row in rows for block in row)
        assert [holders[block] for block in range(self.pool.size)] == self.pool.holders, "holders are miscounted"
        assert (self.computed <= np.minimum(self.held * self.block_size, self.sequences.length)).all()
        for row, computed in zip(rows, self.computed, strict=True):
            assert all(holders[block] == 1 for block in row[computed // self.block_size :]), "a shared block is open"
