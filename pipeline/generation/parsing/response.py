"""What a parser reads, and what it gives."""

from __future__ import annotations

from typing import NamedTuple

from pipeline.engine.detokenizer import Detokenizer, TextDecoder
from pipeline.engine.request import Completion
from pipeline.engine.sampling.params import SamplingParams
from pipeline.generation.parsing.tool_calls import ToolCall


class ParsedResponse(NamedTuple):
    reasoning: str | None  # None if there is none
    answer: str
    tool_calls: list[ToolCall] | None  # None if a call is malformed. All of them then stay in the answer.


class Output:
    """The tokens that a completion's text came from: without its end token, and up to its stop string."""

    def __init__(
        self, decoder: TextDecoder, last_prompt_token: int, completion: Completion, params: SamplingParams
    ) -> None:
        self._decoder, self._keep_special = decoder, params.keep_special_tokens
        self.tokens = completion.token_ids[:-1] if completion.finish_reason == "stop" else completion.token_ids[:]
        self._tail = ""  # the text's end, if a stop string began within the token after these
        if params.stop:
            decode = Detokenizer(decoder, last_prompt_token, params).decode
            while self.tokens and not completion.text.startswith(decode(self.tokens)):
                self.tokens.pop()
            self._tail = completion.text[len(decode(self.tokens)) :]

    def text(self, start: int, end: int | None = None, *, keep_special: bool = False) -> str:
        """Of some of the tokens. It has special tokens if the completion's text has them, or if they are asked for."""
        text = self._decoder.decode(self.tokens[start:end], keep_special or self._keep_special)
        return text + self._tail if end in (None, len(self.tokens)) else text
