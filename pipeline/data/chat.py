"""From messages to the text and the tokens that the model sees.

The Jinja environment gives a template what transformers' gives it, apart from the clock and randomness, which that
one offers no way to take out.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import ext, meta, nodes, parser, sandbox

from pipeline.data.sample import Message
from pipeline.errors import RowError, UsageError
from pipeline.model.tokenizer import Tokenizer

log = logging.getLogger(__name__)

FIXED_DATE = "2024-07-26"  # the one that Llama 3's templates fall back on


class Prompt(NamedTuple):
    text: str
    tokens: list[int]


class Renderer:
    """`template_args` are the template's variables; `now`, an ISO date, is also what its `strftime_now` formats."""

    def __init__(self, tokenizer: Tokenizer, template_args: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._arguments = template_args
        try:
            now = datetime.fromisoformat(str(template_args.get("now", FIXED_DATE)))
        except ValueError:
            raise UsageError(
                f"model.template_args.now must be a date such as {FIXED_DATE}, not {template_args['now']!r}."
            ) from None
        if "messages" in template_args:
            raise UsageError("model.template_args cannot set `messages`: they come from the dataset.")
        self._variables = {
            "tools": None,
            "documents": None,
            "add_generation_prompt": True,
            "strftime_now": (now if now.tzinfo else now.replace(tzinfo=UTC)).strftime,
            **tokenizer.special_tokens_map,
            **template_args,
        }

    def check_template(self) -> None:
        """Raise UsageError if the model has no template that compiles, and warn of arguments that it never reads."""
        _ = self._template
        read = meta.find_undeclared_variables(_environment().parse(self._source))
        for name in self._arguments:
            if name not in read and not (name == "now" and "strftime_now" in read):
                log.warning("model.template_args.%s has no effect: this model's chat template never reads it.", name)

    def chat(self, messages: Sequence[Message]) -> Prompt:
        text = self.chat_text(messages)
        return Prompt(text, self.encode(text, chat=True))

    def chat_text(self, messages: Sequence[Message]) -> str:
        template = self._template
        try:
            return template.render(self._variables, messages=messages)
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way on a row's values
            raise RowError("bad_chat", f"the model's chat template refused the messages: {error}") from None

    def raw(self, text: str) -> Prompt:
        return Prompt(text, self.encode(text, chat=False))

    def encode(self, text: str, *, chat: bool) -> list[int]:
        """The tokens of a stored prompt. A template writes its own start token, and so may a raw prompt."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RowError("bad_prompt", "the prompt holds half of a surrogate pair, which is not text.") from None
        start = self._tokenizer.bos_token
        bare = chat or bool(start and text.startswith(start))
        return list(self._tokenizer.encode(text, add_special_tokens=not bare, verbose=False))

    @cached_property
    def _source(self) -> str:
        try:
            return str(self._tokenizer.get_chat_template())
        except ValueError:
            raise UsageError(
                "The model has no chat template. Choose an instruct model, or set dataset.chat=false to continue "
                "the prompts as they are."
            ) from None

    @cached_property
    def _template(self) -> jinja2.Template:
        try:
            return _environment().from_string(self._source)
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"The model's chat template is broken at line {error.lineno}: {error.message}") from None


class _GenerationTag(ext.Extension):
    """Templates mark the assistant's words with this tag for training. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _environment() -> jinja2.Environment:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
    )
    environment.filters.update(tojson=_to_json, random=environment.filters["first"])
    environment.globals["raise_exception"] = _refuse
    del environment.globals["lipsum"]
    return environment
