"""How a model marks its reasoning and writes its tool calls, as its tokenizer and its chat template show."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from pipeline.model.tokenizer import Tokenizer

Tokens = Sequence[int] | np.ndarray


class CallSyntax(Enum):
    """The names are those of vLLM's tool parsers."""

    HERMES = auto()  # <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>: Qwen2.5, Qwen3, SmolLM3
    QWEN3_XML = auto()  # <tool_call><function=f><parameter=a>1</parameter></function></tool_call>: Qwen3.5
    LLAMA3_JSON = auto()  # {"name": "f", "parameters": {"a": 1}}
    MISTRAL_LIST = auto()  # [TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]
    MISTRAL_ARGS = auto()  # [TOOL_CALLS]f[ARGS]{"a": 1}
    GEMMA4 = auto()  # <|tool_call>call:f{a:1}<tool_call|>
    HARMONY = auto()  # <|channel|>commentary to=functions.f<|message|>{"a": 1}: gpt-oss


# The first syntax whose texts are all in the chat template is the model's.
_IN_THE_TEMPLATE = {
    CallSyntax.HARMONY: ("<|channel|>", "<|message|>"),
    CallSyntax.GEMMA4: ("<|tool_call>call:",),
    CallSyntax.QWEN3_XML: ("<tool_call>", "<function=", "<parameter="),
    CallSyntax.HERMES: ("<tool_call>",),
    CallSyntax.MISTRAL_ARGS: ("[TOOL_CALLS]", "[ARGS]"),
    CallSyntax.MISTRAL_LIST: ("[TOOL_CALLS]",),
    CallSyntax.LLAMA3_JSON: ("<|start_header_id|>", '"parameters": '),
}


class _ReasoningTags(NamedTuple):
    """`first` and `closing` are added tokens of a model that has these tags."""

    first: str
    closing: str
    channel: str = ""  # follows `first`, which may also begin something else
    rest: str = ""  # of the opening
    closes_on_new_line: bool = False


_HARMONY_TAGS = _ReasoningTags("<|channel|>", "<|end|>", channel="analysis", rest="<|message|>")
_OTHER_TAGS = (
    _ReasoningTags("<think>", "</think>", closes_on_new_line=True),
    _ReasoningTags("[THINK]", "[/THINK]"),
    _ReasoningTags("<|channel>", "<channel|>", rest="thought\n", closes_on_new_line=True),
)


class Phase(Enum):
    """Where in its response a model is."""

    START = auto()  # it may reason, or answer at once
    REASONING = auto()
    ANSWER = auto()


@dataclass(frozen=True)
class ReasoningTokens:
    opening: tuple[int, ...]
    trigger: tuple[int, ...]  # the start of the opening, after which it is certain that reasoning follows
    closing: int
    before_closing: tuple[int, ...]  # the line break that the model writes there, if any
    line_breaks: frozenset[int]  # they may stand before the reasoning, and between it and the answer
    special: frozenset[int]
    harmony: bool  # the response is a series of messages, any of which may be reasoning

    def phase_after(self, prompt: Tokens) -> Phase:
        """A chat template may open the reasoning itself, or close it to turn it off.

        Only the last tag counts, and only if no other special token has begun a new message since.
        """
        for position in reversed(range(len(prompt))):
            token = int(prompt[position])
            if token == self.closing:
                return Phase.ANSWER
            if self.harmony and token == self.opening[-1]:  # it ends the header of every channel's message
                return Phase.REASONING if ends_with(prompt, position + 1, self.opening) else Phase.ANSWER
            if not self.harmony and token == self.opening[0]:
                return Phase.REASONING
            if token in self.special:
                break
        return Phase.START


class ResponseFormat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self.added = {token.content: index for index, token in added}
        self.special = {token.content: index for index, token in added if token.special}
        try:
            self.template = str(tokenizer.get_chat_template(tools=[]))
        except ValueError:
            self.template = ""
        matching = (syntax for syntax, texts in _IN_THE_TEMPLATE.items() if all(t in self.template for t in texts))
        self.calls = next(matching, None)  # None if the syntax is not known
        self.reasoning = self._reasoning_tokens()  # None if the model has no tags that we know

    def encode(self, text: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False))

    def _reasoning_tokens(self) -> ReasoningTokens | None:
        harmony = self.calls is CallSyntax.HARMONY
        for tags in [_HARMONY_TAGS] if harmony else _OTHER_TAGS:
            if tags.first in self.added and tags.closing in self.added:
                line_breaks = (self.encode(text) for text in ("\n", "\n\n"))
                return ReasoningTokens(
                    opening=self.encode(tags.first + tags.channel + tags.rest),
                    trigger=self.encode(tags.first + tags.channel),
                    closing=self.added[tags.closing],
                    before_closing=self.encode("\n")[-1:] if tags.closes_on_new_line else (),
                    line_breaks=frozenset(tokens[-1] for tokens in line_breaks if tokens),
                    special=frozenset(self.special.values()),
                    harmony=harmony,
                )
        return None


def ends_with(tokens: Tokens, length: int, suffix: tuple[int, ...]) -> bool:
    """Whether the first `length` tokens end with these."""
    return length >= len(suffix) and tuple(tokens[length - len(suffix) : length]) == suffix
