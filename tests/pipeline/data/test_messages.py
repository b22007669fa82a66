import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.data.chat import Renderer
from pipeline.data.dataset_config import OpenAiBatchConfig
from tests.support.chats import CALL, EXPECTED, ROWS, TEMPLATE, TOOLS
from tests.support.sources import Read, assistant, read_path, user
from tests.support.tiny import tiny_tokenizer


def rendered(sample, template=TEMPLATE):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    assert sample.error is None
    return Renderer(tokenizer, {}).first_prompt(sample)


def expected_tokens():
    return tiny_tokenizer().apply_chat_template(EXPECTED, TOOLS, chat_template=TEMPLATE, return_dict=False)


@pytest.mark.parametrize("format", ROWS)
def test_each_formats_chat_gives_the_tokens_of_transformers(read, format):
    assert rendered(read([ROWS[format]]).samples[0]).tokens == expected_tokens()


@pytest.mark.parametrize("format", ["openai", "openai's functions"])
def test_so_does_a_request_of_a_batch_file(tmp_path, format):
    (tmp_path / "in.jsonl").write_text(json.dumps({"url": "/v1/chat/completions", "body": ROWS[format]}))
    assert rendered(Read(OpenAiBatchConfig(str(tmp_path / "in.jsonl"))).samples[0]).tokens == expected_tokens()


@pytest.mark.parametrize("format", ["sharegpt", "llama-factory"])
def test_so_does_parquet_where_only_the_nulls_that_arrow_added_are_dropped(tmp_path, format):
    pq.write_table(pa.Table.from_pylist([ROWS[format]]), tmp_path / "in.parquet")
    assert rendered(read_path(tmp_path / "in.parquet").samples[0]).tokens == expected_tokens()


@pytest.mark.parametrize("stored", ["reasoning", "reasoning_content", "thinking"])
def test_reasoning_reaches_a_template_under_each_name(read, stored):
    (sample,) = read([{"messages": [user("a"), assistant("b") | {stored: "hm"}, user("c")]}]).samples
    template = "{% set m = messages[1] %}{{ m.reasoning }} {{ m.reasoning_content }} {{ m.thinking }}"
    assert rendered(sample, template).text == "hm hm hm"


@pytest.mark.parametrize("calls", [[], "[]", "", None, float("nan")])
def test_an_answer_with_no_calls_is_a_plain_one(read, calls):
    (sample,) = read([{"messages": [user("a"), assistant("b") | {"tool_calls": calls}, user("c")]}]).samples
    assert sample.turns == [[user("a"), assistant("b"), user("c")]]


@pytest.mark.parametrize(("given", "shown"), [("", "{}"), ('{"a":1.50}', '{"a": 1.5}'), ('{"a":', '"{\\"a\\":"')])
def test_arguments_are_parsed_if_they_are_json(read, given, shown):
    answer = assistant("") | {"tool_calls": [{"name": "f", "arguments": given}]}
    (sample,) = read([{"messages": [user("a"), answer, user("c")]}]).samples
    assert rendered(sample, "{{ messages[1].tool_calls[0].function.arguments | tojson }}").text == shown


def test_sharegpt_may_make_several_calls_at_once(read):
    chat = [
        user("a"),
        {"from": "function_call", "value": json.dumps([CALL, CALL])},
        {"from": "tool", "value": {"é": 1}},
    ]
    _, answer, result = read([{"conversations": chat}]).samples[0].turns[0]
    assert answer == assistant("") | {"tool_calls": [{"type": "function", "function": CALL}] * 2}
    assert result == {"role": "tool", "content": '{"é": 1}'}


@pytest.mark.parametrize(
    "parts",
    [
        [{"type": "text", "text": "Translate to French"}, {"type": "text", "text": "good morning"}],
        [{"type": "text", "value": "Translate to French"}, {"type": "input_text", "text": "good morning"}],
        ["Translate to French", "good morning"],
    ],
)
def test_parts_are_joined_by_a_line_break(read, parts):
    assert read([{"messages": [user(parts)]}]).prompts == ["Translate to French\ngood morning"]


@pytest.mark.parametrize(
    ("message", "error"),
    [
        ({"from": "function_call", "value": "weather()"}, "bad_prompt: a tool call of message 1"),
        (assistant("") | {"tool_calls": [{"function": "f"}]}, "bad_prompt: a tool call of message 1"),
        (assistant([{"type": "text"}]), "bad_prompt: a part 'text' of message 1"),
        (user([{"type": "image_url", "value": "a.png"}]), "unsupported: message 1 has a part 'image_url'"),
        (user(float("nan")), "bad_prompt: the content of message 1"),
    ],
)
def test_a_malformed_message_is_its_rows_error(read, message, error):
    assert read([{"messages": [user("a"), message, user("c")]}]).samples[0].error.startswith(error)


@pytest.mark.parametrize("column", ["question", "turns"])
def test_a_list_of_lists_of_messages_is_the_turns_of_a_chat(read, column):
    turns = [[{"role": "system", "content": "s"}, user("a")], [user("b")]]
    assert read([{column: turns}]).samples[0].turns == turns
    assert read([{column: turns}], turns=1).samples[0].turns == turns[:1]


@pytest.mark.parametrize("result", ["", None])
def test_a_tool_may_return_nothing(read, result):
    chat = [user("a"), assistant(None) | {"function_call": CALL}, {"role": "function", "content": result}]
    assert read([{"messages": chat}]).samples[0].turns[0][-1] == {"role": "tool", "content": ""}
