"""Constrained output through llguidance, which is imported only when a constraint is used."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cached_property, partial
from importlib.metadata import version
from time import perf_counter
from typing import Any

import numpy as np

from pipeline.engine.sampling.json_schema import explain, prepare_schema
from pipeline.engine.sampling.params import SamplingParams, SamplingParamsError
from pipeline.errors import RowError
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.tokenizer import Tokenizer
from pipeline.rules import Rules

# Free whitespace lets a model pad until max_tokens. A schema's own "x-guidance" can allow it.
_JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance counts this work after its caches, which drafts and other sequences fill. No outcome may depend on it.
_NO_WORK_LIMITS: Any = dict.fromkeys(
    ("max_items_in_row", "step_lexer_fuel", "step_max_items", "max_lexer_states"), 2**60
)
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
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self._checkpoint, self._tokenizer = checkpoint, tokenizer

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
        from llguidance import LLMatcher, LLParserLimits

        schema = params.json_schema
        if schema is not None and rules.rewrite_schemas:
            schema = prepare_schema(schema)
        limits = LLParserLimits(verbose_errors=False, **({} if rules.grammar_work_limits else _NO_WORK_LIMITS))
        try:
            if schema is not None:
                source = LLMatcher.grammar_from_json_schema(schema, defaults=_JSON_LAYOUT)
            elif params.regex is not None:
                source = LLMatcher.grammar_from_regex(params.regex)
            else:
                choices = (json.dumps(choice, ensure_ascii=False) for choice in params.choices or ())
                source = LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {' | '.join(choices)}")
            grammar = Grammar(partial(LLMatcher, self._vocabulary, source, log_level=0, limits=limits), rules)
        except ValueError as error:
            raise SamplingParamsError(key, f"cannot be compiled: {_one_line(str(error))}") from None
        if grammar.start.is_error():
            cause = _one_line(grammar.start.get_error())
            raise SamplingParamsError(key, f"cannot be compiled: {explain(cause) if rules.rewrite_schemas else cause}")
        return grammar


def _one_line(message: str) -> str:
    return " ".join(message.split())[:400]


def _allows(mask: np.ndarray, token: int) -> bool:
    word, bit = divmod(token, 32)
    return bool((mask[word] >> bit) & 1)


class GrammarCursor:
    """Answers for any output of one sequence, drafted or real.

    A draft gets a copy of the matcher. After llguidance's `rollback`, it may give the mask of the abandoned path.
    """

    def __init__(self, grammar: Grammar, min_tokens: int, end_tokens: np.ndarray) -> None:
        self._grammar, self._min_tokens, self._end_tokens = grammar, min_tokens, end_tokens.tolist()
        self._start: Any = None  # what the matcher is a copy of
        self._matcher: Any = None
        self._consumed: list[int] = []

    def draft_masks(
        self, output: list[int], draft: np.ndarray, parents: np.ndarray
    ) -> tuple[dict[int, np.ndarray], list[int]]:
        """The mask after each drafted token that the output can go on from, by node, and the nodes that are forbidden.

        Node -1 is the output's last token. If its mask fails, this raises RowError.
        """
        self._seek(output)
        outputs, masks, forbidden = {-1: output}, {-1: self._mask(output)}, []
        for node, (token, parent) in enumerate(zip(draft.tolist(), parents.tolist(), strict=False)):
            if parent not in masks or not _allows(masks[parent], token):
                forbidden.append(node)
            elif token not in self._end_tokens:
                outputs[node] = [*outputs[parent], token]
                try:
                    masks[node] = self._mask(outputs[node])
                except RowError:  # if it is the right token, the failure comes again once it is the output's last
                    forbidden.append(node)
        return masks, forbidden

    def forced(self, output: list[int]) -> list[int]:
        """The tokens that must follow."""
        self._seek(output)
        return self._matcher.compute_ff_tokens()

    def _mask(self, output: list[int]) -> np.ndarray:
        """`output` is the one that was sought last, and any drafted tokens."""
        matcher = self._matcher
        if drafted := output[len(self._consumed) :]:
            matcher = matcher.deep_copy()
            matcher.consume_tokens(drafted)
        mask = self._grammar.mask(matcher, len(output))
        return self._without_end_tokens(mask) if len(output) < self._min_tokens else mask

    def _without_end_tokens(self, mask: np.ndarray) -> np.ndarray:
        """They stay if nothing else is allowed: `min_tokens` cannot lengthen an answer that is complete."""
        others = mask.view(np.uint32).copy()
        for token in self._end_tokens:
            others[token // 32] &= ~np.uint32(1 << token % 32)
        return others.view(np.int32) if others.any() else mask

    def _seek(self, output: list[int]) -> None:
        self._grammar.bound_memory()
        rewound = output[: len(self._consumed)] != self._consumed  # as a draft model's output is
        if rewound or self._start is not self._grammar.start:
            self._start = self._grammar.start
            self._matcher, self._consumed = self._start.deep_copy(), []
        self._matcher.consume_tokens(output[len(self._consumed) :])
        self._consumed = output
