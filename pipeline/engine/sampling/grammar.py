"""Constrained output through llguidance, which is imported only when a constraint is used."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cached_property, partial
from importlib.metadata import version
from time import perf_counter
from typing import Any

import numpy as np

from pipeline.engine.sampling.call_grammar import call_grammar
from pipeline.engine.sampling.json_schema import JSON_LAYOUT, explain, prepare_schema
from pipeline.engine.sampling.masks import MaskCursor, without_tokens
from pipeline.engine.sampling.params import SamplingParams, SamplingParamsError
from pipeline.errors import RowError
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.response_format import ResponseFormat
from pipeline.model.tokenizer import Tokenizer
from pipeline.rules import Rules

# Near llguidance's own limit of a grammar's size, which it takes seconds to find in a larger one.
MAX_CHOICES = 100_000
MAX_CONSTRAINT_CHARS = 1 << 20
# llguidance counts this work after its caches, which drafts and other sequences fill. No outcome may depend on it.
_NO_WORK_LIMITS: Any = dict.fromkeys(
    ("max_items_in_row", "step_lexer_fuel", "step_max_items", "max_lexer_states"), 2**60
)
_MESSAGE_CHARS = 400
_RENEW_AFTER_S = 2.0  # of computing masks, in which the lexer's cache can grow by about 100 MB


def library_version() -> str:
    return f"llguidance {version('llguidance')}"


class Grammar:
    """A compiled constraint. All copies of `start` share one lexer, and its cache."""

    def __init__(self, new_matcher: Callable[[], Any], rules: Rules) -> None:
        self.start = new_matcher()  # to be copied, and never advanced
        self._new_matcher, self._limited = new_matcher, rules.grammar_work_limits
        self._seconds = 0.0

    def mask(self, matcher: Any, index: int) -> np.ndarray:
        """The bits of the tokens that may follow, as output token `index`. Raises RowError if there are none."""
        began = perf_counter()
        bits = matcher.compute_bitmask()
        self._seconds += perf_counter() - began
        if not matcher.is_error():
            return np.frombuffer(bits, np.int32)
        if self._limited:
            raise RowError("constraint_failed", _one_line(matcher.get_error()))
        raise RowError("constraint_failed", f"the model's tokens cannot go on with it at output token {index}.")

    def bound_memory(self) -> None:
        """Start over with an empty cache now and then. This changes no mask."""
        if self._seconds > _RENEW_AFTER_S and not self._limited:
            self.start, self._seconds = self._new_matcher(), 0.0


class GrammarCompiler:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, format: ResponseFormat) -> None:
        self._checkpoint, self._tokenizer, self._format = checkpoint, tokenizer, format

    @cached_property
    def _vocabulary(self) -> Any:
        from pipeline.engine.sampling.grammar_vocabulary import grammar_vocabulary

        return grammar_vocabulary(self._checkpoint, self._tokenizer)

    def compile(self, params: SamplingParams) -> Grammar | None:
        key, rules = params.constraint, self._checkpoint.rules
        if key is None:
            return None
        if params.ignore_eos or not self._checkpoint.end_tokens:
            raise SamplingParamsError(key, "ends its output with an end token, so needs one, and ignore_eos=false.")
        if not rules.grammar_work_limits:
            _check_size(key, getattr(params, key))
        from llguidance import LLMatcher, LLParserLimits

        schema = params.json_schema
        if schema is not None and rules.rewrite_schemas:
            schema = prepare_schema(schema)
        calls = params.required_call and call_grammar(params.required_call, self._format)
        limits = LLParserLimits(verbose_errors=False, **({} if rules.grammar_work_limits else _NO_WORK_LIMITS))
        try:
            if schema is not None:
                source = LLMatcher.grammar_from_json_schema(schema, defaults=JSON_LAYOUT)
            elif calls:
                source = LLMatcher.grammar_from_lark(calls)
            elif params.regex is not None:
                source = LLMatcher.grammar_from_regex(params.regex)
            else:
                choices = (json.dumps(choice, ensure_ascii=False) for choice in params.choices or ())
                source = LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {' | '.join(choices)}")
            grammar = Grammar(partial(LLMatcher, self._vocabulary, source, log_level=0, limits=limits), rules)
        except ValueError as error:
            cause = _one_line(str(error))
        else:
            if not grammar.start.is_error():
                return grammar
            message = grammar.start.get_error()
            if rules.rewrite_schemas and len(message) > _MESSAGE_CHARS:  # a long regex is quoted before its fault
                message = message.partition("\nerror: ")[2] or message
            cause = _one_line(message)
        raise SamplingParamsError(key, f"cannot be compiled: {explain(cause) if rules.rewrite_schemas else cause}")


def _check_size(key: str, constraint: str | tuple[str, ...]) -> None:
    texts = [constraint] if isinstance(constraint, str) else constraint
    if len(texts) > MAX_CHOICES:
        raise SamplingParamsError(key, f"has over {MAX_CHOICES:,} items. Keep fewer, or use a regex.")
    if sum(map(len, texts)) > MAX_CONSTRAINT_CHARS:
        raise SamplingParamsError(key, f"has over {MAX_CONSTRAINT_CHARS:,} characters. Shorten it.")


def _one_line(message: str) -> str:
    return " ".join(message.split())[:_MESSAGE_CHARS]


class GrammarCursor(MaskCursor):
    """A draft gets a copy of the matcher. After llguidance's `rollback`, it may give the mask of the abandoned path."""

    def __init__(self, grammar: Grammar, min_tokens: int, end_tokens: np.ndarray) -> None:
        super().__init__(end_tokens)
        self._grammar, self._min_tokens = grammar, min_tokens
        self._start: Any = None  # what the matcher is a copy of
        self._matcher: Any = None
        self._consumed: list[int] = []

    def seek(self, output: list[int]) -> None:
        self._grammar.bound_memory()
        rewound = output[: len(self._consumed)] != self._consumed  # as a draft model's output is
        if rewound or self._start is not self._grammar.start:
            self._start = self._grammar.start
            self._matcher, self._consumed = self._start.deep_copy(), []
        self._matcher.consume_tokens(output[len(self._consumed) :])
        self._consumed = output

    def mask(self, output: list[int], offset: int = 0) -> np.ndarray:
        """`offset` counts the sequence's output tokens that came before the constraint began."""
        matcher, index = self._matcher, offset + len(output)
        if drafted := output[len(self._consumed) :]:
            matcher = matcher.deep_copy()
            matcher.consume_tokens(drafted)
        mask = self._grammar.mask(matcher, index)
        if index >= self._min_tokens:
            return mask
        others = without_tokens(mask, self._end_tokens)
        return others if others.any() else mask  # `min_tokens` cannot lengthen an answer that is complete

    def forced(self, output: list[int]) -> list[int]:
        self.seek(output)
        return self._matcher.compute_ff_tokens()
