"""What a source row means: its id, its conversation and its own settings."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

from pipeline.data import messages_v1, openai_request
from pipeline.data.chat_columns import given_chat_columns, history_of, system_of, template_args_of
from pipeline.data.continuations import read_continuations
from pipeline.data.messages import for_template, read_messages
from pipeline.data.row import JSON, as_json, cell, nan_as_null, normalize_name, parse_if_json, siblings
from pipeline.data.sample import Message, Sample
from pipeline.data.seeds import own_seed
from pipeline.data.template import compile_template
from pipeline.data.token_ids import TOKEN_PROMPT_COLUMN, prompt_token_ids
from pipeline.data.tool_choice import apply_tool_choice
from pipeline.data.turns import require_begun_answer, turns_of
from pipeline.errors import RowError, UsageError
from pipeline.rules import CURRENT_RULES, RULES_BY_VERSION, Rules

PROMPT_COLUMNS = ("prompt", "messages", "conversations", "turns")  # rows of one file may each use another
OTHER_PROMPT_COLUMNS = ("instruction", "question", "text")  # in this order, if there is none of those
_LIST_COLUMNS = PROMPT_COLUMNS[1:]
_TEXT_SETTINGS = ("stop", "bad_words", "regex", "choices", "json_schema", "required_call", "seed")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,20})(\.[0-9]+)?([eE][+-]?[0-9]+)?")  # for a setting that was saved as text
_Turns = list[list[Message]]


@dataclass(frozen=True)
class Reading:
    """How a job reads its rows. The manifest keeps it, so that a stored `input` gives the same sample again."""

    id_column: str | None  # None numbers the rows
    turns: int | None = None
    system: str | None = None
    chat: bool = True
    protocols: dict[str, dict[str, Any]] = field(default_factory=dict)  # settings by the row's `category`
    prompt_columns: Sequence[str] = PROMPT_COLUMNS
    input_column: str | None = None  # Alpaca's: it follows the instruction
    template: str | None = None  # instead of those columns
    regenerate: str = "last"
    # Or `typed`, from Arrow; `cells`, from CSV or plain text; `openai`, which are requests; `run`, the completions of
    # an earlier one, as JSON.
    rows: str = "json"
    chat_columns: bool = True
    split_special_tokens: bool = False
    rules_version: int = 1  # manifests of version 1 lack the key
    continuations: str | None = None  # the column to score
    continue_final: bool = False

    @property
    def rules(self) -> Rules:
        return RULES_BY_VERSION[self.rules_version]

    def sample(self, number: int, row: Mapping[str, Any] | str) -> Sample:
        """The sample of a row, or of its stored `input`.

        A fault of the row becomes the sample's error. Only a row that cannot be named, or on which the template
        passes its limits, raises UsageError.
        """
        values: Mapping[str, Any] = JSON.decode(row) if isinstance(row, str) else row
        untrimmed = values
        if self.rows == "cells":  # a null is a cell that only other rows or files have
            values = {column: self._trimmed(text) for column, text in values.items() if text is not None}
        elif self.rules.nan_is_null and self.rows != "openai":
            values = _without_nan(values)
        category = cell(values, "category") if self.protocols else None
        if not isinstance(category, str) or category not in self.protocols:
            category = ""
        # The sample's fields. Those that were read before a fault are kept, so that a failed row still has its `n`.
        fields: dict[str, Any] = {"category": category, "protocol": self.protocols.get(category, {})}
        sample_id = self._id(number, values)
        read = self._read_request if self.rows == "openai" else self._read_columns
        try:
            if self.continuations is not None:
                fields |= {"continuations": [], "protocol": {}}
                fields["continuations"] = read_continuations(untrimmed, self.continuations, cells=self.rows == "cells")
            read(values, fields)
        except RowError as error:
            fields["error"] = str(error)
        return Sample(sample_id, split_special_tokens=self.split_special_tokens, **fields)

    def is_outdated_for(self, row: Mapping[str, Any] | str) -> bool:
        """Whether today's rules make another prompt of this row, or run it where these refuse it."""
        if self.rules is CURRENT_RULES:
            return False
        old = replace(self, id_column=None).sample(0, row)
        new = replace(self, id_column=None, rules_version=CURRENT_RULES.version).sample(0, row)
        if old.error or new.error:
            return not (old.error and new.error)
        return (old.turns, old.text, {}) != (list(map(for_template, new.turns)), new.text, new.template_args)

    def _trimmed(self, text: str) -> str:
        """Drop stray spaces around a cell. They may be meant in a cell of several lines, and in a raw prompt."""
        return text.strip(" ") if self.chat and "\n" not in text else text

    def _id(self, number: int, row: Mapping[str, Any]) -> str:
        if self.id_column is None:
            return str(number)
        value = cell(row, self.id_column)
        if value is None or isinstance(value, bool | list | dict) or value == "":
            raise UsageError(
                f"its `{self.id_column}` is {value!r:.60}, but an id must be text or a number. "
                "Give every row an id, or set dataset.id=none to number the rows."
            )
        return value.hex() if isinstance(value, bytes) else str(value).encode(errors="backslashreplace").decode()

    def _read_request(self, row: Mapping[str, Any], fields: dict[str, Any]) -> None:
        chat, body = openai_request.is_chat(row), openai_request.body_of(row)
        self._read_settings(openai_request.sampling_keys_of(body, self.rules, chat=chat), fields)
        if chat:
            fields["turns"] = _with_system([openai_request.messages_of(body, self.rules)], self.system)
            arguments = template_args_of(given_chat_columns(body, typed=False), request=True)
            fields["template_args"], required_call = apply_tool_choice(body, arguments)
            if required_call:  # `response_format` is for an answer, and there will be none
                fields["sampling"] |= {"json_schema": None, "required_call": required_call}
            if openai_request.continues_final(body):
                require_begun_answer(fields["turns"])
                fields["continue_final"] = True
        else:
            prompt = openai_request.prompt_of(body, self.rules)
            fields["text" if isinstance(prompt, str) else "token_ids"] = prompt
            fields["protocol"] = openai_request.TEXT_PROTOCOL

    def _read_columns(self, row: Mapping[str, Any], fields: dict[str, Any]) -> None:
        settings = parse_if_json(cell(row, "sampling"))
        if settings not in (None, "", []):
            self._read_settings(settings, fields)
        turns = self._conversation(row, fields)[: self.turns]
        if "token_ids" in fields:
            if self.system is not None:
                raise RowError(
                    "bad_prompt", "the prompt is token ids, which cannot take dataset.system. Drop that key."
                )
            return
        if len(turns) > 1 and self.continuations is not None:
            raise RowError(
                "bad_prompt",
                f"the row has {len(turns)} turns to answer, but continuations follow one prompt. Set dataset.turns=1, "
                "or give the chat as messages with dataset.regenerate=last.",
            )
        if self.continue_final:
            require_begun_answer(turns)
            fields["continue_final"] = True
        if self.chat:
            fields["turns"] = _with_system(turns, self.system)
        elif len(turns) > 1:
            raise RowError("bad_prompt", "the row is a conversation, but dataset.chat is false.")
        else:
            fields["text"] = turns[0][0]["content"]

    def _read_settings(self, given: Any, fields: dict[str, Any]) -> None:
        settings = as_json(given, typed=self.rows == "typed")
        if not isinstance(settings, dict):
            raise RowError("bad_setting", f"sampling must be an object, not {settings!r:.60}.")
        if settings.get("logit_bias") == []:  # an empty Arrow map
            settings["logit_bias"] = {}
        for key, value in settings.items():
            if isinstance(value, str) and key not in _TEXT_SETTINGS and _NUMBER.fullmatch(value):
                settings[key] = json.loads(value)
        fields["sampling"] = settings
        fields["seed"] = own_seed(settings.pop("seed", None))

    def _conversation(self, row: Mapping[str, Any], fields: dict[str, Any]) -> _Turns:
        """A prompt of token ids has no turns, and goes into `fields`."""
        if self.template is not None:
            return [self._user_turn(compile_template(self.template).render(row))]
        given = {column: value for column in self.prompt_columns if (value := cell(row, column)) not in (None, "")}
        if not given and self.rules.whole_chats and tuple(self.prompt_columns) == PROMPT_COLUMNS:
            token_ids = cell(row, TOKEN_PROMPT_COLUMN)
            given = {} if token_ids in (None, "") else {TOKEN_PROMPT_COLUMN: token_ids}
        if not given:
            raise RowError("empty_prompt", f"the row has no {' or '.join(self.prompt_columns)}.")
        if len(given) > 1 and self._repeats_the_chat(given):
            del given["prompt"]
        (column, value), *others = given.items()
        if others:
            raise RowError("bad_prompt", f"the row has both {column} and {others[0][0]}. Keep one.")
        name = normalize_name(column)
        if self.rules.whole_chats and (token_ids := prompt_token_ids(row, column, value)) is not None:
            fields["token_ids"] = token_ids
            return []
        typed = self.rows == "typed" and not (self.rules.whole_chats and isinstance(value, str))
        value = parse_if_json(value) if name in _LIST_COLUMNS else value
        if isinstance(value, list) or name in _LIST_COLUMNS:
            turns = self._turns_of_list(column, value, typed)
            return self._with_chat_columns(turns, row, fields, sharegpt=name.rpartition(".")[2] == "conversations")
        turn = self._user_turn(value)
        if self.input_column and (more := cell(row, self.input_column)) is not None and str(more).strip():
            turn[0]["content"] += "\n\n" + self._user_turn(more)[0]["content"]
        is_alpaca = self.input_column is not None
        return self._with_chat_columns([turn], row, fields, alpaca=True) if is_alpaca else [turn]

    def _with_chat_columns(
        self,
        turns: _Turns,
        row: Mapping[str, Any],
        fields: dict[str, Any],
        *,
        sharegpt: bool = False,
        alpaca: bool = False,
    ) -> _Turns:
        """The turns with the row's history and system message. Its template's arguments go into `fields`."""
        if not (self.chat and self.chat_columns and self.rules.whole_chats):
            return turns
        given = given_chat_columns(row, typed=self.rows == "typed")
        given |= given_chat_columns(siblings(row, self.prompt_columns[0]), typed=self.rows == "typed")
        if not alpaca:  # a chat holds its own history
            given.pop("history", None)
        if history := history_of(given):
            turns = turns_of(history + turns[0], self.regenerate, self.rules)
        system, first = system_of(given), turns[0][0]
        if system is not None and first["role"] == "system" and first["content"] != system:
            del given["system"]  # the chat's own holds
        fields |= {"template_args": template_args_of(given, sharegpt=sharegpt), "chat_columns": list(given)}
        return _with_system(turns, system)

    def _turns_of_list(self, column: str, items: Any, typed: bool) -> _Turns:
        """A list is a chat if it holds messages, and else the user's turns, where its column's name allows that."""
        if not isinstance(items, list):
            raise RowError("bad_prompt", f"{column} must be a list, not {items!r:.60}.")
        if not items:
            raise RowError("empty_prompt", f"{column} is empty.")
        name = normalize_name(column)
        nested = self.rules.whole_chats and all(isinstance(item, list) for item in items)
        may_hold_texts = name == "turns" or name not in PROMPT_COLUMNS + OTHER_PROMPT_COLUMNS
        if may_hold_texts and not nested and not isinstance(items[0], dict):
            return [self._user_turn(text) for text in items[: self.turns]]
        if not self.chat:
            raise RowError("bad_prompt", "the row is a conversation, but dataset.chat is false.")
        if nested:  # a list of messages for each turn, as in the Berkeley function-calling data
            return [turns_of(self._messages(turn, typed), "last", self.rules)[0] for turn in items[: self.turns]]
        messages = self._messages(items, typed)
        return [messages] if self.continue_final else turns_of(messages, self.regenerate, self.rules)

    def _messages(self, items: list[Any], typed: bool) -> list[Message]:
        if self.rules.whole_chats:
            return read_messages(items, typed=typed)
        return list(as_json(messages_v1.read_messages(items), typed=typed))

    def _user_turn(self, value: Any) -> list[Message]:
        if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal | None):
            raise RowError("bad_prompt", f"a prompt must be text, not {value!r:.60}.")
        text = "" if value is None else str(value)
        if not text or (self.chat and text.isspace()):
            raise RowError("empty_prompt", "the prompt is empty.")
        return [{"role": "user", "content": text}]

    def _repeats_the_chat(self, given: Mapping[str, Any]) -> bool:
        """Many chat datasets also keep the first question in a `prompt` column."""
        chat, prompt = parse_if_json(given.get("messages", given.get("conversations"))), given.get("prompt")
        if not isinstance(chat, list) or not isinstance(prompt, str):
            return False
        messages = self._messages(chat, self.rows == "typed")
        return any(message["content"].strip() == prompt.strip() for message in messages)


def _with_system(turns: _Turns, system: str | None) -> _Turns:
    if system is not None and turns[0][0]["role"] != "system":
        turns[0].insert(0, {"role": "system", "content": system})
    return turns


def _without_nan(row: Mapping[str, Any]) -> dict[str, Any]:
    """A NaN among the row's settings stays, and is refused as a bad setting."""
    return {
        column: value if isinstance(value, dict) and normalize_name(column) == "sampling" else nan_as_null(value)
        for column, value in row.items()
    }
