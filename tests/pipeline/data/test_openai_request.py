import pytest

from pipeline.data.reading import Reading
from pipeline.rules import CURRENT_RULES
from tests.support.sources import assistant, user

READING = Reading("custom_id", rows="openai", rules_version=CURRENT_RULES.version)


def chat(**body):
    body = {"model": "gpt", "messages": [user("a")]} | body
    return READING.sample(0, {"custom_id": "c", "method": "POST", "url": "/v1/chat/completions", "body": body})


def text(url="/v1/completions", **body):
    return READING.sample(0, {"custom_id": "c", "method": "POST", "url": url, "body": {"prompt": "a"} | body})


@pytest.mark.parametrize(
    ("body", "sampling"),
    [
        ({"max_completion_tokens": 5, "stop": "x", "top_k": 3}, {"max_tokens": 5, "stop": "x", "top_k": 3}),
        ({"store": True, "service_tier": "flex", "prompt_cache_retention": "24h"}, {}),
        ({"function_call": "none", "skip_special_tokens": True}, {}),
        ({"top_p": 0}, {"top_p": 1, "top_k": 1}),
        ({"top_p": 0.0, "top_k": 40}, {"top_p": 1, "top_k": 1}),
        ({"logprobs": True}, {"logprobs": 0}),
        ({"logprobs": True, "top_logprobs": 2}, {"logprobs": 2}),
        ({"logprobs": False, "stream": False, "tools": [], "user": "me", "temperature": None}, {}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": None}}}},
            {"json_schema": {"const": None}},
        ),
    ],
)
def test_a_requests_fields_become_its_settings(body, sampling):
    sample = chat(seed=7, **body)
    assert (sample.error, sample.seed, sample.sampling) == (None, 7, sampling)


def test_a_completion_request_is_a_raw_prompt_with_that_endpoints_default_length():
    sample = text(prompt=["a "], logprobs=0)
    assert (sample.text, sample.sampling, sample.protocol) == ("a ", {"logprobs": 0}, {"max_tokens": 16})


@pytest.mark.parametrize("variables", [{"enable_thinking": False}, '{"enable_thinking": false}'])
def test_a_requests_variables_and_a_messages_name_reach_the_template(variables):
    messages = [user("a") | {"name": "ann"}]
    sample = chat(chat_template_kwargs=variables, messages=messages)
    assert (sample.error, sample.turns, sample.template_args) == (None, [messages], {"enable_thinking": False})


def test_a_chat_is_answered_as_it_stands():
    messages = [{"role": "developer", "content": "s"}, user("a"), assistant("b")]
    assert chat(messages=messages).turns == [[{"role": "system", "content": "s"}, *messages[1:]]]


@pytest.mark.parametrize(
    ("sample", "named"),
    [
        (chat(tools=[{"type": "function"}], tool_choice="required"), "body.tool_choice"),
        (chat(function_call={"name": "f"}), "body.function_call"),
        (chat(skip_special_tokens=False), "body.skip_special_tokens"),
        (text(chat_template_kwargs={"a": 1}), "body.chat_template_kwargs"),
        (chat(stream=True), "body.stream"),
        (chat(reasoning_effort="low"), "body.reasoning_effort"),
        (chat(temprature=0), "body.temprature"),
        (chat(prompt="a"), "body.prompt"),
        (chat(top_logprobs=2), "needs logprobs"),
        (chat(max_tokens=1, max_completion_tokens=2), "differ"),
        (chat(response_format={"type": "grammar"}), "grammar"),
        (chat(messages=[user("a") | {"audio": {"id": "x"}}]), "`audio` of message 0"),
        (chat(messages=[user([{"type": "image_url"}])]), "image_url"),
        (chat(messages=[]), "no message"),
        (text(echo=True), "body.echo"),
        (text(best_of=2), "body.best_of"),
        (text(prompt=["a", "b"]), "one text"),
        (text(url="/v1/embeddings"), "/v1/embeddings"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_that_rows_error(sample, named):
    assert named in sample.error
