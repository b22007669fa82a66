"""Sampling settings, translated into one model's tokens."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from pipeline.engine.sampling.grammar import GrammarCompiler
from pipeline.engine.sampling.params import SamplingParams, SamplingParamsError
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class CompiledParams:
    settings: SamplingParams
    ends: np.ndarray  # the tokens that end the output
    edits: tuple[Any, ...] | None  # the last arguments of `write_edits`, if any logit is ever changed
    grammar: Any  # a matcher at its start, or None


class ParamsCompiler:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._vocabulary, self._end_tokens = checkpoint.architecture.vocabulary, checkpoint.end_tokens
        self._grammars = GrammarCompiler(tokenizer, self._vocabulary, self._end_tokens)
        added = tokenizer.added_tokens_decoder.items()
        self._special = {token.content: index for index, token in added if token.special and index < self._vocabulary}
        self.compile = lru_cache(maxsize=256)(self._compile)

    def check(self, settings: SamplingParams) -> None:
        """Raise SamplingParamsError for settings that this model cannot follow."""
        self.compile(settings)

    def _compile(self, settings: SamplingParams) -> CompiledParams:
        biases = dict(settings.logit_bias)
        for key, tokens in (("stop_token_ids", settings.stop_token_ids), ("logit_bias", biases)):
            if max(tokens, default=0) >= self._vocabulary:
                raise SamplingParamsError(key, f"has the token {max(tokens)}, but ids end at {self._vocabulary - 1}.")
        # Special tokens are left out of the text, where a stop string could never meet them.
        named = [self._special[text] for text in settings.stop if text in self._special]
        ends = np.array([*settings.stop_token_ids, *named, *(() if settings.ignore_eos else self._end_tokens)], "i4")
        words = self._spellings(settings.bad_words)
        penalties = settings.repetition_penalty, settings.frequency_penalty, settings.presence_penalty
        edits = None
        if biases or words or settings.min_tokens or penalties != (1, 0, 0):
            edits = (
                np.array(list(biases), np.int32),
                np.array(list(biases.values()), np.float32),
                np.array([token for word in words for token in word], np.int32),
                np.cumsum([0, *map(len, words)], dtype=np.int32),
                ends,
                settings.min_tokens,
                *penalties,
            )
        return CompiledParams(settings, ends, edits, self._grammars.compile(settings))

    def _spellings(self, words: tuple[str, ...]) -> list[tuple[int, ...]]:
        """A word has other tokens at the start of a text than after a space."""
        spellings = set()
        for word in words:
            for text in (word.lstrip() or word, " " + (word.lstrip() or word)):
                spellings.add(tuple(self._tokenizer.encode(text, add_special_tokens=False)))
        return sorted(tokens for tokens in spellings if tokens and max(tokens) < self._vocabulary)
