from dataclasses import replace

import pytest

from pipeline.data.reading import Reading
from pipeline.rules import CURRENT_RULES
from tests.support.sources import assistant, user

READING = Reading("custom_id", rows="openai", rules_version=CURRENT_RULES.version)
F, G = ({"type": "function", "function": {"name": name}} for name in "fg")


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
        ({"skip_special_tokens": False}, {"keep_special_tokens": True}),
        ({"thinking_token_budget": 0}, {"thinking_budget": 0}),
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


def allowing(mode):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [G]}}


@pytest.mark.parametrize(
    ("body", "shown", "required"),
    [
        ({}, [F, G], None),
        ({"tool_choice": "none"}, None, None),
        ({"tool_choice": "required"}, [F, G], {"tools": [F, G], "parallel": True}),
        ({"tool_choice": "required", "parallel_tool_calls": False}, [F, G], {"tools": [F, G], "parallel": False}),
        ({"tool_choice": G}, [F, G], {"tools": [G], "parallel": False}),
        ({"tool_choice": allowing("auto")}, [G], None),
        ({"tool_choice": allowing("required")}, [F, G], {"tools": [G], "parallel": True}),
        (
            {"tools": None, "functions": [{"name": "f"}], "function_call": {"name": "f"}},
            [F],
            {"tools": [F], "parallel": False},
        ),
    ],
)
def test_tool_choice_says_which_tools_are_shown_and_which_must_be_called(body, shown, required):
    sample = chat(**{"tools": [F, G]} | body)
    assert sample.error is None
    assert (sample.template_args.get("tools"), sample.sampling.get("required_call")) == (shown, required)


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
        (chat(tool_choice="required"), "body.tool_choice asks for a call, but the request has no tools"),
        (chat(tools=[F], tool_choice="any"), "body.tool_choice must be"),
        (chat(tools=[F], tool_choice=G), "names 'g', which is none"),
        (chat(tools=[F], tool_choice="none", function_call="auto"), "differ"),
        (chat(function_call={"name": "f"}), "body.function_call"),
        (chat(tools=["f"]), "Correct the request's body"),
        (chat(chat_template_kwargs=[1]), "Correct the request's body"),
        (chat(skip_special_tokens="no"), "body.skip_special_tokens"),
        (chat(continue_final_message=True), "must be the assistant's"),
        (chat(add_generation_prompt=False), "body.add_generation_prompt"),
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
        (text(prompt=[[1], [2]]), "one list of token ids"),
        (text(url="/v1/embeddings"), "/v1/embeddings"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_that_rows_error(sample, named):
    assert named in sample.error


@pytest.mark.parametrize(("prompt", "token_ids"), [([5, 6], [5, 6]), ([[5, 6]], [5, 6]), ([5], [5]), ([[5]], [5])])
def test_a_completion_request_may_give_token_ids_unless_a_released_run_refused_them(prompt, token_ids):
    sample = text(prompt=prompt)
    assert (sample.token_ids, sample.text, sample.protocol, sample.error) == (token_ids, None, {"max_tokens": 16}, None)
    request = {"custom_id": "c", "url": "/v1/completions", "body": {"prompt": prompt}}
    refusal = "unsupported: the prompt must be one text, not token ids or several. Make a request of each."
    assert replace(READING, rules_version=1).sample(0, request).error == refusal
