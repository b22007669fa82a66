"""Messages as version 1 of the rules reads them. The runs that it began depend on every word, the errors' too."""

from __future__ import annotations

from typing import Any

from pipeline.data.messages import other_fields, role_and_content, text_content
from pipeline.data.row import parse_if_json
from pipeline.data.sample import Message
from pipeline.errors import RowError


def read_messages(items: list[Any]) -> list[Message]:
    return [_message(index, parse_if_json(item)) for index, item in enumerate(items)]


def _message(index: int, item: Any) -> Message:
    role, content = role_and_content(index, item)
    if content is None and item.get("tool_calls"):
        content = ""
    if isinstance(content, list):
        content = "".join(_text_of(index, part) for part in content)
    return {"role": role, "content": text_content(index, content), **other_fields(item)}


def _text_of(index: int, part: Any) -> str:
    if isinstance(part, dict) and part.get("type", "text") == "text" and isinstance(part.get("text"), str):
        return str(part["text"])
    kind = part.get("type") if isinstance(part, dict) else part
    raise RowError("unsupported", f"message {index} has a part {kind!r:.40}, but the model reads only text.")
