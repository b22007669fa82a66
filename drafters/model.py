"""Drafts with a smaller model that has the target's tokenizer.

It samples with the target's own noise and sampling parameters. Where its distribution is close to the target's it
then picks the same token, at any temperature.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from drafters.protocol import Drafter, Drafts, Floats, Ints

if TYPE_CHECKING:
    from torch import Tensor

_BINS = 10  # of the draft model's probability for its own token
_PRIOR_TOKENS = 4.0  # the first estimate in a bin counts as this many tokens


class DraftModel(Protocol):
    """A model with its own copy of each sequence. The engine provides it."""

    context: int

    def open(self, seq_id: int, prompt: Ints, seed: int, params: Any) -> None: ...

    def close(self, seq_id: int) -> None: ...

    def replace_from(self, seq_id: int, position: int, tokens: Ints) -> None:
        """Make these the sequence's last tokens, from `position` on."""

    def sample(self, seq_ids: Ints) -> tuple[Ints, Floats]:
        """Append one token to each, and return them with their log-probabilities. A token is negative if it cannot."""

    def is_end(self, seq_id: int, token: int) -> bool: ...


class ModelDrafter(Drafter):
    def __init__(self, model: DraftModel) -> None:
        self._model = model
        self._lengths: dict[int, int] = {}  # of the real tokens, for the sequences that fit the draft model's context
        self._unsent: dict[int, list[int]] = {}  # the last of them, which the model gets when it is next needed
        self._guesses: dict[int, list[tuple[int, int]]] = {}  # the last draft, as (token, bin)
        # The acceptance rate in each bin is learned, as hits over tries.
        self._tries = np.full(_BINS, _PRIOR_TOKENS)
        self._hits = _PRIOR_TOKENS * np.linspace(0.45, 0.95, _BINS)

    def start(self, seq_id: int, prompt: Ints, seed: int, params: Any) -> None:
        if len(prompt) < self._model.context:
            self._model.open(seq_id, prompt, seed, params)
            self._lengths[seq_id], self._unsent[seq_id] = len(prompt), []

    def extend(self, seq_ids: Ints, starts: Ints, tokens: Ints, hidden: Tensor | None) -> None:
        every, bounds = tokens.tolist(), starts.tolist()
        for seq_id, first, stop in zip(seq_ids.tolist(), bounds, bounds[1:], strict=False):
            if seq_id not in self._lengths:
                continue
            for real, (guess, bin_) in zip(every[first:stop], self._guesses.pop(seq_id, ()), strict=False):
                self._tries[bin_] += 1
                self._hits[bin_] += real == guess
            self._unsent[seq_id] += every[first:stop]
            self._lengths[seq_id] += stop - first
            if self._lengths[seq_id] >= self._model.context:
                self.finish(seq_id)

    def finish(self, seq_id: int) -> None:
        if seq_id in self._lengths:
            self._model.close(seq_id)
            del self._lengths[seq_id], self._unsent[seq_id]
            self._guesses.pop(seq_id, None)

    def propose(self, seq_ids: Ints, limits: Ints, min_prob: float) -> Drafts:
        """One batched pass for each depth. A sequence drops out when a typical next token would be too unlikely."""
        drafts = Drafts.empty(len(seq_ids), int(limits.max()))
        drafts.parents[:] = np.arange(drafts.parents.shape[1]) - 1
        live = np.flatnonzero([bool(self._unsent.get(seq_id)) for seq_id in seq_ids.tolist()])
        for seq_id in seq_ids[live].tolist():
            unsent = self._unsent[seq_id]
            self._model.replace_from(seq_id, self._lengths[seq_id] - len(unsent), np.array(unsent, np.int32))
            self._unsent[seq_id], self._guesses[seq_id] = [], []
        rates, mean_rate = self._hits / self._tries, self._hits.sum() / self._tries.sum()
        probs = np.ones(len(seq_ids))
        while len(live):
            tokens, logprobs = self._model.sample(seq_ids[live])
            going = []
            for i, token, logprob in zip(live.tolist(), tokens.tolist(), logprobs.tolist(), strict=True):
                if token < 0:
                    continue
                seq_id, depth = int(seq_ids[i]), drafts.counts[i]
                bin_ = min(int(np.exp(logprob) * _BINS), _BINS - 1)
                probs[i] *= rates[bin_]
                drafts.tokens[i, depth], drafts.probs[i, depth] = token, probs[i]
                drafts.counts[i] += 1
                self._guesses[seq_id].append((token, bin_))
                promising = depth + 1 < limits[i] and probs[i] * mean_rate >= min_prob
                if promising and not self._model.is_end(seq_id, token):
                    going.append(i)
            live = np.array(going, np.int64)
        return drafts
