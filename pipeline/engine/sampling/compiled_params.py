"""Sampling parameters, translated into one model's tokens. The driver checks them too, so this needs no numba."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pipeline.engine.sampling.grammar import Grammar, GrammarCompiler, GrammarCursor
from pipeline.engine.sampling.masks import MaskCursor
from pipeline.engine.sampling.params import SamplingParams, SamplingParamsError
from pipeline.engine.sampling.reasoning import ReasoningCursor, ReasoningParams
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.response_format import ResponseFormat, Tokens
from pipeline.model.tokenizer import Tokenizer


class EditParams(NamedTuple):
    """The sampling parameters that edit logits, in a model's tokens."""

    bias_tokens: np.ndarray
    bias_values: np.ndarray
    bad_word_tokens: np.ndarray  # of all the words, end to end
    bad_word_starts: np.ndarray  # [words + 1]
    end_tokens: np.ndarray
    min_tokens: int
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float


@dataclass(frozen=True, eq=False)
class CompiledParams:
    params: SamplingParams
    end_tokens: np.ndarray
    edits: EditParams | None  # None if no logit is ever changed
    grammar: Grammar | None
    grammar_min_tokens: int  # `min_tokens`, if the grammar's masks apply it in place of the edits
    reasoning: ReasoningParams | None  # None if no mask depends on where the reasoning ends

    def cursor(self, prompt: Tokens) -> MaskCursor | None:
        """The source of one sequence's masks, if it needs any."""
        answer = GrammarCursor(self.grammar, self.grammar_min_tokens, self.end_tokens) if self.grammar else None
        return ReasoningCursor(self.reasoning, prompt, answer, self.end_tokens) if self.reasoning else answer


class ParamsCompiler:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self.rules, self._tokenizer = checkpoint.rules, tokenizer
        self._vocabulary, self._end_tokens = checkpoint.architecture.vocabulary, checkpoint.end_tokens
        self._format = ResponseFormat(tokenizer)
        self._grammars = GrammarCompiler(checkpoint, tokenizer, self._format)
        self._special = {name: token for name, token in self._format.special.items() if token < self._vocabulary}
        self.compile = lru_cache(maxsize=256)(self._compile)

    def check(self, params: SamplingParams) -> None:
        """Raise SamplingParamsError for parameters that this model cannot follow."""
        self.compile(params)

    def _compile(self, params: SamplingParams) -> CompiledParams:
        biases = dict(params.logit_bias)
        for key, tokens in (("stop_token_ids", params.stop_token_ids), ("logit_bias", biases)):
            if max(tokens, default=0) >= self._vocabulary:
                raise SamplingParamsError(key, f"has the token {max(tokens)}, but ids end at {self._vocabulary - 1}.")
        # Special tokens are left out of the text, where a stop string could never meet them.
        end_tokens = [*params.stop_token_ids, *(self._special[text] for text in params.stop if text in self._special)]
        if not params.ignore_eos:
            end_tokens += self._end_tokens
        words = self._spellings(params.bad_words)
        grammar = self._grammars.compile(params)
        grammar_min_tokens = params.min_tokens if grammar and self.rules.min_tokens_yields_to_grammar else 0
        edits = EditParams(
            bias_tokens=np.array(list(biases), np.int32),
            bias_values=np.array(list(biases.values()), np.float32),
            bad_word_tokens=np.array([token for word in words for token in word], np.int32),
            bad_word_starts=np.cumsum([0, *map(len, words)], dtype=np.int32),
            end_tokens=np.array(end_tokens, np.int32),
            min_tokens=params.min_tokens - grammar_min_tokens,
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
        )
        penalised = params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        edited = biases or words or edits.min_tokens or penalised
        reasoning = self._reasoning(params, grammar_min_tokens)
        return CompiledParams(
            params, edits.end_tokens, edits if edited else None, grammar, grammar_min_tokens, reasoning
        )

    def _reasoning(self, params: SamplingParams, min_tokens: int) -> ReasoningParams | None:
        tokens, budget = self._format.reasoning, params.thinking_budget
        if tokens is None or max(*tokens.opening, tokens.closing) >= self._vocabulary:
            if budget is None:
                return None
            raise SamplingParamsError(
                "thinking_budget",
                "needs a model that marks its reasoning with tokens such as <think>, and this one has none. "
                "Drop the key, and use max_tokens.",
            )
        if budget is None and not params.constrains_only_the_answer:
            return None
        header = ""
        if tokens.harmony:  # a call's grammar names its own channel
            header = "<|start|>assistant" + ("" if params.required_call else "<|channel|>final<|message|>")
        return ReasoningParams(
            tokens, budget, self._format.encode(header), self._end_tokens, min_tokens, self._vocabulary
        )

    def _spellings(self, words: tuple[str, ...]) -> list[tuple[int, ...]]:
        """A word has other tokens at the start of a text than after a space."""
        spellings = set()
        for word in words:
            for text in (word.lstrip() or word, " " + (word.lstrip() or word)):
                spellings.add(tuple(self._tokenizer.encode(text, add_special_tokens=False)))
        return sorted(tokens for tokens in spellings if tokens and max(tokens) < self._vocabulary)
