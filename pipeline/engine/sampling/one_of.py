"""Rewrite a schema's `oneOf` as an `anyOf`, which a grammar can follow, of branches that no value matches two of."""

from __future__ import annotations

from collections.abc import Callable
from itertools import permutations
from typing import Any

Schema = dict[str, Any]
Resolve = Callable[[Any], Schema]  # follows a `$ref`; what is no schema object gives {}

_MAX_BRANCHES = 200  # each pair is compared
_TYPES = {"null", "boolean", "number", "string", "array", "object"}


def rewrite_one_of(schema: Schema, resolve: Resolve) -> None:
    """An object's branch may be narrowed: it then leaves out a property that another branch requires.

    A `oneOf` whose branches cannot be kept apart stays as it is.
    """
    written = schema.get("oneOf")
    if not isinstance(written, list) or len(written) > _MAX_BRANCHES or "anyOf" in schema:
        return
    branches = list(map(resolve, written))
    left_out: list[dict[str, bool]] = [{} for _ in branches]
    for (i, ours), (_, theirs) in permutations(enumerate(branches), 2):
        if _share_no_value(ours, theirs):
            continue
        if _types(ours) & _types(schema) != {"object"}:
            return
        always = _required(schema) + _required(ours)
        if any(_differ_in(name, ours, theirs, resolve) for name in always + _required(theirs)):
            continue
        only_theirs = [name for name in _required(theirs) if name not in always]
        if not only_theirs:
            return
        undeclared = [name for name in only_theirs if name not in _properties(ours)]
        left_out[i][(undeclared or only_theirs)[0]] = False
    del schema["oneOf"]
    schema["anyOf"] = [
        {"allOf": [branch, {"properties": names}]} if names else branch
        for branch, names in zip(written, left_out, strict=True)
    ]


def _differ_in(name: str, ours: Schema, theirs: Schema, resolve: Resolve) -> bool:
    return _share_no_value(resolve(_properties(ours).get(name)), resolve(_properties(theirs).get(name)))


def _share_no_value(ours: Schema, theirs: Schema) -> bool:
    if not _types(ours) & _types(theirs):
        return True
    our_values, their_values = _constants(ours), _constants(theirs)
    return bool(our_values and their_values) and not any(value in their_values for value in our_values)


def _types(schema: Schema) -> set[str]:
    names = schema.get("type", list(_TYPES))
    return {"number" if name == "integer" else str(name) for name in (names if isinstance(names, list) else [names])}


def _constants(schema: Schema) -> list[Any]:
    """The only values that it allows, or none if it does not list them."""
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else []


def _required(schema: Schema) -> list[str]:
    names = schema.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def _properties(schema: Schema) -> Schema:
    return schema["properties"] if isinstance(schema.get("properties"), dict) else {}
