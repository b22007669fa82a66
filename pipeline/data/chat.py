"""From messages to the text and the tokens that the model sees.

The Jinja environment gives a template what transformers' gives it, apart from the clock and randomness, which that
one offers no way to take out.
"""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import ext, meta, nodes, parser, sandbox

from pipeline.data.messages import REASONING_FIELDS, for_template
from pipeline.data.sample import Message, Sample
from pipeline.data.special_tokens import MARKER, SpecialTokenSplitter
from pipeline.errors import RowError, UsageError
from pipeline.model.tokenizer import Tokenizer
from pipeline.rules import CURRENT_RULES, Rules

log = logging.getLogger(__name__)

FIXED_DATE = "2024-07-26"  # the one that Llama 3's templates fall back on
_SHOWN_TO_THE_MODEL = (("tool_calls",), REASONING_FIELDS)  # fields of a message, each with all its names
_PLAIN = Sample("")
_TRIAL_TEXT = "A trial message"
_PIECE_CHARS = 1 << 15  # a long prompt's tokens are first counted in pieces of this size
_TOKENS_PER_CUT = 64  # far more than a cut between two pieces adds to that count
_USUAL_CHARS_PER_TOKEN = 4
_LARGEST_ID = 2**31 - 1
_CUT = "\ufdd1"  # a noncharacter, which shows where a begun message ends in what the template writes


class Prompt(NamedTuple):
    text: str
    tokens: list[int]


class _Template(NamedTuple):
    source: str
    compiled: jinja2.Template


class Renderer:
    """`template_args` are the template's variables; `now`, an ISO date, is also what its `strftime_now` formats.

    With the model's `context`, a prompt that is far too long is refused before all of it is encoded.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template_args: Mapping[str, Any],
        rules: Rules = CURRENT_RULES,
        context: int | None = None,
    ) -> None:
        self.splitter = SpecialTokenSplitter(tokenizer)
        self._tokenizer = tokenizer
        self._rules = rules
        self._context = context if rules.refuse_long_prompts_early else None
        self._templates: dict[bool, _Template] = {}  # by whether the chat has tools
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

    def check_template(self, row_args: Collection[str] = (), message_fields: Collection[str] = ()) -> None:
        """Raise UsageError if the model has no template that compiles, and warn of what it is given but never reads."""
        source = self._template([*self._arguments, *row_args]).source
        read = meta.find_undeclared_variables(_environment().parse(source))
        for name in self._arguments:
            if name not in read and not (name == "now" and "strftime_now" in read):
                log.warning("model.template_args.%s has no effect: this model's chat template never reads it.", name)
        unread = sorted(set(row_args) - read)
        for names in _SHOWN_TO_THE_MODEL:
            if not re.search(rf"""[.'"]({"|".join(names)})\b""", source):  # as an attribute or a key
                unread += [name for name in names if name in message_fields]
        if unread:
            listed = ", ".join(f"{name!r:.60}" for name in unread)
            log.warning("The prompts leave out the rows' %s, which this model's chat template never reads.", listed)

    def warn_of_dropped_roles(self, roles: Collection[str], row_args: Collection[str]) -> None:
        """Many templates pass over a message whose role they do not know. A trial chat shows that."""
        trial = Sample("", template_args={"tools": []} if "tools" in row_args else {})
        question, dropped = {"role": "user", "content": "Hi"}, []
        for role in sorted(set(roles) - {"user", "assistant"}):
            message = {"role": role, "content": _TRIAL_TEXT}
            with suppress(RowError):  # a template that refuses a role says so in each such row
                chat = [message, question] if role == "system" else [question, message]
                if _TRIAL_TEXT not in self.chat_text(chat, trial):
                    dropped.append(f"{role!r:.60}")
        if dropped:
            log.warning(
                "The prompts leave out the messages of the role %s, which this model's chat template passes over. "
                "Give them a role that it knows.",
                " and ".join(dropped),
            )

    def first_prompt(self, sample: Sample) -> Prompt:
        text = self.first_text(sample)
        return Prompt(text, self.encode(text, sample))

    def first_text(self, sample: Sample) -> str:
        if sample.token_ids is not None:
            return self.decode(sample.token_ids)
        if sample.text is None:
            return self.chat_text(sample.turns[0], sample)
        return self.marked(sample.text, sample)

    def marked(self, text: str, sample: Sample) -> str:
        """A row's raw text, as it is encoded."""
        return str(self.splitter.marked(text)) if sample.split_special_tokens else text

    def decode(self, token_ids: list[int]) -> str:
        """With its special tokens. The engine checks the ids, as a model may have more than its tokenizer."""
        return self._tokenizer.decode([token for token in token_ids if 0 <= token <= _LARGEST_ID])

    def chat(self, messages: Sequence[Message], sample: Sample = _PLAIN) -> Prompt:
        """`sample` is the row that the messages belong to."""
        text = self.chat_text(messages, sample)
        return Prompt(text, self.encode(text, sample))

    def chat_text(self, messages: Sequence[Message], sample: Sample = _PLAIN) -> str:
        if sample.continue_final:
            return self._continued_text(messages, sample)
        return self._render(messages, sample, sample.template_args)

    def _continued_text(self, messages: Sequence[Message], sample: Sample) -> str:
        """The chat up to the end of its last message's text. A message that has only reasoning ends with that."""
        *earlier, last = messages
        reasoning_fields = [name for name in REASONING_FIELDS if isinstance(last.get(name), str) and last[name]]
        fields = reasoning_fields if reasoning_fields and not last["content"] else ["content"]
        # The space tells whether the template strips the message. If it does, so must the prompt.
        marked = last | {name: f"{last[name]}{_CUT} " for name in fields}
        row_args = sample.template_args | {"add_generation_prompt": False}
        text, cut, rest = self._render([*earlier, marked], sample, row_args).rpartition(_CUT)
        if not cut:
            raise RowError(
                "bad_chat",
                f"the model's chat template leaves out the last message's `{fields[0]}`, so it cannot be continued. "
                "Write the start of the answer, with its tags, into `content`.",
            )
        return text if rest.startswith(" ") else text.rstrip()

    def _render(self, messages: Sequence[Message], sample: Sample, row_args: dict[str, Any]) -> str:
        template = self._template([*self._arguments, *row_args]).compiled
        if self._rules.whole_chats:
            messages = for_template(messages)
        if sample.split_special_tokens:
            messages, row_args = self.splitter.marked([list(messages), row_args])
        try:
            return template.render(self._variables | row_args, messages=messages)
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way on a row's values
            raise RowError("bad_chat", f"the model's chat template refused the messages: {error}") from None

    def encode(self, text: str, sample: Sample) -> list[int]:
        """The tokens of a stored prompt."""
        if sample.token_ids is not None:  # their text may encode otherwise
            return sample.token_ids
        return self.encode_text(text, sample, add_special_tokens=self.adds_special_tokens(text, sample))

    def adds_special_tokens(self, text: str, sample: Sample) -> bool:
        """A template writes its own start token, and so may a raw prompt."""
        start = self._tokenizer.bos_token
        return sample.text is not None and not (start and text.startswith(start))

    def encode_text(self, text: str, sample: Sample, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RowError("bad_prompt", "the prompt holds half of a surrogate pair, which is not text.") from None
        encode: Callable[..., list[int]] = partial(self._tokenizer.encode, verbose=False)
        if sample.split_special_tokens and MARKER in text:
            encode = self.splitter.encode
        if self._context is not None and _is_far_too_long(text, self._context, encode):
            raise RowError(
                "prompt_too_long",
                f"the prompt has {len(text):,} characters, and more tokens than fit a context of {self._context}. "
                "Shorten it, or raise model.max_context if the model allows.",
            )
        return list(encode(text, add_special_tokens=add_special_tokens))

    def _template(self, arguments: Collection[str]) -> _Template:
        """Some models have a template of its own for chats with tools."""
        with_tools = self._rules.whole_chats and "tools" in arguments
        if with_tools not in self._templates:
            self._templates[with_tools] = self._load_template(with_tools)
        return self._templates[with_tools]

    def _load_template(self, with_tools: bool) -> _Template:
        try:
            source = str(self._tokenizer.get_chat_template(tools=[] if with_tools else None))
        except ValueError:
            raise UsageError(
                "The model has no chat template. Choose an instruct model, or set dataset.chat=false to continue "
                "the prompts as they are."
            ) from None
        try:
            return _Template(source, _environment().from_string(source))
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"The model's chat template is broken at line {error.lineno}: {error.message}") from None


def _is_far_too_long(text: str, context: int, encode: Callable[..., list[int]]) -> bool:
    """Encoding takes a second and 200 MB for each megabyte, so this stops as soon as the context is full."""
    if len(text) <= _PIECE_CHARS + context * _USUAL_CHARS_PER_TOKEN:
        return False
    pieces = (text[start : start + _PIECE_CHARS] for start in range(0, len(text), _PIECE_CHARS))
    counts = (len(encode(piece, add_special_tokens=False)) - _TOKENS_PER_CUT for piece in pieces)
    return any(total > context for total in accumulate(counts))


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
