"""Two drafters as one: each sequence takes, in each step, the draft that promises more."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from drafters.protocol import Drafter, Drafts, Ints, OutputCache

if TYPE_CHECKING:
    from torch import Tensor


def _promise(drafts: Drafts, min_prob: float) -> np.ndarray:
    """The tokens that each draft is expected to gain, less the price of their rows, which is `min_prob` for each."""
    drafted = np.arange(drafts.probs.shape[1]) < drafts.counts[:, None]
    return np.sum(drafts.probs - min_prob, axis=1, where=drafted & (drafts.probs > min_prob))


class BestOfDrafter(Drafter):
    """Both drafters hear of every token, and both are asked in every step. The first wins a tie."""

    def __init__(self, first: Drafter, second: Drafter) -> None:
        self._both = first, second
        self.wants_hidden = first.wants_hidden or second.wants_hidden

    @property
    def output_cache(self) -> OutputCache | None:
        first, second = self._both
        return first.output_cache or second.output_cache

    def start(self, seq_id: int, prompt: Ints, seed: int, params: Any) -> None:
        for drafter in self._both:
            drafter.start(seq_id, prompt, seed, params)

    def extend(self, seq_ids: Ints, starts: Ints, tokens: Ints, hidden: Tensor | None) -> None:
        for drafter in self._both:
            drafter.extend(seq_ids, starts, tokens, hidden)

    def finish(self, seq_id: int) -> None:
        for drafter in self._both:
            drafter.finish(seq_id)

    def propose(self, seq_ids: Ints, limits: Ints, min_prob: float) -> Drafts:
        first, second = (drafter.propose(seq_ids, limits, min_prob) for drafter in self._both)
        takes_second = _promise(second, min_prob) > _promise(first, min_prob)
        best = Drafts.empty(len(seq_ids), max(first.tokens.shape[1], second.tokens.shape[1]))
        for drafts, rows in ((first, ~takes_second), (second, takes_second)):
            width = drafts.tokens.shape[1]
            best.counts[rows] = drafts.counts[rows]
            best.tokens[rows, :width] = drafts.tokens[rows]
            best.parents[rows, :width] = drafts.parents[rows]
            best.probs[rows, :width] = drafts.probs[rows]
        return best
