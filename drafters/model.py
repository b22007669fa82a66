"""Drafts with a smaller model that has the target's tokenizer.

It samples with the target's own noise and settings. Where its distribution is close to the target's it then picks
the same token, at any temperature.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from drafters.protocol import Drafter, Drafts, Floats, Ints

if TYPE_CHECKING:
    from torch import Tensor

_BANDS = 10  # of the draft model's probability for its own token
_TRUST = 4.0  # the first estimate in a band counts as this many guesses


class Sampler(Protocol):
    """A model with a token sequence in each slot. The engine provides it."""

    context: int

    def open(self, slot: int, prompt: Ints, seed: int, settings: Any) -> None: ...

    def close(self, slot: int) -> None: ...

    def replace_from(self, slot: int, place: int, tokens: Ints) -> None:
        """Make these the sequence's last tokens, from `place` on."""

    def draw(self, slots: Ints) -> tuple[Ints, Floats]:
        """Append one token to each, and return them with their log-probabilities. A token is negative if it cannot."""

    def is_end(self, slot: int, token: int) -> bool: ...


class ModelDrafter(Drafter):
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._lengths: dict[int, int] = {}  # of the real tokens, for the sequences that fit the draft model's context
        self._untold: dict[int, list[int]] = {}  # the last of them, which the sampler gets when it is next needed
        self._guesses: dict[int, list[tuple[int, int]]] = {}  # the last draft, as (token, band)
        self._tries = np.full(_BANDS, _TRUST)
        self._hits = _TRUST * np.linspace(0.45, 0.95, _BANDS)

    def start(self, slot: int, prompt: Ints, seed: int, settings: Any) -> None:
        if len(prompt) < self._sampler.context:
            self._sampler.open(slot, prompt, seed, settings)
            self._lengths[slot], self._untold[slot] = len(prompt), []

    def extend(self, slots: Ints, starts: Ints, tokens: Ints, hidden: Tensor | None) -> None:
        every, bounds = tokens.tolist(), starts.tolist()
        for slot, first, stop in zip(slots.tolist(), bounds, bounds[1:], strict=False):
            if slot not in self._lengths:
                continue
            for real, (guess, band) in zip(every[first:stop], self._guesses.pop(slot, ()), strict=False):
                self._tries[band] += 1
                self._hits[band] += real == guess
            self._untold[slot] += every[first:stop]
            self._lengths[slot] += stop - first
            if self._lengths[slot] >= self._sampler.context:
                self.finish(slot)

    def finish(self, slot: int) -> None:
        if slot in self._lengths:
            self._sampler.close(slot)
            del self._lengths[slot], self._untold[slot]
            self._guesses.pop(slot, None)

    def propose(self, slots: Ints, limits: Ints, floor: float) -> Drafts:
        """One batched pass for each depth. A sequence drops out when a typical next token would be under the floor."""
        drafts = Drafts.empty(len(slots), int(limits.max()))
        drafts.parents[:] = np.arange(drafts.parents.shape[1]) - 1
        live = np.flatnonzero([bool(self._untold.get(slot)) for slot in slots.tolist()])
        for slot in slots[live].tolist():
            untold = self._untold[slot]
            self._sampler.replace_from(slot, self._lengths[slot] - len(untold), np.array(untold, np.int32))
            self._untold[slot], self._guesses[slot] = [], []
        chances, rates, typical = np.ones(len(slots)), self._hits / self._tries, self._hits.sum() / self._tries.sum()
        while len(live):
            tokens, logprobs = self._sampler.draw(slots[live])
            going = []
            for i, token, logprob in zip(live.tolist(), tokens.tolist(), logprobs.tolist(), strict=True):
                if token >= 0:
                    slot, depth = int(slots[i]), drafts.counts[i]
                    band = min(int(np.exp(logprob) * _BANDS), _BANDS - 1)
                    chances[i] *= rates[band]
                    drafts.tokens[i, depth], drafts.chances[i, depth], drafts.counts[i] = token, chances[i], depth + 1
                    self._guesses[slot].append((token, band))
                    promising = depth + 1 < limits[i] and chances[i] * typical >= floor
                    if promising and not self._sampler.is_end(slot, token):
                        going.append(i)
            live = np.array(going, np.int64)
        return drafts
