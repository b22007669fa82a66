"""The suffix drafter's calls."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from drafters.calls import MAX_LIMIT, as_ints, as_limits, as_tokens
from drafters.history import DEPTH, Histories
from drafters.protocol import Drafter, Drafts, Ints, OutputCache
from drafters.suffix import integrity
from drafters.suffix.cache import MAX_TOKENS, Cache
from drafters.suffix.growth import Shape, grow
from drafters.suffix.inbox import Inbox
from drafters.suffix.updates import Outbox, Updates
from drafters.suffix.vote_weights import WEIGHTS
from drafters.suffix.votes import Ballot


class SuffixDrafter(Drafter, OutputCache):
    """Drafts from a sequence's own prompt and output, and from a cache of the latest `max_tokens` output tokens.

    It matches suffixes of up to `max_depth` tokens. A draft has at most `length_factor` tokens for each token of the
    longest match, and none with a chance under `min_chance`. One thread at a time may call it.
    """

    def __init__(
        self,
        slots: int,
        *,
        max_tokens: int,
        tree: bool,
        max_depth: int = DEPTH,
        length_factor: float = math.inf,
        min_chance: float = 0.0,
    ) -> None:
        for name, value, low, high in (
            ("max_tokens", max_tokens, 0, MAX_TOKENS),
            ("max_depth", max_depth, 1, DEPTH),
            ("length_factor", length_factor, 0, math.inf),
            ("min_chance", min_chance, 0, 1),
        ):
            if not low <= value <= high:
                raise ValueError(f"{name} must be from {low:,} to {high:,}, not {value}.")
        self.histories = Histories(slots)
        self.cache = Cache(slots + 1, max_tokens, max_depth)
        self._whole = np.array([slots], np.int32)  # the stream through which whole outputs go in
        self._inbox = Inbox(self.cache, slots + 1)
        self._outbox = Outbox(self.histories)
        self._ballot = Ballot.of(WEIGHTS, MAX_LIMIT)
        self._shape = Shape(bool(tree), float(length_factor), float(min_chance))

    @property
    def output_cache(self) -> OutputCache:
        return self

    def start(self, slot: int, prompt: Ints, seed: int, settings: Any) -> None:
        self.histories.start(slot, prompt)
        self.cache.open(slot)
        self._outbox.start(slot)

    def extend(self, slots: Ints, starts: Ints, tokens: Ints, hidden: object = None) -> None:
        batch = as_ints("slots", slots), as_ints("starts", starts), as_ints("tokens", tokens)
        self.histories.extend(*batch)
        self.cache.append(*batch, own=True)

    def finish(self, slot: int) -> None:
        self.histories.require(slot)
        self._outbox.finish(slot)
        self.histories.finish(slot)

    def propose(self, slots: Ints, limits: Ints, floor: float) -> Drafts:
        slots = self.histories.running(slots)
        limits, width = as_limits(limits, len(slots), floor)
        drafts = Drafts.empty(len(slots), width)
        shape = Shape(self._shape.tree, self._shape.length_factor, max(self._shape.floor, float(floor)))
        grow(self.cache.index, self.cache.store, self.histories.records, self._ballot, slots, limits, shape, drafts)
        return drafts

    def add(self, tokens: ArrayLike) -> None:
        output = as_tokens("An output", tokens)
        self.cache.open(self._whole[0])
        self.cache.append(self._whole, np.array([0, len(output)], np.int32), output, own=False)

    @property
    def cached_tokens(self) -> int:
        return int(self.cache.state["tokens"])

    @property
    def memory_bytes(self) -> int:
        return self.cache.memory_bytes + self.histories.memory_bytes + self._outbox.memory_bytes

    def check(self) -> None:
        """Raise AssertionError unless the cache's index agrees with its text. For tests: it recounts everything."""
        integrity.check(self.cache)

    def start_publishing(self) -> None:
        self._outbox.publishing = True

    def drain(self) -> Updates:
        return self._outbox.drain()

    def ingest(self, source: int, updates: Updates, *, gap: bool = False) -> None:
        self._inbox.ingest(source, updates, gap)

    def snapshot(self, max_tokens: int) -> Updates:
        if max_tokens < 0:
            raise ValueError(f"max_tokens must be 0 or more, not {max_tokens}.")
        return self.cache.snapshot(min(max_tokens, MAX_TOKENS))
