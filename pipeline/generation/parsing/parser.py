"""Splits a completion, in the format of the model that made it.

Reasoning is found by its tokens, as the sampler finds it, so a tag that is only spelled out ends nothing.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from functools import cached_property
from itertools import takewhile
from typing import Any

from pipeline.data.chat import Prompt
from pipeline.data.messages import REASONING_FIELDS
from pipeline.data.sample import Sample
from pipeline.engine.detokenizer import TextDecoder
from pipeline.engine.request import Completion
from pipeline.engine.sampling.params import SamplingParams
from pipeline.engine.sampling.tool_schema import ToolSchema
from pipeline.generation.parsing.harmony import parse_harmony
from pipeline.generation.parsing.response import Output, ParsedResponse
from pipeline.generation.parsing.tool_calls import MalformedCallError, Tools, split_calls, tool_call
from pipeline.model.response_format import CallSyntax, Phase, ResponseFormat, ends_with
from pipeline.model.tokenizer import Tokenizer
from pipeline.rules import CURRENT_RULES, Rules


class ResponseParser:
    """`template_args` are the job's, whose `tools` hold for a chat without its own."""

    def __init__(self, tokenizer: Tokenizer, template_args: Mapping[str, Any], rules: Rules = CURRENT_RULES) -> None:
        self._tokenizer, self._template_args, self._rules = tokenizer, template_args, rules
        self._format = ResponseFormat(tokenizer)
        self._response_template = None if self._format.calls else tokenizer.response_template
        self._special_names = re.compile("|".join(map(re.escape, self._format.special)) or "(?!)")

    @property
    def reads_calls(self) -> bool:
        return bool(self._format.calls or self._response_template)

    @property
    def reads_reasoning(self) -> bool:
        return bool(self._format.reasoning or self._response_template)

    @cached_property
    def _decoder(self) -> TextDecoder:
        return TextDecoder(self._tokenizer, self._rules)

    def parse(self, sample: Sample, prompt: Prompt, completion: Completion, params: SamplingParams) -> ParsedResponse:
        """Of a completion without an error. An answer under a schema, a regex or choices is given as it is."""
        tags = self._format.reasoning
        phase = tags.phase_after(prompt.tokens) if tags else Phase.START
        parsed = self._parse(sample, prompt, phase, completion, params)
        if not sample.continue_final:
            return parsed
        # The white space that joins the output to the begun message is kept.
        joint = completion.text.removesuffix(completion.text.lstrip())
        if phase is Phase.REASONING:
            return parsed._replace(reasoning=parsed.reasoning and joint + parsed.reasoning)
        if parsed.reasoning is None and parsed.answer:
            return parsed._replace(answer=joint + parsed.answer.lstrip())
        return parsed

    def _parse(
        self, sample: Sample, prompt: Prompt, phase: Phase, completion: Completion, params: SamplingParams
    ) -> ParsedResponse:
        is_literal = params.constraint not in (None, "required_call")
        if is_literal and not (self._format.reasoning and params.constrains_only_the_answer):
            return ParsedResponse(None, completion.text, [])
        output = Output(self._decoder, prompt.tokens[-1], completion, params)
        tools = sample.template_args.get("tools", self._template_args.get("tools"))
        if params.required_call:
            tools = json.loads(params.required_call)["tools"]
        if self._response_template and not is_literal:
            return self._parse_by_template(prompt, output, tools)
        if self._format.calls is CallSyntax.HARMONY:
            return parse_harmony(output, phase, self._format, strip=not is_literal)
        reasoning, answer_start = self._split_reasoning(output, phase, constrained=params.constraint is not None)
        if answer_start is None:
            return ParsedResponse(reasoning, "", [])
        if is_literal:
            return ParsedResponse(reasoning, output.text(answer_start) if answer_start else completion.text, [])
        return self._split_calls(reasoning, output, answer_start, _by_name(tools), params)

    def _split_reasoning(self, output: Output, phase: Phase, *, constrained: bool) -> tuple[str | None, int | None]:
        """The reasoning, and the index of the answer's first token. That is None if the reasoning never ends."""
        tags, tokens, start = self._format.reasoning, output.tokens, 0
        if tags is None or phase is Phase.ANSWER:
            return None, 0
        if phase is Phase.START:
            if not constrained:
                start = len(list(takewhile(tags.line_breaks.__contains__, tokens)))
            if not ends_with(tokens, start + len(tags.trigger), tags.trigger):
                return None, 0
            for expected in tags.opening:  # a model may leave out the rest of it
                if tokens[start : start + 1] != [expected]:
                    break
                start += 1
        if tags.closing not in tokens[start:]:
            return output.text(start).strip() or None, None
        end = tokens.index(tags.closing, start)
        breaks_line = end + 1 < len(tokens) and tokens[end + 1] in tags.line_breaks
        return output.text(start, end).strip() or None, end + 1 + breaks_line

    def _split_calls(
        self, reasoning: str | None, output: Output, start: int, tools: Tools, params: SamplingParams
    ) -> ParsedResponse:
        answer, syntax = output.text(start).strip(), self._format.calls
        if syntax is None:
            return ParsedResponse(reasoning, answer, [])
        try:
            around, calls = split_calls(output.text(start, keep_special=True), syntax, tools)
        except MalformedCallError:
            return ParsedResponse(reasoning, answer, None)
        if calls:
            answer = (around if params.keep_special_tokens else self._special_names.sub("", around)).strip()
        return ParsedResponse(reasoning, answer, calls)

    def _parse_by_template(self, prompt: Prompt, output: Output, tools: Any) -> ParsedResponse:
        """For another format, which the checkpoint's tokenizer describes to transformers' response parser."""
        from transformers.utils.chat_parsing import parse_response

        text = output.text(0, keep_special=True)
        try:
            message = parse_response(text, self._response_template, prefix=prompt.text, tools=tools)
            functions = [call.get("function", call) for call in message.get("tool_calls", [])]
            calls = [tool_call(function["name"], function.get("arguments", {})) for function in functions]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return ParsedResponse(None, output.text(0).strip(), None)
        reasoning = next(filter(None, map(message.get, REASONING_FIELDS)), None)
        return ParsedResponse(reasoning and str(reasoning), str(message.get("content", "")).strip(), calls)


def _by_name(tools: Any) -> Tools:
    """Those that are well formed. A chat template may take others too."""
    listed = tools if isinstance(tools, list) else []
    functions = (tool.get("function", tool) for tool in listed if isinstance(tool, dict))
    return {
        str(function.get("name")): ToolSchema(function.get("parameters") or {})
        for function in functions
        if isinstance(function, dict)
    }
