"""Drafts that a model samples token by token, and how likely each token is to be accepted."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drafters.calls import MAX_LIMIT
from drafters.protocol import Drafts, Floats, Ints

_BINS = 10  # of the model's probability for its own token
_PRIOR_TOKENS = 4.0  # the first estimate in a bin counts as this many tokens


class NextTokens(NamedTuple):
    """One for each sequence that was asked."""

    tokens: Ints  # negative where there is none
    logprobs: Floats
    ends: NDArray[np.bool_]  # whether the token ends its sequence


# From S seq_ids and the tokens [S, depth] that have been drafted for them so far.
SampleNext = Callable[[Ints, Ints], NextTokens]


class PathSampler:
    """Learns the acceptance rate by the model's probability for its token, as hits over tries in each bin."""

    def __init__(self, max_sequences: int) -> None:
        self._tries = np.full(_BINS, _PRIOR_TOKENS)
        self._hits = _PRIOR_TOKENS * np.linspace(0.45, 0.95, _BINS)
        # Each sequence's last draft, until its real tokens are known:
        self._counts = np.zeros(max_sequences, np.int32)
        self._tokens = np.zeros((max_sequences, MAX_LIMIT), np.int32)
        self._bins = np.zeros((max_sequences, MAX_LIMIT), np.int8)

    def propose(self, seq_ids: Ints, limits: Ints, min_prob: float, sample: SampleNext) -> Drafts:
        """One batched pass for each depth. A sequence drops out when a typical next token would be too unlikely."""
        drafts = Drafts.empty(len(seq_ids), int(limits.max()))
        drafts.parents[:] = np.arange(drafts.parents.shape[1]) - 1
        rates, mean_rate = self._hits / self._tries, self._hits.sum() / self._tries.sum()
        live, depth = np.flatnonzero(limits), 0
        while len(live):
            sampled = sample(seq_ids[live], drafts.tokens[live, :depth])
            found = sampled.tokens >= 0
            live, tokens, ends = live[found], sampled.tokens[found], sampled.ends[found]
            bins = np.minimum(np.exp(sampled.logprobs[found]) * _BINS, _BINS - 1).astype(np.int8)
            probs = rates[bins] * (drafts.probs[live, depth - 1] if depth else 1)
            drafts.tokens[live, depth], drafts.probs[live, depth] = tokens, probs
            self._tokens[seq_ids[live], depth], self._bins[seq_ids[live], depth] = tokens, bins
            drafts.counts[live] = depth = depth + 1
            live = live[(depth < limits[live]) & (probs * mean_rate >= min_prob) & ~ends]
        self._counts[seq_ids] = drafts.counts
        return drafts

    def observe(self, seq_ids: Ints, starts: Ints, tokens: Ints) -> None:
        """Compare the last drafts with the real tokens, which are as in `Drafter.extend`, up to each first miss."""
        comparable = np.minimum(self._counts[seq_ids], np.diff(starts))
        live, depth = np.flatnonzero(comparable), 0
        while len(live):
            bins = self._bins[seq_ids[live], depth]
            right = self._tokens[seq_ids[live], depth] == tokens[starts[live] + depth]
            self._tries += np.bincount(bins, minlength=_BINS)
            self._hits += np.bincount(bins[right], minlength=_BINS)
            depth += 1
            live = live[right & (depth < comparable[live])]
        self._counts[seq_ids] = 0

    def forget(self, seq_id: int) -> None:
        """Its sequence has ended."""
        self._counts[seq_id] = 0
