"""gpt-oss's response is a series of messages. Each has a header, which names its channel and perhaps a recipient."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from pipeline.generation.parsing.response import Output, ParsedResponse
from pipeline.generation.parsing.tool_calls import MalformedCallError, harmony_call
from pipeline.model.response_format import Phase, ResponseFormat

_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_HEADER_IN_THE_PROMPT = {Phase.REASONING: "<|channel|>analysis", Phase.ANSWER: "<|channel|>final"}


class _Message(NamedTuple):
    header: str
    start: int  # this and the next two are indices of tokens
    body_start: int | None  # None if the output ends within the header
    end: int


def parse_harmony(output: Output, phase: Phase, format: ResponseFormat, *, strip: bool) -> ParsedResponse:
    thoughts, answers, calls, well_formed = [], [], [], True
    as_written = []  # the answers and the calls, for a response with a malformed call
    for header, start, body_start, end in _messages(output, phase, format):
        body = "" if body_start is None else output.text(body_start, end)
        if recipient := re.search(r"\bto=([^\s<]*)", header):
            as_written.append(output.text(start, end))
            try:
                calls.append(harmony_call(recipient[1], body))
            except MalformedCallError:
                well_formed = False
        elif "<|channel|>analysis" in header:
            thoughts.append(body.strip())
        else:
            if body_start is None and "<|" not in header:  # plain text, as after a raw prompt
                body = output.text(start, end)
            answers.append(body.strip() if strip else body)
            as_written.append(answers[-1])
    answer = "\n".join(filter(None, answers if well_formed else as_written))
    return ParsedResponse("\n".join(filter(None, thoughts)) or None, answer, calls if well_formed else None)


def _messages(output: Output, phase: Phase, format: ResponseFormat) -> Iterator[_Message]:
    tokens, separator = output.tokens, format.added.get("<|message|>")
    end_tokens = {format.added.get(name) for name in _ENDS}
    start = 0
    for end in [*(i for i, token in enumerate(tokens) if token in end_tokens), len(tokens)]:
        if start == 0 and phase is not Phase.START:
            yield _Message(_HEADER_IN_THE_PROMPT[phase], 0, 0, end)
        elif separator in tokens[start:end]:
            header_end = tokens.index(separator, start)
            yield _Message(output.text(start, header_end, keep_special=True), start, header_end + 1, end)
        else:
            yield _Message(output.text(start, end, keep_special=True), start, None, end)
        start = end + 1
