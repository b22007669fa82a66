import json
import random

import pytest
from transformers.utils.chat_parsing import parse_response

from pipeline.generation.parsing.tool_calls import MalformedCallError, split_calls
from pipeline.model.response_format import CallSyntax
from tests.support.responses import FAMILIES, FamilyModel, family_model, save_family, tool
from tests.support.tiny import TEMPLATE

STRING = {"type": "string"}
TOOLS = [
    tool(
        "get-weather",
        town=STRING,
        zip=STRING,
        code=STRING,
        days={"type": "integer"},
        metric={"type": "boolean"},
        note={"anyOf": [STRING, {"type": "null"}]},
        where={"type": "object", "properties": {"max-depth": {"type": "number"}}},
        tags={"type": "array", "items": STRING},
    ),
    tool("now"),
]
ARGUMENTS = {
    "town": 'Zürich, "a:b" {x} </tool_call> <think>',
    "zip": "8001",
    "code": "  if x:\n    y\\n\n",
    "days": 3,
    "metric": True,
    "note": None,
    "where": {"max-depth": -1.5},
    "tags": ["True", "a,b"],
}
CALLS = [("get-weather", ARGUMENTS), ("now", {})]
WRITE_CALLS = sorted(FAMILIES.keys() - {"smollm3"})  # its template leaves calls to the content, in Qwen's syntax
CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


@pytest.fixture
def model(tmp_path_factory, name):
    return family_model(tmp_path_factory, name)


def message(content="", reasoning=None, calls=()):
    wrapped = [{"id": "abcdefghi", "type": "function", "function": {"name": n, "arguments": a}} for n, a in calls]
    fields = {"reasoning_content": reasoning, "tool_calls": wrapped}
    return {"role": "assistant", "content": content} | {key: value for key, value in fields.items() if value}


def calls_of(parsed):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in parsed.tool_calls]


@pytest.mark.parametrize("name", FAMILIES)
def test_an_answer_is_read_back_as_its_chat_template_wrote_it(model, name):
    reasoning = "Let me\n\nthink." if FAMILIES[name].reasons else None
    assert model.parse(model.written(message("It is\n4.", reasoning))) == (reasoning, "It is\n4.", [])


@pytest.mark.parametrize("name", WRITE_CALLS)
def test_calls_are_read_back_as_their_chat_template_wrote_them(model, name):
    family = FAMILIES[name]
    reasoning, calls = "Look it up." if family.reasons else None, CALLS if family.parallel else CALLS[:1]
    parsed = model.parse(model.written(message("", reasoning, calls), TOOLS), TOOLS)
    assert (parsed.reasoning, parsed.answer, calls_of(parsed)) == (reasoning, "", calls)


@pytest.mark.parametrize("name", WRITE_CALLS)
def test_a_call_that_is_cut_off_is_never_read_as_another(model, name):
    calls = [("get-weather", {"town": "Bern", "days": 12})]
    tokens = model.written(message("", "Hm." if FAMILIES[name].reasons else None, calls), TOOLS)
    outcomes = [model.parse(tokens[:length], TOOLS) for length in range(1, len(tokens))]
    assert all(calls_of(parsed) in ([], calls) for parsed in outcomes if parsed.tool_calls is not None)
    cut_in_the_arguments = [parsed for parsed in outcomes if parsed.answer.endswith("Ber")]
    assert [parsed.tool_calls for parsed in cut_in_the_arguments] == [None]


@pytest.mark.parametrize("name", ["smollm3"])
@pytest.mark.parametrize(
    ("output", "settings", "expected"),
    [
        ("<think>\na\n</think>\nb<|im_end|>", {}, ("a", "b", 0)),
        ("\n<think>a</think>b", {}, ("a", "b", 0)),
        ("<think>\nnever ends " + CALL, {}, ("never ends " + CALL, "", 0)),
        ("<think>\n\n</think>\nb", {}, (None, "b", 0)),
        ("The tag <think> opens, and </think> closes.", {}, (None, "The tag <think> opens, and </think> closes.", 0)),
        (f"<think>a</think>\nFirst\n{CALL}\n{CALL}\nthen<|im_start|>", {}, ("a", "First\n\n\nthen", 2)),
        ("<think>a</think>b<|im_start|>c<|im_end|>", {"keep_special_tokens": True}, ("a", "b<|im_start|>c", 0)),
        ("<think>a</think>one two", {"stop": "wo"}, ("a", "one t", 0)),
        ("<think>a</think>one two", {"stop": "</think>"}, ("a", "", 0)),
        ("<think>a</think>one\n\ntwo", {"stop": "\nt"}, ("a", "one", 0)),
        (CALL + "more", {"stop": "</tool_call>"}, (None, "", 1)),
        (f"<think>a</think>\n {CALL} ", {"regex": ".*", "thinking_budget": 9}, ("a", f" {CALL} ", 0)),
        ("<think>a</think>b", {"regex": ".*"}, (None, "<think>a</think>b", 0)),
    ],
)
def test_where_the_reasoning_and_the_answer_lie(model, output, settings, expected):
    reasoning, answer, calls = model.parse(output, **settings)
    assert (reasoning, answer, len(calls)) == expected


@pytest.mark.parametrize("name", ["qwen3_5_think"])
def test_the_prompt_says_whether_the_output_begins_as_reasoning(model):
    assert model.parse("a") == ("a", "", [])
    assert model.parse("a", variables={"enable_thinking": False}) == (None, "a", [])


@pytest.mark.parametrize("name", ["qwen3"])
def test_a_closing_tag_in_ordinary_tokens_ends_nothing(model):
    tokens = [*model.encode("<think>a</thi"), *model.encode("nk>b</think>c")]
    assert model.parse(tokens) == ("a</think>b", "c", [])


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("qwen3", '<tool_call>{"name": "now", "arguments": {"a": NaN}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "now", "arguments": [1]}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "now", "args": {"a": 1}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": 5}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "now"} and more</tool_call>'),
        ("qwen3", CALL + "<tool_call>now()</tool_call>"),
        ("qwen3", "<tool_call>" + "[" * 3000),
        ("qwen3_5_think", "</think><tool_call><function=now>junk</function></tool_call>"),
        ("llama3_1", '<|python_tag|>brave_search.call(query="a")'),
        ("mistral_7b_v0_3", "[TOOL_CALLS] []"),
        ("gemma4_v10", "<|tool_call>call:now{a:b}<tool_call|>"),
        ("gptoss", "<|channel|>analysis to=python code<|message|>print(1)"),
    ],
    ids=lambda value: value[:40],
)
def test_a_malformed_call_stays_in_the_answer(model, output):
    text = model.tokenizer.decode(model.encode(output.removeprefix("</think>")), skip_special_tokens=True)
    assert model.parse(output, TOOLS) == (None, text.strip(), None)


@pytest.mark.parametrize("name", ["qwen3"])
def test_arguments_keep_their_numbers_and_can_be_stored(model):
    arguments = r'{"a": 1e999, "b": 0.10000000000000000001, "c": "é\ud800"}'
    [call] = model.parse(f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>').tool_calls
    assert call == {"type": "function", "function": {"name": "f", "arguments": arguments}}


@pytest.mark.parametrize("name", ["llama3_1"])
def test_llamas_json_is_a_call_only_where_there_are_tools(model):
    text = '{"name": "now", "parameters": {}}'
    assert model.parse(text) == (None, text, [])
    assert calls_of(model.parse(f"{text}; {text}", TOOLS)) == [("now", {})] * 2
    assert calls_of(model.parse(f"<|python_tag|>{text}<|eom_id|>")) == [("now", {})]


@pytest.mark.parametrize("name", ["gptoss"])
def test_harmony_as_the_model_writes_it_with_a_preamble(model):
    parsed = model.parse(
        "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>commentary<|message|>Looking.<|end|>"
        "<|start|>assistant<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}<|call|>"
    )
    assert (parsed.reasoning, parsed.answer, calls_of(parsed)) == ("a", "Looking.", [("now", {})])


@pytest.mark.parametrize("syntax", [syntax for syntax in CallSyntax if syntax is not CallSyntax.HARMONY])
def test_any_text_is_read_or_is_malformed(syntax):
    tags = "<tool_call> </tool_call> <function=f> </function> <parameter=a> </parameter> [TOOL_CALLS] [ARGS]"
    others = '<|tool_call>call:f <tool_call|> <|"|> <|python_tag|> {"name":"f" { } [ ] " a: , 1 \\ f'
    pieces = tags.split() + others.split()
    draws, malformed = random.Random(0), 0
    for _ in range(1500):
        try:
            json.dumps(split_calls("".join(draws.choices(pieces, k=draws.randrange(12))), syntax, {}))
        except MalformedCallError:
            malformed += 1
    assert 0 < malformed < 1500


def test_another_format_is_read_by_the_tokenizers_own_response_template(tmp_path):
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {
        "thinking": {"open": "((", "close": "))"},
        "tool_calls": {"open_pattern": r"@(?P<name>\w+)", "close": ";", "content": "json", "repeats": True},
        "content": {},
    }
    fields["tool_calls"]["transform"] = call
    template = {"start_anchor": "<|assistant|>", "fields": fields}
    file = save_family(tmp_path, "qwen2_5") / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"response_template": template}))
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    model, output = FamilyModel(tmp_path), '((a)) b @f{"x": 1};'
    parsed, theirs = model.parse(output), parse_response(output, template, prefix="")
    assert (parsed.reasoning, parsed.answer) == (theirs["thinking"], theirs["content"]) == ("a", "b")
    assert calls_of(parsed) == [("f", {"x": 1})]
    assert model.parse("@f{x;") == (None, "@f{x;", None)
