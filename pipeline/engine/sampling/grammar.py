"""Constrained output through llguidance, which is imported only when a constraint is used."""

from __future__ import annotations

import json
from functools import cached_property
from importlib.metadata import version
from typing import Any

import numpy as np

from pipeline.engine.sampling.params import SamplingParams, SamplingParamsError
from pipeline.errors import RowError
from pipeline.model.tokenizer import Tokenizer

# Free whitespace lets a model pad until max_tokens. A schema's own "x-guidance" can allow it.
_JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def library_version() -> str:
    return f"llguidance {version('llguidance')}"


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: tuple[int, ...]) -> None:
        self._tokenizer, self._vocabulary, self._end_tokens = tokenizer, vocabulary, end_tokens

    @cached_property
    def _tokens(self) -> Any:
        from llguidance import LLTokenizer

        described = self._tokenizer.backend_tokenizer.to_str()
        return LLTokenizer(described, max(self._vocabulary, len(self._tokenizer)), list(self._end_tokens))

    def compile(self, params: SamplingParams) -> Any:
        """A matcher at the start of the constraint, to be copied and never advanced; or None."""
        key = params.constraint
        if key is None:
            return None
        if params.ignore_eos or not self._end_tokens:
            raise SamplingParamsError(key, "ends its output with an end token, so needs one, and ignore_eos=false.")
        from llguidance import LLMatcher, LLParserLimits

        try:
            if params.json_schema is not None:
                grammar = LLMatcher.grammar_from_json_schema(params.json_schema, defaults=_JSON_LAYOUT)
            elif params.regex is not None:
                grammar = LLMatcher.grammar_from_regex(params.regex)
            else:
                choices = (json.dumps(choice, ensure_ascii=False) for choice in params.choices or ())
                grammar = LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {' | '.join(choices)}")
            matcher = LLMatcher(self._tokens, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        except ValueError as error:
            raise SamplingParamsError(key, f"cannot be compiled: {_one_line(str(error))}") from None
        if matcher.is_error():
            raise SamplingParamsError(key, f"cannot be compiled: {_one_line(matcher.get_error())}")
        return matcher


def _one_line(message: str) -> str:
    return " ".join(message.split())[:400]


def _allows(mask: np.ndarray, token: int) -> bool:
    word, bit = divmod(token, 32)
    return bool((mask[word] >> bit) & 1)


class GrammarCursor:
    """Answers for any output of one sequence, drafted or real, by moving a matcher back and forth."""

    def __init__(self, start: Any) -> None:
        self._start = start
        self._matcher = start.deep_copy()
        self._consumed: list[int] = []

    def draft_masks(
        self, output: list[int], draft: np.ndarray, parents: np.ndarray, end_tokens: np.ndarray
    ) -> tuple[dict[int, np.ndarray], list[int]]:
        """The mask after each drafted token that the output can go on from, by node, and the nodes that are forbidden.

        Node -1 is the output's last token. If its mask fails, this raises RowError.
        """
        outputs, masks, forbidden = {-1: output}, {-1: self._mask(output)}, []
        for node, (token, parent) in enumerate(zip(draft.tolist(), parents.tolist(), strict=False)):
            if parent not in masks or not _allows(masks[parent], token):
                forbidden.append(node)
            elif token not in end_tokens:
                outputs[node] = [*outputs[parent], token]
                try:
                    masks[node] = self._mask(outputs[node])
                except RowError:  # if it is the right token, the failure comes again once it is the output's last
                    forbidden.append(node)
        return masks, forbidden

    def _mask(self, output: list[int]) -> np.ndarray:
        """The bits of the tokens that may follow. Raises RowError if the library reaches one of its limits."""
        self._seek(output)
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise RowError("constraint_failed", _one_line(self._matcher.get_error()))
        return np.frombuffer(bits, np.int32)

    def forced(self, output: list[int]) -> list[int]:
        """The tokens that must follow."""
        self._seek(output)
        return self._matcher.compute_ff_tokens()

    def _seek(self, output: list[int]) -> None:
        shared = min(len(output), len(self._consumed))
        while output[:shared] != self._consumed[:shared]:
            shared -= 1
        if shared < len(self._consumed):
            self._matcher.rollback(len(self._consumed) - shared)
        if self._matcher.is_error():  # a matcher never recovers from an error, which may have come from a draft
            self._matcher, shared = self._start.deep_copy(), 0
        self._matcher.consume_tokens(output[shared:])
        self._consumed = output
