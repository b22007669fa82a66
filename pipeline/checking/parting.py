"""Where two records of one completion part, in words."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from pipeline.data.store.parts import Record

_CONTEXT = 24  # characters shown on each side of the first that differs
_ITEMS = {"token_ids": "token", "logprobs": "log-probability", "top_logprobs": "top_logprobs entry"}
_CAUSES_FIRST = ("seed", "prompt", "prompt_tokens", "error", "token_ids", "text", "finish_reason")


class Parting(NamedTuple):
    column: str
    place: str  # such as "token 17"; positions count from 0
    first: str  # what each record has there
    second: str


def name_of(sample_id: str, child: int, turn: int) -> str:
    return f"id {sample_id!r:.200}, child {child}, turn {turn}"


def partings(first: Record, second: Record) -> Iterator[Parting]:
    """The first difference in each column of the content. Numbers are compared bit for bit."""
    for column in (*_CAUSES_FIRST, "logprobs", "top_logprobs"):
        a, b = getattr(first, column), getattr(second, column)
        if a == b if column in _CAUSES_FIRST else repr(a) == repr(b):
            continue
        if column in ("prompt", "text"):
            at = _first_difference(a, b, str)
            yield Parting(column, f"{column} at character {at}", _excerpt(a, at), _excerpt(b, at))
        elif isinstance(a, list) and isinstance(b, list):
            at = _first_difference(a, b, repr)
            yield Parting(column, f"{_ITEMS[column]} {at}", *_items(a[at : at + 1], b[at : at + 1]))
        else:
            yield Parting(column, column, _shown(a), _shown(b))


def _first_difference(a: Sequence[Any], b: Sequence[Any], form: Callable[[Any], str]) -> int:
    return next(at for at, (x, y) in enumerate(zip_longest(map(form, a), map(form, b))) if x != y)


def _items(a: list[Any], b: list[Any]) -> tuple[str, str]:
    """Each list has one item or none. Of two lists of alternatives, the first pair that differs is shown."""
    if a and b and isinstance(a[0], list):
        at = _first_difference(a[0], b[0], repr)
        a, b = a[0][at : at + 1], b[0][at : at + 1]
    return _shown(a[0]) if a else "absent", _shown(b[0]) if b else "absent"


def _excerpt(text: str, at: int) -> str:
    start, stop = max(at - _CONTEXT, 0), at + _CONTEXT
    return f"{'...' * (start > 0)}{text[start:stop]!r}{'...' * (stop < len(text))}"


def _shown(value: Any) -> str:
    return "null" if value is None else "a list" if isinstance(value, list) else f"{value!r:.300}"
