import json
from enum import Enum
from pathlib import Path

import jsonschema
import pydantic
import pytest

from pipeline.engine.sampling.json_schema import MAX_DEPTH, MAX_PROPERTIES
from tests.support.engines import generate, make_engine, opened, request

Colour = Enum("Colour", {name: name for name in ("red", "green", "blue")})
LENIENT = {"x-guidance": {"lenient": True}}


class Order(pydantic.BaseModel, extra="forbid"):
    id: pydantic.UUID4
    file: Path
    colours: set[Colour]
    format: set[bool]


def chain(length, link="#/$defs/d{}"):
    links = {
        f"d{i}": {"$anchor": f"d{i}", "type": "array", "items": {"$ref": link.format(i + 1)}} for i in range(length)
    }
    return {"$defs": links | {f"d{length}": {"$anchor": f"d{length}", "type": "null"}}, "$ref": "#/$defs/d0"}


def optional(count):
    properties = {f"p{i}": {"type": "boolean"} for i in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def answers(model, schema, count=4):
    closing = dict.fromkeys(opened(model)[1].encode('"]}', add_special_tokens=False), 100)
    settings = {"json_schema": schema, "max_tokens": 300, "temperature": 30, "logit_bias": closing}
    return generate(make_engine(model), [request([5], seed, **settings) for seed in range(count)])


def test_pydantic_reads_what_its_schema_gives(tiny_model):
    for one in answers(tiny_model, Order.model_json_schema()):
        Order.model_validate_json(one.text)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True, "minItems": 3},
        {"type": "array", "items": {"type": "null"}, "uniqueItems": False},
        {"type": "string", "format": "phone", "maxLength": 3},
        {"oneOf": [{"type": "null"}, {"type": "boolean"}]},
        {"const": {"format": "phone", "uniqueItems": False}},
        {"type": "array", "items": {"$ref": "#"}, "maxItems": 1, "uniqueItems": True},
        chain(MAX_DEPTH // 2 - 1),
        optional(600),
        optional(MAX_PROPERTIES) | {"required": ["p0"]},
    ],
)
def test_outputs_are_valid(tiny_model, schema):
    for one in answers(tiny_model, schema):
        assert one.finish_reason == "stop", one.error
        jsonschema.Draft202012Validator(schema).validate(json.loads(one.text))


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("uniqueItems", {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}),
        ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}),
        ("not", {"type": "boolean", "not": {"const": True}}),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_named_with_the_key_that_relaxes_it(tiny_model, keyword, schema):
    [refused], [relaxed] = answers(tiny_model, schema, 1), answers(tiny_model, schema | LENIENT, 1)
    assert keyword in refused.error
    assert json.dumps(LENIENT)[1:-1] in refused.error
    assert relaxed.error is None


@pytest.mark.parametrize(
    ("schema", "limit"),
    [
        (chain(2000), "200 levels"),
        (chain(2000, "#d{}") | LENIENT, "200 levels"),
        (optional(MAX_PROPERTIES + 1), "1,000 properties"),
        ({"required": list(map(str, range(50_000)))}, "1,000 properties"),
    ],
)
def test_a_schema_past_a_limit_is_a_bad_setting(tiny_model, schema, limit):
    [found] = answers(tiny_model, schema, 1)
    assert found.error.startswith("bad_setting: sampling.json_schema")
    assert limit in found.error
