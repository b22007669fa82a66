"""Token ids in a row, as JSON, Arrow, pandas and a spreadsheet's cell hold them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from pipeline.data.row import cell, normalize_name, parse_if_json, siblings
from pipeline.errors import RowError

TOKEN_PROMPT_COLUMN = "prompt_token_ids"  # the prompt of a row that has no other
_ATTENTION_MASK = "attention_mask"


def holds_token_ids(column: str) -> bool:
    """Whether its name says so."""
    name = normalize_name(column).rpartition(".")[2]
    return name == "input_ids" or name.endswith(("token_ids", "prompt_ids", "completion_ids"))


def looks_like_token_ids(value: Any) -> bool:
    """Whether it is a list of whole numbers, with any padding."""
    if not isinstance(value, list):
        return False
    items = [item for item in value if not _is_padding(item)]
    return bool(items) and all(map(_is_whole_number, items))


def read_token_ids(value: Any, name: str) -> list[int]:
    """pandas pads ids with NaN or null, and so makes floats of them. Raises RowError for anything else."""
    items = parse_if_json(value)
    if not isinstance(items, list):
        raise RowError("bad_prompt", f"{name} must be a list of token ids, such as [1, 2, 3], not {value!r:.60}.")
    length = len(items)
    while length and _is_padding(items[length - 1]):
        length -= 1
    for index, item in enumerate(items[:length]):
        if not _is_whole_number(item):
            raise RowError("bad_prompt", f"{name} must hold token ids, but its item {index} is {item!r:.60}.")
    return list(map(int, items[:length]))


def prompt_token_ids(row: Mapping[str, Any], column: str, value: Any) -> list[int] | None:
    """The ids in a row's prompt column, or None if it holds another kind of prompt.

    Under `turns`, numbers are what the user says.
    """
    name = normalize_name(column)
    if not (holds_token_ids(column) or (name != "turns" and looks_like_token_ids(value))):
        return None
    token_ids = read_token_ids(value, column)
    if name.rpartition(".")[2] == "input_ids":
        token_ids = _without_padding(token_ids, cell(siblings(row, column) or row, _ATTENTION_MASK))
    if not token_ids:
        raise RowError("empty_prompt", f"{column} has no tokens.")
    return token_ids


def _is_whole_number(item: Any) -> bool:
    return type(item) is int or (isinstance(item, float) and item.is_integer())


def _is_padding(item: Any) -> bool:
    return item is None or (isinstance(item, float) and math.isnan(item))


def _without_padding(token_ids: list[int], attention_mask: Any) -> list[int]:
    """A tokenizer that pads its `input_ids` marks the padding with zeros in the mask."""
    if attention_mask in (None, ""):
        return token_ids
    mask = parse_if_json(attention_mask)
    marks = [mark for mark in mask if not _is_padding(mark)] if isinstance(mask, list) else []
    if len(marks) != len(token_ids) or any(mark not in (0, 1) for mark in marks):
        raise RowError(
            "bad_prompt",
            f"{_ATTENTION_MASK} must have a 0 or a 1 for each of the {len(token_ids)} input_ids, but is {mask!r:.60}.",
        )
    return [token for token, mark in zip(token_ids, marks, strict=True) if mark]
