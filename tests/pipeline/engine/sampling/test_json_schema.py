import json
from enum import Enum
from itertools import product
from pathlib import Path
from random import Random

import jsonschema
import pydantic
import pytest

from pipeline.engine.sampling.json_schema import MAX_DEPTH, MAX_PROPERTIES, prepare_schema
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


def chain_of_ids(length):
    links = {f"d{i}": {"$id": f"https://a.invalid/d{i}", "items": {"$ref": f"d{i + 1}"}} for i in range(length)}
    return {"$id": "https://a.invalid/top", "$defs": links | {"end": {"$id": f"d{length}"}}, "$ref": "d0"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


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
        {"oneOf": [{"const": 1}, {"enum": [2, 3]}]},
        {"$defs": {"a": record(a={"const": 1})}, "oneOf": [{"$ref": "#/$defs/a"}, {"type": "null"}]},
        {"oneOf": [record(kind={"const": 1}), record(kind={"const": 2})]},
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
        ("oneOf", {"oneOf": [{"const": 1}, {"enum": [1.0, 2]}]}),
        ("oneOf", {"oneOf": [record(a={"type": "null"}), record(a={"type": "null"}, b={"type": "null"})]}),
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
        (chain_of_ids(2000), "200 levels"),
        (json.loads('{"items":' * 127 + "{}" + "}" * 127), "127 levels"),
        ({"type": "array", "minItems": 10**6}, "100,000"),
        ({"prefixItems": [{"type": "null"}] * 20_000}, "too large for a grammar"),
        (optional(MAX_PROPERTIES + 1), "1,000 properties"),
        ({"required": list(map(str, range(50_000)))}, "1,000 properties"),
    ],
)
def test_a_schema_past_a_limit_is_a_bad_setting(tiny_model, schema, limit):
    [found] = answers(tiny_model, schema, 1)
    assert found.error.startswith("bad_setting: sampling.json_schema")
    assert limit in found.error


def test_a_rewritten_one_of_allows_only_values_that_match_exactly_one_branch():
    random, leaves = (
        Random(0),
        [{}, {"const": 1}, {"enum": [1, 2]}, {"const": 2}, {"type": "null"}, {"type": "integer"}],
    )
    scalars = [None, 1, 2]
    objects = [{k: v for k, v in zip("ab", pair, strict=True) if v != 0} for pair in product([0, *scalars], repeat=2)]

    def part():
        keys = {"type": "object", "required": random.choice([["a"], ["b"], ["a"], ["b"], ["a", "b"]])}
        keys["properties"] = {name: random.choice(leaves) for name in "ab"}
        return {key: value for key, value in keys.items() if random.random() < 0.7}

    narrowed = 0
    for _ in range(400):
        schema = part() | {"oneOf": [part(), part() if random.random() < 0.8 else random.choice(leaves)]}
        text = prepare_schema(json.dumps(schema))
        before, after = map(jsonschema.Draft202012Validator, (schema, json.loads(text)))
        assert all(before.is_valid(value) for value in scalars + objects if after.is_valid(value)), schema
        narrowed += "allOf" in text
    assert narrowed > 5


def test_of_two_properties_exactly_one_is_written(tiny_model):
    schema = optional(2) | {"oneOf": [{"required": ["p0"]}, {"required": ["p1"]}]}
    assert {tuple(json.loads(one.text)) for one in answers(tiny_model, schema, 12)} == {("p0",), ("p1",)}
