"""A stored chat, in OpenAI's form or ShareGPT's, as the turns to answer."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from pipeline.data.row import cell, normalize_name, parse_if_json
from pipeline.data.sample import Message
from pipeline.errors import RowError

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation"), "tool"),
}
_OWN_FIELDS = ("role", "from", "content", "value")


def read_messages(items: list[Any]) -> list[Message]:
    return [_message(index, parse_if_json(item)) for index, item in enumerate(items)]


def turns_of(messages: list[Message], regenerate: str) -> list[list[Message]]:
    """The messages that come before each answer to generate. The old answers in those places are dropped."""
    runs = [list(run) for _, run in groupby(messages, key=lambda message: message["role"] == "assistant")]
    if runs and runs[-1][0]["role"] == "assistant":
        runs.pop()
    if not runs or runs[-1][-1]["role"] == "system" or not runs[-1][-1]["content"].strip():
        raise RowError("empty_prompt", "the chat has no message to answer.")
    turns: list[list[Message]] = [[]]
    for run in runs:
        asked = any(message["role"] == "user" for message in turns[-1])  # if not, this is a greeting, not an answer
        if regenerate == "all" and run[0]["role"] == "assistant" and asked:
            turns.append([])
        elif len(turns) > 1 and any(message["role"] == "tool" for message in run):
            raise RowError("bad_chat", "a tool's result needs the old answer that called it. Use regenerate=last.")
        else:
            turns[-1] += run
    return turns


def _message(index: int, item: Any) -> Message:
    if not isinstance(item, dict):
        raise RowError("bad_prompt", f"message {index} must be an object with a role and content.")
    role, content = _first(item, "role", "from"), _first(item, "content", "value")
    if not isinstance(role, str):
        raise RowError("bad_prompt", f"message {index} has no `role` or `from`.")
    known = _ROLES.get(normalize_name(role))
    if known is None and cell(item, "role") is None:
        raise RowError("bad_prompt", f"message {index} is from {role!r:.40}, not from human, gpt or system.")
    if content is None and item.get("tool_calls"):
        content = ""
    if isinstance(content, list):
        content = "".join(_text_of(index, part) for part in content)
    if isinstance(content, bool) or not isinstance(content, str | int | float):
        raise RowError("bad_prompt", f"the content of message {index} must be text, not {content!r:.60}.")
    others = {key: value for key, value in item.items() if key.lower() not in _OWN_FIELDS and value is not None}
    return {"role": known or role, "content": str(content), **others}


def _first(item: Mapping[str, Any], name: str, other_name: str) -> Any:
    value = cell(item, name)
    return cell(item, other_name) if value is None else value


def _text_of(index: int, part: Any) -> str:
    if isinstance(part, dict) and part.get("type", "text") == "text" and isinstance(part.get("text"), str):
        return str(part["text"])
    kind = part.get("type") if isinstance(part, dict) else part
    raise RowError("unsupported", f"message {index} has a part {kind!r:.40}, but the model reads only text.")
