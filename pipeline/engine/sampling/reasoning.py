"""Masks for a model that reasons: `thinking_budget` ends the reasoning, and a constraint waits for its end."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.engine.sampling.grammar import GrammarCursor
from pipeline.engine.sampling.masks import MaskCursor, with_tokens, without_tokens
from pipeline.model.response_format import Phase, ReasoningTokens, Tokens, ends_with


@dataclass(frozen=True)
class ReasoningParams:
    """What sampling parameters ask of the reasoning, in a model's tokens."""

    tokens: ReasoningTokens
    budget: int | None
    answer_header: tuple[int, ...]  # forced between the reasoning and a constrained answer
    model_end_tokens: tuple[int, ...]
    min_tokens: int  # 0 if the logit edits apply it
    vocabulary: int


class _State(NamedTuple):
    phase: Phase
    spent: int = 0  # tokens of reasoning in the output
    due: tuple[int, ...] = ()  # the tokens that are forced next
    exhausted: bool = False  # the reasoning has ended with no budget left, and must not begin again
    may_break_line: bool = False  # before the answer
    answer_start: int = 0  # the index in the output at which the constraint begins


class ReasoningCursor(MaskCursor):
    """Without a constraint, a budget that is not reached masks nothing."""

    def __init__(
        self, params: ReasoningParams, prompt: Tokens, answer: GrammarCursor | None, end_tokens: np.ndarray
    ) -> None:
        super().__init__(end_tokens)
        self._params, self._tokens, self._answer = params, params.tokens, answer
        self._budget = math.inf if params.budget is None else params.budget
        self._no_token = np.zeros(-(-params.vocabulary // 32), np.int32)
        self._first = _State(params.tokens.phase_after(prompt))
        if answer and params.tokens.harmony and self._first.phase is Phase.START:  # gpt-oss always reasons
            self._first = _State(Phase.REASONING, due=params.tokens.opening)
        self._output: list[int] = []
        self._state = self._first  # after `_output`

    def seek(self, output: list[int]) -> None:
        if output[: len(self._output)] != self._output:  # a draft model's output is rewound
            self._output, self._state = [], self._first
        self._state, self._output = self._state_after(output), output
        if self._answer:
            self._answer.seek(_answer_of(output, self._state))

    def mask(self, output: list[int]) -> np.ndarray | None:
        state, tokens = self._state_after(output), self._tokens
        if due := self._due(state):
            return with_tokens(self._no_token, due[:1])
        if self._answer is None:
            would_reopen = state.exhausted and ends_with(output, len(output), tokens.trigger[:-1])
            return without_tokens(~self._no_token, tokens.trigger[-1:]) if would_reopen else None
        if state.phase is Phase.REASONING:  # an output that ended here would have no answer
            too_short = len(output) < self._params.min_tokens
            return without_tokens(~self._no_token, self._end_tokens if too_short else self._params.model_end_tokens)
        answer = _answer_of(output, state)
        mask = self._answer.mask(answer, offset=len(output) - len(answer))
        if state.phase is Phase.START:
            return with_tokens(mask, tokens.opening[:1])
        return with_tokens(mask, tokens.line_breaks) if state.may_break_line else mask

    def forced(self, output: list[int]) -> list[int]:
        self.seek(output)
        state = self._state
        if due := self._due(state):
            return list(due)
        if self._answer and state.phase is Phase.ANSWER and not state.may_break_line:
            return self._answer.forced(_answer_of(output, state))
        return []

    def _due(self, state: _State) -> tuple[int, ...]:
        """The budget's last token is a line break: SmolLM3 reasons on past a closing tag within a line."""
        if state.due or state.phase is not Phase.REASONING:
            return state.due
        tokens, left = self._tokens, self._budget - state.spent
        if left <= 0:
            return (tokens.closing,)
        return (*tokens.before_closing, tokens.closing) if left == len(tokens.before_closing) else ()

    def _state_after(self, output: list[int]) -> _State:
        state = self._state
        advance = self._advance_constrained if self._answer else self._advance_free
        for length in range(len(self._output) + 1, len(output) + 1):
            if state.due:
                state = state._replace(due=state.due[1:])
            elif state.phase is Phase.REASONING and output[length - 1] != self._tokens.closing:
                state = state._replace(spent=state.spent + 1)
            else:
                state = advance(state, output, length)
        return state

    def _advance_free(self, state: _State, output: list[int], length: int) -> _State:
        """The state after `length` tokens, of which the last is the reasoning's end, or lies outside it."""
        tokens = self._tokens
        if state.phase is Phase.REASONING:
            return state._replace(phase=Phase.ANSWER, exhausted=state.spent >= self._budget)
        if (state.phase is Phase.START or tokens.harmony) and ends_with(output, length, tokens.trigger):
            rest_of_opening = len(tokens.opening) - len(tokens.trigger)  # which the budget does not pay for
            return state._replace(phase=Phase.REASONING, spent=state.spent - rest_of_opening)
        return state if output[length - 1] in tokens.line_breaks else state._replace(phase=Phase.ANSWER)

    def _advance_constrained(self, state: _State, output: list[int], length: int) -> _State:
        """As `_advance_free`. Here the reasoning can only come first, and only once."""
        tokens, token = self._tokens, output[length - 1]
        if state.phase is Phase.REASONING:
            header = self._params.answer_header
            return _State(Phase.ANSWER, due=header, may_break_line=not header, answer_start=length + len(header))
        if state.phase is Phase.START:
            opens = token == tokens.opening[0]
            return _State(Phase.REASONING, due=tokens.opening[1:]) if opens else _State(Phase.ANSWER)
        if state.may_break_line:
            return _State(Phase.ANSWER, answer_start=length if token in tokens.line_breaks else length - 1)
        return state


def _answer_of(output: list[int], state: _State) -> list[int]:
    return output[state.answer_start :] if state.phase is Phase.ANSWER else []
