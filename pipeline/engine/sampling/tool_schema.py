"""What a tool's JSON schema says of each argument, for the syntaxes that do not write a call as JSON.

The grammar of a required call and the parser both ask here, so that a value is read back as the type it was meant as.
"""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

from pipeline.engine.sampling.json_schema import MAX_DEPTH, follow_pointer
from pipeline.engine.sampling.one_of import Schema

# The keywords that limit a value. All others are notes.
_ASSERTIONS = frozenset(
    (
        *("type", "enum", "const", "$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
        *("minLength", "maxLength", "pattern", "format"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"),
        *("contains", "properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("unevaluatedProperties", "minProperties", "maxProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    )
)
_OF_A_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}
_ALL_TYPES = frozenset(("null", "boolean", "number", "string", "array", "object"))
_TYPE_NAMES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


class PlainString(NamedTuple):
    """A string that a grammar can hold to its schema without JSON's quotes and escapes."""

    choices: list[str] | None = None
    min_length: int = 0
    max_length: int | None = None
    nullable: bool = False


class Property(NamedTuple):
    name: str
    schema: Any
    required: bool


def type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "number")


class ToolSchema:
    """A tool's `parameters`. The methods take it or one of its parts, which may be malformed."""

    def __init__(self, root: Schema) -> None:
        self.root = root

    def assertions(self, schema: Any) -> Schema:
        """The keywords that limit the value, behind a `$ref` that stands alone."""
        for _ in range(MAX_DEPTH):
            if not isinstance(schema, dict):
                return {"not": {}} if schema is False else {}
            schema = {key: value for key, value in schema.items() if key in _ASSERTIONS}
            is_reference = schema.keys() == {"$ref"} or (
                schema.keys() == {"$ref", "type"} and schema["type"] == "object"
            )
            if not is_reference or (target := self._target(schema)) is None:
                break
            schema = target | {key: value for key, value in schema.items() if key == "type"}
        return dict(schema)

    def plain_string(self, schema: Any) -> PlainString | None:
        whole = self.assertions(schema)
        schema, nullable = self._without_null(whole)
        if schema.get("type", "string") != "string":
            return None
        keywords = schema.keys() - {"type"}
        if keywords in ({"enum"}, {"const"}):
            choices = schema.get("enum", [schema.get("const")])
            if not isinstance(choices, list):
                return None
            texts = [one for one in choices if one is not None]
            # A choice with an angle bracket might hold the tag that ends it.
            plain = texts and all(isinstance(one, str) and "<" not in one for one in texts)
            lists_null = None in choices and (nullable or "type" not in schema)
            return PlainString(texts, nullable=lists_null or (nullable and "anyOf" in whole)) if plain else None
        lengths = {"minLength", "maxLength"}
        if "type" in schema and keywords <= lengths and all(type(schema[key]) is int for key in keywords):
            return PlainString(None, schema.get("minLength", 0), schema.get("maxLength"), nullable)
        return None

    def properties(self, schema: Any) -> list[Property] | None:
        """Those of an object that is limited in no other way. Else None."""
        schema = self.assertions(schema)
        declared, required = schema.get("properties", {}), schema.get("required", [])
        if schema.get("type") != "object" or not schema.keys() <= _OF_A_PLAIN_OBJECT:
            return None
        if not isinstance(declared, dict) or not isinstance(required, list):
            return None
        required = list(map(str, required))
        undeclared = {name: schema.get("additionalProperties", {}) for name in required if name not in declared}
        properties = (Property(name, value, name in required) for name, value in (declared | undeclared).items())
        return [one for one in properties if one.required or one.schema is not False]

    def argument(self, name: str) -> Any:
        """The schema of one of the tool's arguments."""
        root = self.assertions(self.root)
        declared = root.get("properties")
        return declared[name] if isinstance(declared, dict) and name in declared else root.get("additionalProperties")

    def types(self, schema: Any, depth: int = 4) -> frozenset[str]:
        """All types that a value may have, and perhaps more. An integer is a number."""
        schema = self.assertions(schema)
        if "type" in schema:
            names = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
            return frozenset("number" if name == "integer" else str(name) for name in names)
        if isinstance(schema.get("enum"), list):
            return frozenset(map(type_name, schema["enum"]))
        for keyword in ("anyOf", "oneOf", "allOf"):
            if depth and isinstance(schema.get(keyword), list):
                return frozenset().union(*(self.types(branch, depth - 1) for branch in schema[keyword]))
        return _ALL_TYPES

    def standalone(self, schema: Any) -> Schema:
        """A part as a schema of its own, in which references still lead where they did."""
        if '"$ref"' not in json.dumps(schema):
            return {"allOf": [schema]}
        text = json.dumps({"allOf": [schema], "$defs": {"tool": self.root}})
        return dict(json.loads(re.sub(r'"\$ref": "#(?=[/"])', '"$ref": "#/$defs/tool', text)))

    def _target(self, schema: Schema) -> Schema | None:
        reference = schema["$ref"]
        is_pointer = isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))
        return follow_pointer(self.root, reference[1:]) if is_pointer else None

    def _without_null(self, schema: Schema) -> tuple[Schema, bool]:
        """An optional value's schema, in either of the usual spellings, and whether it was one."""
        if schema.get("type") in (["string", "null"], ["null", "string"]):
            return schema | {"type": "string"}, True
        if schema.keys() == {"anyOf"} and isinstance(schema["anyOf"], list):
            others = [one for one in map(self.assertions, schema["anyOf"]) if one != {"type": "null"}]
            if len(others) == 1 and len(schema["anyOf"]) == 2:
                return others[0], True
        return schema, False
