import json

import jsonschema
import numpy as np
import pytest

from pipeline.engine.sampling.compiled_params import ParamsCompiler
from pipeline.engine.sampling.params import SamplingParams, SamplingParamsError
from tests.support.engines import opened
from tests.support.responses import FAMILIES, family_model, tool

SHORT = {"type": "string", "maxLength": 3}
NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}, "additionalProperties": False}
AWKWARD = [
    tool("texts", a={"type": "string", "minLength": 2, "maxLength": 4}, b={"enum": ["1", "12", "None"]}, c=SHORT),
    tool("free", text={"type": "string"}, anything={"description": "It has no type."}),
    tool("formats", day={"type": "string", "format": "date"}, zip={"type": "string", "pattern": "^[0-9]{2}$"}),
    tool("unions", a={"anyOf": [SHORT, {"type": "integer", "minimum": 10}]}, b={"type": ["string", "null"]} | SHORT),
    tool("optional", ["m"], z={"type": "boolean"}, m={"const": "x"}, a={"enum": [1, "1", None]}),
    tool(
        "nested", items={"type": "array", "items": tool("", ["k"], k=SHORT, **{"a b": SHORT})["function"]["parameters"]}
    ),
    tool("tree.walk-2", root={"$ref": "#/$defs/node"}, same={"$ref": "#/properties/root"}),
    {"type": "function", "function": {"name": "nothing", "description": "It has no parameters."}},
]
AWKWARD[-2]["function"]["parameters"]["$defs"] = {"node": NODE}
SCHEMAS = {one["function"]["name"]: one["function"].get("parameters", {"maxProperties": 0}) for one in AWKWARD}


@pytest.fixture
def model(tmp_path_factory, name):
    return family_model(tmp_path_factory, name)


def compiled(model, tools, parallel=False, **settings):
    params = SamplingParams().updated({"required_call": {"tools": tools, "parallel": parallel}, **settings})
    return ParamsCompiler(model.checkpoint, model.tokenizer).compile(params)


def random_output(model, cursor, draws):
    """Any allowed tokens, with a liking for those that end something."""
    weights = np.ones(len(model.tokenizer))
    weights[[*model.encode('"]},'), *model.tokenizer.added_tokens_decoder]] = 40
    output = []
    while not output or output[-1] not in model.checkpoint.end_tokens:
        cursor.seek(output)
        allowed = np.unpackbits(cursor.mask(output).view(np.uint8), bitorder="little")[: len(weights)] * weights
        token = int(draws.choice(len(weights), p=allowed / allowed.sum()))
        output = [*output, token]
        closing = [*output, *model.encode("\n</parameter>")]  # no random walk would find it
        if draws.random() < 0.2 and "<parameter=" in model.tokenizer.decode(output) and accepts(cursor, closing):
            output = closing
    return output


def accepts(cursor, tokens):
    cursor.seek([])
    return not cursor.draft_masks([], np.array(tokens), np.arange(len(tokens)) - 1)[1]


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"qwen2_5", "smollm3"}))
def test_whatever_the_grammar_allows_is_a_call_that_fits_its_tool(model):
    draws = np.random.default_rng(0)
    for wanted in AWKWARD:
        tools = [wanted, AWKWARD[-1]] if wanted is AWKWARD[4] else [wanted]
        params = compiled(
            model, tools, parallel=len(tools) > 1, thinking_budget=3 if model.parser.reads_reasoning else None
        )
        for _ in range(3):
            output = random_output(model, params.cursor(model.prompt().tokens), draws)
            parsed = model.parse(output, required_call={"tools": tools})
            assert (bool(parsed.tool_calls), parsed.answer) == (True, ""), model.tokenizer.decode(output)
            for call in parsed.tool_calls:
                name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
                assert name in [one["function"]["name"] for one in tools]
                jsonschema.validate(arguments, SCHEMAS[name], format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"smollm3"}))
def test_the_grammar_allows_what_the_chat_template_writes_and_no_other_value(model, name):
    place = tool("", lat={"type": "number"}, label={"type": "string"})["function"]["parameters"]
    tools = [
        tool("now"),
        tool(
            "weather",
            ["town"],
            town={"type": "string"},
            unit={"type": "string", "enum": ["C", "F"]},
            days={"type": "integer", "maximum": 9},
            hourly={"type": "boolean"},
            near={"type": "array", "items": place},
        ),
    ]
    right = {"town": 'Zü"rich\n', "unit": "C", "days": 3, "hourly": True, "near": [{"lat": 1.5, "label": "a"}]}
    family, params = FAMILIES[name], compiled(model, tools, parallel=True)

    def is_allowed(arguments):
        call = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        message = {"role": "assistant", "content": "", "tool_calls": [call] * (1 + family.parallel)}
        tokens = model.written(message | ({"reasoning_content": "Hm."} if family.reasons else {}), tools)
        return accepts(params.cursor(model.prompt(tools).tokens), tokens)

    assert is_allowed(right)
    assert is_allowed({"town": ""})
    assert not any(map(is_allowed, [right | {"days": 10}, right | {"unit": "K"}, {"unit": "C"}, right | {"x": 1}]))


@pytest.mark.parametrize(
    ("name", "parameters", "named"),
    [
        ("qwen3", {"properties": {"a": {"not": {"const": 1}}}}, "cannot be compiled.*not"),
        ("gemma4_v10", {"properties": {"a": {"$ref": "#/nowhere"}}}, "cannot be compiled"),
        ("qwen3_5_think", {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, "XML: that of f"),
        ("qwen3", {"required": list(map(str, range(1001)))}, "has a tool whose schema has an object of over"),
        ("qwen3", {"type": "array"}, "schema of an object"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(model, parameters, named):
    with pytest.raises(SamplingParamsError, match=f"sampling.required_call .*{named}"):
        compiled(model, [{"name": "f", "parameters": parameters}])


def test_a_model_with_no_known_syntax_cannot_be_made_to_call(tiny_model):
    params = SamplingParams().updated({"required_call": {"tools": [tool("f")]}})
    with pytest.raises(SamplingParamsError, match="known syntax of tool calls"):
        ParamsCompiler(*opened(tiny_model)).check(params)
