"""The sequences in flight, as columns with one entry for each slot, so that a step needs no Python loop."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pipeline.engine.sampling.compiled_params import CompiledParams
from pipeline.engine.sampling.grammar import GrammarCursor

_SKEW = 80  # rows a power of two apart would all compete for the same few cache sets
_COLDEST = 1e-30  # keeps a positive temperature, and its inverse, normal in float32


class Sequences:
    def __init__(self, slots: int, context: int, vocabulary: int) -> None:
        self.context, self.vocabulary = context, vocabulary
        self.tokens = np.zeros((slots, context + _SKEW), np.int32)  # the prompt, then the output
        self.length = np.zeros(slots, np.int32)
        self.prompt_length = np.zeros(slots, np.int32)
        self.max_length = np.zeros(slots, np.int32)
        self.ends = np.full((slots, 1), -1, np.int32)  # end tokens, after any padding; widened as needed
        self.seeds = np.zeros(slots, np.int64)
        self.temperature = np.zeros(slots, np.float32)
        self.top_k = np.zeros(slots, np.int32)
        self.top_p = np.zeros(slots, np.float32)
        self.min_p = np.zeros(slots, np.float32)
        self.logprobs = np.zeros(slots, np.int32)
        # Only the slots that use these settings are here, and only they cost any Python in a step.
        self.edits: dict[int, tuple[object, ...]] = {}
        self.grammars: dict[int, GrammarCursor] = {}

    def open(self, slot: int, prompt: Sequence[int] | np.ndarray, seed: int, rules: CompiledParams) -> None:
        settings = rules.settings
        self.tokens[slot, : len(prompt)] = prompt
        self.length[slot] = self.prompt_length[slot] = len(prompt)
        self.max_length[slot] = min(len(prompt) + settings.max_tokens, self.context)
        if (spare := self.ends.shape[1] - len(rules.ends)) < 0:
            self.ends, spare = np.pad(self.ends, ((0, 0), (-spare, 0)), constant_values=-1), 0
        self.ends[slot, :spare], self.ends[slot, spare:] = -1, rules.ends
        self.seeds[slot] = seed
        self.temperature[slot] = settings.temperature and max(settings.temperature, _COLDEST)
        self.top_k[slot], self.top_p[slot], self.min_p[slot] = settings.top_k, settings.top_p, settings.min_p
        self.logprobs[slot] = -1 if settings.logprobs is None else settings.logprobs
        if rules.edits is not None:
            self.edits[slot] = rules.edits
        if rules.grammar is not None:
            self.grammars[slot] = GrammarCursor(rules.grammar)

    def close(self, slot: int) -> None:
        self.edits.pop(slot, None)
        self.grammars.pop(slot, None)

    def known(self, slot: int) -> np.ndarray:
        return self.tokens[slot, : self.length[slot]]

    def output(self, slot: int) -> list[int]:
        return self.tokens[slot, self.prompt_length[slot] : self.length[slot]].tolist()

    def is_end(self, slot: int, token: int) -> bool:
        return token in self.ends[slot]
