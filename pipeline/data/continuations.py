"""`dataset.continuations`: what a row gives to score."""

from __future__ import annotations

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from pipeline.data.row import cell, nan_as_null, parse_if_json
from pipeline.data.sample import Continuation
from pipeline.data.token_ids import holds_token_ids, looks_like_token_ids, read_token_ids
from pipeline.errors import RowError

_PYTHON_LIST = re.compile(r"""\[(['"]).*['"]\]""", re.DOTALL)  # as pandas and numpy print a list of texts


def read_continuations(row: Mapping[str, Any], column: str, *, cells: bool) -> list[Continuation]:
    """At least one. An empty one is kept, so that it is an error of its own child alone.

    `cells` are a spreadsheet's, which hold a list as JSON text. Elsewhere a text is always one continuation.
    """
    value = nan_as_null(cell(row, column))
    if holds_token_ids(column):
        value = parse_if_json(value)
    elif cells and isinstance(value, str):
        value = _list_in_cell(value, column)
    if value is None or value == []:
        raise RowError("empty_continuation", f"the row has nothing to score in {column}.")
    if looks_like_token_ids(value):
        if not holds_token_ids(column):
            raise RowError(
                "bad_prompt",
                f"{column} is {value!r:.60}, which may be token ids or answers. Write answers as texts, and token ids "
                "as a list for each continuation.",
            )
        value = [value]
    items = value if isinstance(value, list) else [value]
    return [_continuation(item, column) for item in items]


def _list_in_cell(text: str, column: str) -> Any:
    """Any other text stays one continuation, a JSON object too."""
    parsed = parse_if_json(text)
    if isinstance(parsed, list):
        return parsed
    if _PYTHON_LIST.fullmatch(text.strip()):
        raise RowError("bad_prompt", f"{column} is a list as Python prints it, {text!r:.60}. Write it with json.dumps.")
    return text


def _continuation(item: Any, column: str) -> Continuation:
    if isinstance(item, list):
        return read_token_ids(item, f"a list in {column}")
    if nan_as_null(item) is None:
        return ""
    if isinstance(item, bool) or not isinstance(item, str | int | float | Decimal):
        raise RowError(
            "bad_prompt",
            f"a continuation must be a text or a list of token ids, but {column} has {item!r:.60}. "
            f"To score a field of an object, name it as in dataset.continuations={column}.text.",
        )
    return str(item)
