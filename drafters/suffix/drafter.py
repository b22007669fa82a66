"""The suffix drafter's calls."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from drafters.calls import MAX_LIMIT, as_ints, as_limits, as_tokens
from drafters.history import DEPTH, Histories
from drafters.protocol import Drafter, Drafts, Ints, OutputCache
from drafters.suffix.cache import MAX_TOKENS, Cache
from drafters.suffix.growth import DraftShape, grow
from drafters.suffix.inbox import Inbox
from drafters.suffix.shared_ngrams import Ngrams
from drafters.suffix.updates import Outbox, Updates
from drafters.suffix.vote_weights import WEIGHTS
from drafters.suffix.votes import VoteBuffers


class SuffixDrafter(Drafter, OutputCache):
    """Drafts from a sequence's own prompt and output, and from a cache of the latest `max_tokens` output tokens.

    It matches suffixes of up to `max_depth` tokens. A draft has at most `length_factor` tokens for each token of the
    longest match, and none with a probability under `min_prob`. One thread at a time may call it.
    """

    def __init__(
        self,
        max_sequences: int,
        *,
        max_tokens: int,
        tree: bool,
        max_depth: int = DEPTH,
        length_factor: float = math.inf,
        min_prob: float = 0.0,
    ) -> None:
        for name, value, low, high in (
            ("max_tokens", max_tokens, 0, MAX_TOKENS),
            ("max_depth", max_depth, 1, DEPTH),
            ("length_factor", length_factor, 0, math.inf),
            ("min_prob", min_prob, 0, 1),
        ):
            if not low <= value <= high:
                raise ValueError(f"{name} must be from {low:,} to {high:,}, not {value}.")
        self.histories = Histories(max_sequences)
        # The cache's streams: one for each seq_id, then one for `add`, and then those of other workers.
        self.cache = Cache(max_sequences + 1, max_tokens, max_depth)
        self._add_stream = np.array([max_sequences], np.int32)
        self._inbox = Inbox(self.cache, max_sequences + 1)
        self._outbox = Outbox(self.histories)
        self._buffers = VoteBuffers.of(WEIGHTS, MAX_LIMIT)
        self._shape = DraftShape(bool(tree), float(length_factor), float(min_prob))

    @property
    def output_cache(self) -> OutputCache:
        return self

    def start(self, seq_id: int, prompt: Ints, seed: int, params: Any) -> None:
        self.histories.start(seq_id, prompt)
        self.cache.open(seq_id)
        self._outbox.start(seq_id)

    def extend(self, seq_ids: Ints, starts: Ints, tokens: Ints, hidden: object = None) -> None:
        seq_ids, starts, tokens = as_ints("seq_ids", seq_ids), as_ints("starts", starts), as_ints("tokens", tokens)
        self.histories.extend(seq_ids, starts, tokens)
        self.cache.append(seq_ids, starts, tokens, own=True)

    def finish(self, seq_id: int) -> None:
        self.histories.require(seq_id)
        self._outbox.finish(seq_id)
        self.histories.finish(seq_id)

    def propose(self, seq_ids: Ints, limits: Ints, min_prob: float) -> Drafts:
        seq_ids = self.histories.running(seq_ids)
        limits, width = as_limits(limits, len(seq_ids), min_prob)
        drafts = Drafts.empty(len(seq_ids), width)
        shape = DraftShape(self._shape.tree, self._shape.length_factor, max(self._shape.min_prob, float(min_prob)))
        grow(self.cache.index, self.cache.store, self.histories.records, self._buffers, seq_ids, limits, shape, drafts)
        return drafts

    def add(self, tokens: ArrayLike) -> None:
        output = as_tokens("An output", tokens)
        self.cache.open(self._add_stream[0])
        self.cache.append(self._add_stream, np.array([0, len(output)], np.int32), output, own=False)

    @property
    def cached_tokens(self) -> int:
        return int(self.cache.state["tokens"])

    @property
    def memory_bytes(self) -> int:
        return self.cache.memory_bytes + self.histories.memory_bytes + self._outbox.memory_bytes

    def start_publishing(self) -> None:
        self._outbox.publishing = True

    def drain(self) -> Updates:
        return self._outbox.drain()

    def ingest(self, source: int, updates: Updates, *, gap: bool = False) -> None:
        self._inbox.ingest(source, updates, gap)

    def ingest_summary(self, summary: Ngrams) -> None:
        self.cache.add_ngrams(summary.words())

    def snapshot(self, max_tokens: int) -> Updates:
        if max_tokens < 0:
            raise ValueError(f"max_tokens must be 0 or more, not {max_tokens}.")
        return self.cache.snapshot(min(max_tokens, MAX_TOKENS))
