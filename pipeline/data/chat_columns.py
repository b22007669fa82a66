"""What stands beside a row's messages and belongs to its prompt: a system message, a history, tools and variables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pipeline.data.messages import read_messages
from pipeline.data.row import cell, json_value
from pipeline.data.sample import Message
from pipeline.errors import RowError

CHAT_COLUMNS = ("system", "history", "tools", "functions", "chat_template_kwargs")
_ONLY_DATA = "If the column is only data, set dataset.chat_columns=false."


def given_chat_columns(row: Mapping[str, Any], *, typed: bool) -> dict[str, Any]:
    """Those that are not empty, by their usual names."""
    given = {}
    for name in CHAT_COLUMNS:
        value = cell(row, name)
        if value is not None and name != "system":
            value = json_value(value, typed=typed)
        if not is_empty(value):
            given[name] = value
    return given


def is_empty(value: Any) -> bool:
    return value.strip() in ("", "[]", "{}", "null") if isinstance(value, str) else value in (None, [], {})


def system_of(given: Mapping[str, Any]) -> str | None:
    if "system" not in given:
        return None
    if not isinstance(given["system"], str | list):
        raise _malformed("system", "text", given["system"])
    return str(read_messages([{"role": "system", "content": given["system"]}])[0]["content"])


def history_of(given: Mapping[str, Any]) -> list[Message]:
    """Alpaca's pairs of an instruction and its answer, or messages."""
    history = given.get("history", [])
    if _is_list_of(history, dict):
        return read_messages(history)
    if not _is_list_of(history, list) or any(len(pair) != 2 for pair in history):
        raise _malformed("history", "a list of [instruction, answer] pairs", history)
    pairs = (zip(("user", "assistant"), pair, strict=True) for pair in history)
    return read_messages([{"role": role, "content": text} for pair in pairs for role, text in pair])


def template_args_of(given: Mapping[str, Any], *, sharegpt: bool = False, request: bool = False) -> dict[str, Any]:
    """The row's variables for the chat template, with its `tools` among them. A `request` is of a batch file."""
    remedy = "Correct the request's body." if request else _ONLY_DATA
    arguments = given.get("chat_template_kwargs", {})
    if not isinstance(arguments, dict) or "messages" in arguments:
        raise _malformed("chat_template_kwargs", "an object without `messages`", arguments, remedy)
    tools = []
    for name in ("tools", "functions"):
        listed = given.get(name, [])
        listed = list(map(json_value, listed)) if isinstance(listed, list) else listed
        if not _is_list_of(listed, dict):
            raise _malformed(name, "a list of objects", listed, remedy)
        bare = sharegpt or name == "functions"  # these formats list functions without the wrapper that templates expect
        tools += [
            {"type": "function", "function": tool} if bare and "function" not in tool else tool for tool in listed
        ]
    return arguments | {"tools": tools} if tools else arguments


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _malformed(name: str, wanted: str, value: Any, remedy: str = _ONLY_DATA) -> RowError:
    return RowError("bad_prompt", f"`{name}` must be {wanted}, not {value!r:.60}. {remedy}")
