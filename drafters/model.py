"""Drafts with a smaller model that has the target's tokenizer.

It samples with the target's own noise and sampling parameters. Where its distribution is close to the target's it
then picks the same token, at any temperature.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from drafters.protocol import Drafter, Drafts, Ints
from drafters.sampled_paths import NextTokens, PathSampler

if TYPE_CHECKING:
    from torch import Tensor


class DraftModel(Protocol):
    """A model with its own copy of each sequence. The engine provides it."""

    max_sequences: int
    context: int

    def open(self, seq_id: int, prompt: Ints, seed: int, params: Any) -> None: ...

    def close(self, seq_id: int) -> None: ...

    def replace_from(self, seq_id: int, position: int, tokens: Ints) -> None:
        """Make these the sequence's last tokens, from `position` on."""

    def sample(self, seq_ids: Ints) -> NextTokens:
        """Append one token to each, where it can."""


class ModelDrafter(Drafter):
    def __init__(self, model: DraftModel) -> None:
        self._model = model
        self._lengths: dict[int, int] = {}  # of the real tokens, for the sequences that fit the draft model's context
        self._unsent: dict[int, list[int]] = {}  # the last of them, which the model gets when it is next needed
        self._paths = PathSampler(model.max_sequences)

    def start(self, seq_id: int, prompt: Ints, seed: int, params: Any) -> None:
        if len(prompt) < self._model.context:
            self._model.open(seq_id, prompt, seed, params)
            self._lengths[seq_id], self._unsent[seq_id] = len(prompt), []

    def extend(self, seq_ids: Ints, starts: Ints, tokens: Ints, hidden: Tensor | None) -> None:
        self._paths.observe(seq_ids, starts, tokens)
        every, bounds = tokens.tolist(), starts.tolist()
        for seq_id, first, stop in zip(seq_ids.tolist(), bounds, bounds[1:], strict=False):
            if seq_id not in self._lengths:
                continue
            self._unsent[seq_id] += every[first:stop]
            self._lengths[seq_id] += stop - first
            if self._lengths[seq_id] >= self._model.context:
                self.finish(seq_id)

    def finish(self, seq_id: int) -> None:
        if seq_id in self._lengths:
            self._model.close(seq_id)
            del self._lengths[seq_id], self._unsent[seq_id]
            self._paths.forget(seq_id)

    def propose(self, seq_ids: Ints, limits: Ints, min_prob: float) -> Drafts:
        has_news = np.array([bool(self._unsent.get(seq_id)) for seq_id in seq_ids.tolist()], np.bool_)
        for seq_id in seq_ids[has_news].tolist():
            unsent = self._unsent[seq_id]
            self._model.replace_from(seq_id, self._lengths[seq_id] - len(unsent), np.array(unsent, np.int32))
            self._unsent[seq_id] = []
        return self._paths.propose(seq_ids, limits * has_news, min_prob, lambda live, _: self._model.sample(live))
