"""SmolLM3-3B reasons and calls a tool, in one job: `pytest -s tests/long/real_reasoning.py`. It fetches 6 GB."""

import json

import jsonschema
import pytest
from openai.types.chat import ChatCompletion

from tests.support.engines import opened
from tests.support.jobs import Jobs, Result
from tests.support.responses import tool
from tests.support.sources import user

MODEL = "HuggingFaceTB/SmolLM3-3B"
BUDGET = 16
WEATHER = tool("get_weather", city={"type": "string"})
SUM = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"], "additionalProperties": False}


def ask(mode, question, **body):
    """A system message of its own replaces the template's long one."""
    return {"messages": [{"role": "system", "content": f"Be brief. {mode}"}, user(question)], "temperature": 0} | body


REQUESTS = {
    "budget": ask("/think", "What is 17 + 25?", thinking_token_budget=BUDGET),
    "schema": ask(
        "/think",
        "What is 17 + 25? Answer in JSON.",
        thinking_token_budget=BUDGET,
        response_format={"type": "json_schema", "json_schema": {"name": "sum", "schema": SUM}},
    ),
    "auto": ask("/no_think", "What is the weather in Paris?", tools=[WEATHER]),
    "required": ask("/no_think", "I live in Oslo. Hello!", tools=[WEATHER], tool_choice="required"),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    rows = [{"custom_id": name, "url": "/v1/chat/completions", "body": body} for name, body in REQUESTS.items()]
    jobs = Jobs(MODEL, tmp_path_factory.mktemp("reasoning"))
    folder = jobs.new_folder()
    keys = ("dataset=openai-batch", "output.export=openai-batch", "sampling.max_tokens=48", "drafter=suffix")
    with jobs.start(rows, *keys, folder=folder) as driver:
        assert driver.wait(3600) == 0, driver.stderr
    return Result(folder)


@pytest.fixture(scope="module")
def choices(run):
    lines = map(json.loads, (run.folder / "exports/openai-batch.jsonl").read_text().splitlines())
    found = {line["custom_id"]: ChatCompletion.model_validate(line["response"]["body"]).choices[0] for line in lines}
    for name, choice in found.items():
        print(f"\n--- {name}: {choice.finish_reason}\n{choice.message.to_json()}")
    return found


@pytest.mark.parametrize("name", ["budget", "schema"])
def test_the_reasoning_is_split_off_and_keeps_its_budget(run, choices, name):
    [row] = (row for row in run.rows if row["id"] == name)
    tokenizer, tokens = opened(MODEL)[1], row["token_ids"]
    assert [tokens[0], tokens[BUDGET + 1]] == tokenizer.encode("<think></think>", add_special_tokens=False)
    assert choices[name].message.reasoning == tokenizer.decode(tokens[1 : BUDGET + 1]).strip()
    assert "42" in choices[name].message.content
    assert "think>" not in choices[name].message.content


def test_the_schema_holds_for_the_answer_after_the_reasoning(choices):
    assert json.loads(choices["schema"].message.content) == {"sum": 42}


@pytest.mark.parametrize(("name", "city"), [("auto", "Paris"), ("required", "Oslo")])
def test_a_call_is_parsed(run, choices, name, city):
    [call] = choices[name].message.tool_calls
    arguments = json.loads(call.function.arguments)
    jsonschema.validate(arguments, WEATHER["function"]["parameters"])
    assert (choices[name].finish_reason, call.function.name, arguments) == ("tool_calls", "get_weather", {"city": city})
    assert run.summary["unparsed"] == 0
