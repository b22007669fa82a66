"""A source row's values: JSON that keeps its numbers' spelling, and columns that are found in any letter case."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any

from pipeline.data.limits import MAX_NESTING


class _VerbatimFloat(float):
    """A number that remembers its spelling, so that the id 1.10 is not 1.1."""

    text: str

    def __new__(cls, text: str) -> _VerbatimFloat:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


JSON = json.JSONDecoder(parse_float=_VerbatimFloat, parse_constant=_VerbatimFloat)


def nests_too_deep(text: str, value: Any) -> bool:
    """Whether the value, which was parsed from the text, nests past the limit."""
    return text.count("{") + text.count("[") > MAX_NESTING and is_too_deep(value)


def is_too_deep(value: dict[str, Any] | list[Any]) -> bool:
    containers = [value]
    for _ in range(MAX_NESTING):  # go one level down
        items = (item for outer in containers for item in (outer.values() if isinstance(outer, dict) else outer))
        containers = [item for item in items if isinstance(item, dict | list)]
    return bool(containers)


def parse_if_json(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON text. Parse such a text, and return any other value as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        parsed = JSON.decode(value)
    except (ValueError, RecursionError):
        return value
    return value if nests_too_deep(value, parsed) else parsed


def map_as_dict(value: Any) -> Any:
    """Arrow gives a map as a list of pairs."""
    is_map = isinstance(value, list) and value and isinstance(value[0], tuple)
    return {str(key): item for key, item in value} if is_map else value


def as_json(value: Any, *, typed: bool) -> Any:
    """The value in JSON's own types. Arrow fills in the fields that a row lacks with nulls: `typed` drops them."""
    value = map_as_dict(value)
    if isinstance(value, dict):
        return {key: as_json(item, typed=typed) for key, item in value.items() if item is not None or not typed}
    if isinstance(value, list):
        return [as_json(item, typed=typed) for item in value]
    if isinstance(value, float | Decimal):
        return float(value)
    return value if value is None or isinstance(value, str | int) else str(value)


def json_value(value: Any, *, typed: bool = False) -> Any:
    """`as_json` of a value that may be saved as JSON text. The nulls of such a text are its own."""
    return as_json(parse_if_json(value), typed=typed and not isinstance(value, str))


def nan_as_null(value: Any) -> Any:
    """pandas writes a missing value as NaN. This reaches the fields of objects, but not the items of lists."""
    if isinstance(value, dict):
        return {key: nan_as_null(item) for key, item in value.items()}
    return None if isinstance(value, float) and math.isnan(value) else value


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """`Product Name `, `product-name` and `product_name` are one name."""
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


@lru_cache(maxsize=256)
def _by_normalized_name(columns: tuple[str, ...]) -> dict[str, str]:
    return {normalize_name(column): column for column in reversed(columns)}


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """The column of this name: the one that is spelt the same, else the first that is once normalized."""
    columns = tuple(columns)
    return name if name in columns else _by_normalized_name(columns).get(normalize_name(name))


def cell(row: Mapping[str, Any], name: str) -> Any:
    """The value of a column, or of a field in one such as `meta.id`. None if there is none."""
    if name in row:
        return row[name]
    if (column := find_column(name, row)) is not None:
        return row[column]
    outer, dot, rest = name.partition(".")
    inner = map_as_dict(parse_if_json(cell(row, outer))) if dot else None
    return cell(inner, rest) if isinstance(inner, dict) else None


def siblings(row: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The other fields of the object that holds a nested one such as `input.messages`. A column has none."""
    outer, dot, own = name.rpartition(".")
    parent = map_as_dict(parse_if_json(cell(row, outer))) if dot and not find_column(name, row) else None
    if not isinstance(parent, dict):
        return {}
    return {field: value for field, value in parent.items() if normalize_name(field) != normalize_name(own)}
