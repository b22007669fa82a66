"""A JSON schema, checked against our limits and rewritten into the keywords that llguidance implements."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from itertools import permutations
from typing import Any
from urllib.parse import unquote

from pipeline.engine.sampling.params import SamplingParamsError

Schema = dict[str, Any]

# llguidance recurses through both of these, and a stack overflow would end the process.
MAX_DEPTH = 200
MAX_PROPERTIES = 1000
_MAX_UNIQUE_ARRAYS = 1000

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
        for schema in walk.schemas:
            _rewrite_format(schema)
            _rewrite_unique_items(schema, walk)
    return json.dumps(root)


def explain(message: str) -> str:
    """llguidance's message, with the way around a keyword that it does not implement."""
    if "oneOf constraints" in message:
        message = "the branches of a oneOf may overlap, so an output could match two. Write anyOf."
    elif not re.search("Unimplemented keys|min/maxProperties", message):
        return message
    return f'{message} To generate without enforcing that, put "x-guidance": {{"lenient": true}} in the schema.'


def _subschemas(schema: Schema, maps: tuple[str, ...]) -> Iterator[Schema]:
    values = [schema.get(key) for key in _SCHEMAS]
    values += [list(schema[key].values()) for key in maps if isinstance(schema.get(key), dict)]
    for value in values:
        yield from (item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict))


class _Walk:
    """Finds the schemas that an output can reach, and holds them to the limits."""

    def __init__(self, root: Schema) -> None:
        self.schemas: list[Schema] = []
        self._root = root
        self._named: dict[str, Schema] = {}  # by the `$ref` that gives its anchor or id
        self._heights: dict[int, int] = {}  # by id()
        unvisited = [root]
        while unvisited:
            schema = unvisited.pop()
            for key, prefix in (("$anchor", "#"), ("$id", ""), ("id", "")):
                if isinstance(schema.get(key), str):
                    self._named[prefix + schema[key]] = schema
            unvisited += _subschemas(schema, _MAPS_OF_SCHEMAS + _DEFINITIONS)
        self._visit(root, 1)

    def target(self, schema: Schema) -> Schema | None:
        """Of its `$ref`. One that leads nowhere is for llguidance to report."""
        reference = schema.get("$ref")
        if not isinstance(reference, str):
            return None
        if reference in self._named:
            return self._named[reference]
        document, _, pointer = reference.partition("#")
        found: Any = self._named.get(document) if document else self._root
        try:
            for step in unquote(pointer).split("/")[1:]:
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
        return found if isinstance(found, dict) else None

    def _visit(self, schema: Schema, depth: int) -> int:
        """Returns the number of levels from this schema down."""
        height = self._heights.get(id(schema), 1)
        if depth + height - 1 > MAX_DEPTH:
            raise SamplingParamsError("json_schema", f"nests over {MAX_DEPTH} levels, with each $ref. Flatten it.")
        if id(schema) in self._heights:
            return height
        for key in ("properties", "required"):
            if isinstance(schema.get(key), dict | list) and len(schema[key]) > MAX_PROPERTIES:
                raise SamplingParamsError("json_schema", f"has an object of over {MAX_PROPERTIES:,} properties.")
        self._heights[id(schema)] = 1  # for a reference back to it, which is not followed again
        self.schemas.append(schema)
        for child in filter(None, [*_subschemas(schema, _MAPS_OF_SCHEMAS), self.target(schema)]):
            height = max(height, 1 + self._visit(child, depth + 1))
        self._heights[id(schema)] = height
        return height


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
    items = walk.target(items) or items
    values = [False, True] if items.get("type") == "boolean" and "enum" not in items else items.get("enum")
    if not isinstance(values, list) or schema.get("type") != "array" or len(values) > _MAX_UNIQUE_ARRAYS:
        return
    values = [value for i, value in enumerate(values) if value not in values[:i]]
    lengths = range(int(min(most, len(values))) + 1)
    if sum(math.perm(len(values), length) for length in lengths) <= _MAX_UNIQUE_ARRAYS:
        del schema["uniqueItems"]
        schema["enum"] = [list(array) for length in lengths for array in permutations(values, length)]
