"""Stored messages, in any of OpenAI's, ShareGPT's and LLaMA-Factory's forms, as OpenAI's current one."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.data.row import as_json, cell, json_value, nan_as_null, normalize_name, parse_if_json
from pipeline.data.sample import Message
from pipeline.errors import RowError

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # each template reads one of them

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation"), "tool"),
}
_TOOL_ROLES = {
    "function_call": "function_call",
    "function": "tool",
    "function_response": "tool",
    "tool_response": "tool",
}
_OWN_FIELDS = ("role", "from", "content", "value")
_PART_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text"),
    **dict.fromkeys(("reasoning", "thinking"), "reasoning"),
    "tool_call": "tool_call",
}


def read_messages(items: list[Any], *, typed: bool = False) -> list[Message]:
    """`typed` is that of `as_json`."""
    return [
        _message(index, nan_as_null(parse_if_json(item)), typed and not isinstance(item, str))
        for index, item in enumerate(items)
    ]


def for_template(messages: Sequence[Message]) -> list[Message]:
    """The messages as chat templates expect them: arguments as objects, and the reasoning under each of its names."""
    adapted = []
    for message in messages:
        if message["role"] == "assistant":
            if reasoning := next(filter(None, map(message.get, REASONING_FIELDS)), None):
                message = message | {name: reasoning for name in REASONING_FIELDS if not message.get(name)}
            if calls := message.get("tool_calls"):
                message = message | {"tool_calls": list(map(_with_parsed_arguments, calls))}
        adapted.append(message)
    return adapted


def role_and_content(index: int, item: Any, more_roles: Mapping[str, str] = {}) -> tuple[str, Any]:
    if not isinstance(item, dict):
        raise RowError("bad_prompt", f"message {index} must be an object with a role and content.")
    role = _first(item, "role", "from")
    if not isinstance(role, str):
        raise RowError("bad_prompt", f"message {index} has no `role` or `from`.")
    known = _ROLES.get(normalize_name(role)) or more_roles.get(normalize_name(role))
    if known is None and cell(item, "role") is None:
        raise RowError("bad_prompt", f"message {index} is from {role!r:.40}, not from human, gpt or system.")
    return known or role, _first(item, "content", "value")


def text_content(index: int, content: Any) -> str:
    if isinstance(content, bool) or not isinstance(content, str | int | float):
        raise RowError("bad_prompt", f"the content of message {index} must be text, not {content!r:.60}.")
    return str(content)


def other_fields(item: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in item.items() if key.lower() not in _OWN_FIELDS and value is not None}


def _message(index: int, item: Any, typed: bool) -> Message:
    role, content = role_and_content(index, item, _TOOL_ROLES)
    fields = as_json(other_fields(item), typed=typed)
    calls = _calls(index, fields.pop("tool_calls", None)) + _calls(index, fields.pop("function_call", None))
    if role == "function_call":  # ShareGPT's: the content is the call, or a list of calls
        calls += _calls(index, as_json(content, typed=typed))
        role, content = "assistant", ""
    elif isinstance(content, list):
        parts = _parts_by_kind(index, as_json(content, typed=typed))
        content = "\n".join(parts["text"])
        calls += [call for part in parts["tool_call"] for call in _calls(index, part)]
        if parts["reasoning"]:
            fields["reasoning_content"] = "\n".join(parts["reasoning"])
    elif role == "tool" and isinstance(content, dict):
        content = json.dumps(as_json(content, typed=typed), ensure_ascii=False)
    elif role in ("assistant", "tool") and content is None:  # an answer may hold only calls, reasoning or a refusal
        content = fields.pop("refusal", "")
    if calls:
        fields["tool_calls"] = calls
    return {"role": role, "content": text_content(index, content), **fields}


def _parts_by_kind(index: int, parts: list[Any]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {kind: [] for kind in _PART_KINDS.values()}
    for part in parts:
        if not isinstance(part, dict):
            part = {"text": part}
        name = str(part.get("type", "text"))
        if name not in _PART_KINDS:
            raise RowError("unsupported", f"message {index} has a part {name!r:.40}, but the model reads only text.")
        kind = _PART_KINDS[name]
        value = next((part[key] for key in (name, "text", "value") if part.get(key) is not None), None)
        if value is None or (kind != "tool_call" and not isinstance(value, str)):
            raise RowError("bad_prompt", f"a part {name!r} of message {index} has no text in `text` or `value`.")
        found[kind].append(value)
    return found


def _calls(index: int, given: Any) -> list[dict[str, Any]]:
    """One call or a list of them, each with or without OpenAI's wrapper, and perhaps as JSON text."""
    if given in (None, ""):
        return []
    given = json_value(given)
    calls = []
    for call in map(json_value, given if isinstance(given, list) else [given]):
        if isinstance(call, dict) and "function" not in call:
            function = {key: value for key, value in call.items() if key not in ("id", "type")}
            call = {key: call[key] for key in call.keys() & {"id"}} | {"type": "function", "function": function}
        if not (isinstance(call, dict) and isinstance(call["function"], dict) and call["function"].get("name")):
            raise RowError(
                "bad_prompt",
                f"a tool call of message {index} must be a JSON object with a name and arguments, not {given!r:.60}.",
            )
        calls.append(call)
    return calls


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Text that is not JSON stays text: a model may have written it so."""
    arguments = json_value(call["function"].get("arguments") or {})
    return call | {"function": call["function"] | {"arguments": arguments}}


def _first(item: Mapping[str, Any], name: str, other_name: str) -> Any:
    value = cell(item, name)
    return cell(item, other_name) if value is None else value
