"""A JSON schema, checked against our limits and rewritten into the keywords that llguidance implements."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from itertools import permutations
from typing import Any
from urllib.parse import unquote, urljoin

from pipeline.engine.sampling.one_of import Schema, rewrite_one_of
from pipeline.engine.sampling.params import SamplingParamsError

# llguidance recurses through both of these, and a stack overflow would end the process.
MAX_DEPTH = 200
MAX_PROPERTIES = 1000
MAX_MIN_ITEMS = 100_000  # it writes each of them into the grammar
_MAX_UNIQUE_ARRAYS = 1000
# Free whitespace lets a model pad until max_tokens. A schema's own "x-guidance" can allow it.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_MAPS_OF_SCHEMAS = ("properties", "patternProperties")
_DEFINITIONS = ("$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_NARROWER_FORMATS = {
    "uri-reference": "uri",
    "iri": "uri",
    "iri-reference": "uri",
    "url": "uri",
    "idn-email": "email",
    "idn-hostname": "hostname",
}


def prepare_schema(text: str) -> str:
    """Raises SamplingParamsError for a schema that is past a limit."""
    root = json.loads(text)
    walk = _Walk(root)
    options = root.get("x-guidance")
    if not (isinstance(options, dict) and options.get("lenient")):
        refers_to_a_branch = "/oneOf/" in text  # such a `$ref` would lead nowhere after the rewrite
        for schema in walk.schemas:
            _rewrite_format(schema)
            _rewrite_unique_items(schema, walk)
            if not refers_to_a_branch:
                rewrite_one_of(schema, walk.resolve)
    return json.dumps(root)


def explain(message: str) -> str:
    """llguidance's message, with the way around a limit or a keyword that it does not implement."""
    if "recursion limit exceeded" in message:
        return "its JSON nests over 127 levels. Flatten it."
    if message.startswith("schema too large") or "u16::MAX" in message:
        return "it is too large for a grammar. Leave parts of it out."
    if "oneOf constraints" in message:
        message = "the branches of a oneOf may overlap, so an output could match two. Write anyOf."
    elif not re.search("Unimplemented keys|min/maxProperties", message):
        return message
    return f'{message} To generate without enforcing that, put "x-guidance": {{"lenient": true}} in the schema.'


def follow_pointer(found: Any, pointer: str) -> Schema | None:
    try:
        for step in unquote(pointer).split("/")[1:]:
            found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return found if isinstance(found, dict) else None


def _subschemas(schema: Schema, maps: tuple[str, ...]) -> Iterator[Schema]:
    values = [schema.get(key) for key in _SCHEMAS]
    values += [list(schema[key].values()) for key in maps if isinstance(schema.get(key), dict)]
    for value in values:
        yield from (item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict))


class _Walk:
    """Finds the schemas that an output can reach, and holds them to the limits."""

    def __init__(self, root: Schema) -> None:
        self.schemas: list[Schema] = []
        self._named: dict[str, Schema] = {"#": root}  # by the URI of its id or anchor
        self._documents: dict[int, str] = {}  # by id(): the URI that its references are relative to
        self._heights: dict[int, int] = {}  # by id()
        self._index(root, "")
        self._visit(root, 1)

    def resolve(self, schema: Any) -> Schema:
        return (self._target(schema) or schema) if isinstance(schema, dict) else {}

    def _index(self, top: Schema, document: str) -> None:
        unvisited = [(top, document)]
        while unvisited:
            schema, document = unvisited.pop()
            for key, prefix in (("$id", ""), ("id", ""), ("$anchor", "#"), ("$dynamicAnchor", "#")):
                if isinstance(schema.get(key), str):
                    document, anchor = _locate(document, prefix + schema[key])
                    self._named[f"{document}#{anchor}"] = schema
            self._documents[id(schema)] = document
            unvisited += [(child, document) for child in _subschemas(schema, _MAPS_OF_SCHEMAS + _DEFINITIONS)]

    def _target(self, schema: Schema) -> Schema | None:
        """Of its `$ref`. One that leads nowhere is for llguidance to report."""
        if not isinstance(schema.get("$ref"), str):
            return None
        document, pointer = _locate(self._documents.get(id(schema), ""), schema["$ref"])
        if not pointer.startswith("/"):
            return self._named.get(f"{document}#{pointer}") or self._named.get(f"#{pointer}" if pointer else "")
        # `id` is a keyword in draft 4 only, so it may not have begun a document of its own.
        found = follow_pointer(self._named.get(f"{document}#"), pointer) or follow_pointer(self._named["#"], pointer)
        if found and id(found) not in self._documents:  # under a key that is no keyword, as OpenAPI's `components`
            self._index(found, document)
        return found

    def _visit(self, schema: Schema, depth: int) -> int:
        """Returns the number of levels from this schema down."""
        height = self._heights.get(id(schema), 1)
        if depth + height - 1 > MAX_DEPTH:
            raise SamplingParamsError("json_schema", f"nests over {MAX_DEPTH} levels, with each $ref. Flatten it.")
        if id(schema) in self._heights:
            return height
        _check_size(schema)
        self._heights[id(schema)] = 1  # for a reference back to it, which is not followed again
        self.schemas.append(schema)
        for child in filter(None, [*_subschemas(schema, _MAPS_OF_SCHEMAS), self._target(schema)]):
            height = max(height, 1 + self._visit(child, depth + 1))
        self._heights[id(schema)] = height
        return height


def _locate(document: str, reference: str) -> tuple[str, str]:
    """The document and the fragment that a reference in this document names."""
    path, _, fragment = reference.partition("#")
    try:
        return urljoin(document, path), fragment
    except ValueError:
        raise SamplingParamsError("json_schema", f"has {reference!r:.80}, which is no URI.") from None


def _check_size(schema: Schema) -> None:
    for key, kind in (("properties", dict), ("required", list), ("const", dict)):
        if isinstance(schema.get(key), kind) and len(schema[key]) > MAX_PROPERTIES:
            raise SamplingParamsError("json_schema", f"has an object of over {MAX_PROPERTIES:,} properties. Split it.")
    if isinstance(schema.get("minItems"), int | float) and schema["minItems"] > MAX_MIN_ITEMS:
        raise SamplingParamsError("json_schema", f"has a minItems of over {MAX_MIN_ITEMS:,}. Lower it.")


def _rewrite_format(schema: Schema) -> None:
    """By the standard, a format that is not known is a note, and allows any string."""
    name = schema.get("format")
    if not isinstance(name, str) or name in _FORMATS:
        return
    del schema["format"]
    if name in _NARROWER_FORMATS:
        schema["format"] = _NARROWER_FORMATS[name]
    elif version := re.fullmatch("uuid([1-8])", name):  # as Pydantic writes them
        schema["format"] = "uuid"
        schema.setdefault("pattern", f"^[0-9a-fA-F]{{8}}-[0-9a-fA-F]{{4}}-{version[1]}[0-9a-fA-F]{{3}}-[89abAB]")


def _rewrite_unique_items(schema: Schema, walk: _Walk) -> None:
    """A grammar cannot remember items, but it can list all arrays of a few possible items."""
    if "uniqueItems" not in schema:
        return
    most = schema.get("maxItems", math.inf)
    if schema["uniqueItems"] is False or most in (0, 1):
        del schema["uniqueItems"]
        return
    items = schema.get("items")
    if not isinstance(items, dict) or schema.keys() & {"enum", "prefixItems"} or not isinstance(most, int | float):
        return
    items = walk.resolve(items)
    values = [False, True] if items.get("type") == "boolean" and "enum" not in items else items.get("enum")
    if not isinstance(values, list) or schema.get("type") != "array" or len(values) > _MAX_UNIQUE_ARRAYS:
        return
    values = [value for i, value in enumerate(values) if value not in values[:i]]
    lengths = range(int(min(most, len(values))) + 1)
    if sum(math.perm(len(values), length) for length in lengths) <= _MAX_UNIQUE_ARRAYS:
        del schema["uniqueItems"]
        schema["enum"] = [list(array) for length in lengths for array in permutations(values, length)]
