"""Where two records of one completion differ, in words."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from pipeline.data.store.parts import PARSED_COLUMNS, Record

_CONTEXT = 24  # characters shown on each side of the first that differs
_ITEM_NAMES = {
    "token_ids": "token",
    "logprobs": "log-probability",
    "top_logprobs": "top_logprobs entry",
    "tool_calls": "tool call",
}
_COLUMNS = ("seed", "prompt", "prompt_tokens", "error", "token_ids", "text", "finish_reason")  # causes before effects
_FLOAT_COLUMNS = ("logprobs", "top_logprobs")


class ColumnDiff(NamedTuple):
    column: str
    where: str  # such as "token 17"; positions count from 0
    first: str  # what each record has there
    second: str


def completion_name(sample_id: str, child: int, turn: int) -> str:
    return f"id {sample_id!r:.200}, child {child}, turn {turn}"


def diff_records(first: Record, second: Record) -> Iterator[ColumnDiff]:
    """The first difference in each column of the content."""
    for column in (*_COLUMNS, *_FLOAT_COLUMNS, *PARSED_COLUMNS):
        a, b = getattr(first, column), getattr(second, column)
        equal = repr(a) == repr(b) if column in _FLOAT_COLUMNS else a == b  # `==` is wrong for NaN, and for -0.0
        if equal:
            continue
        if column in ("prompt", "text", "reasoning", "answer") and None not in (a, b):
            at = _first_difference(a, b, str)
            yield ColumnDiff(column, f"{column} at character {at}", _excerpt(a, at), _excerpt(b, at))
        elif isinstance(a, list) and isinstance(b, list):
            at = _first_difference(a, b, repr)
            yield ColumnDiff(column, f"{_ITEM_NAMES[column]} {at}", *_items_at(a, b, at))
        else:
            yield ColumnDiff(column, column, _shown(a), _shown(b))


def _first_difference(a: Sequence[Any], b: Sequence[Any], form: Callable[[Any], str]) -> int:
    return next(at for at, (x, y) in enumerate(zip_longest(map(form, a), map(form, b))) if x != y)


def _items_at(a: list[Any], b: list[Any], at: int) -> tuple[str, str]:
    """Where both have a list of alternatives, the first pair of those that differs is shown."""
    if at < min(len(a), len(b)) and isinstance(a[at], list):
        return _items_at(a[at], b[at], _first_difference(a[at], b[at], repr))
    first, second = (_shown(items[at]) if at < len(items) else "absent" for items in (a, b))
    return first, second


def _excerpt(text: str, at: int) -> str:
    start, stop = max(at - _CONTEXT, 0), at + _CONTEXT
    return f"{'...' * (start > 0)}{text[start:stop]!r}{'...' * (stop < len(text))}"


def _shown(value: Any) -> str:
    return "null" if value is None else "a list" if isinstance(value, list) else f"{value!r:.300}"
