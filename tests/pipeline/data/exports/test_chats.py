"""Reasoning, tool calls and continued answers in exports, in `dataset=run` and in the report."""

import json

import pytest
from transformers import AutoTokenizer

from pipeline.data.dataset_config import RunConfig
from tests.pipeline.data.exports.test_training import exported
from tests.pipeline.tracking.report.test_answers import tiles
from tests.pipeline.tracking.report.test_page import report
from tests.support.graded import give_scores
from tests.support.jobs import Jobs
from tests.support.responses import family_model, tool
from tests.support.sources import Read, assistant, user

PARSE = ("output.parse=true", "sampling.thinking_budget=5", "sampling.temperature=3")
TOOLS = [tool("f", a={"const": 3})]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    model = family_model(tmp_path_factory, "qwen3_5_think")  # whose prompt opens the reasoning
    return Jobs(model.folder, tmp_path_factory.mktemp("chats"))


@pytest.fixture(scope="module")
def run(jobs):
    call = {"required_call": {"tools": TOOLS}}
    settings = [{"choices": ["yes"]}, call | {"max_tokens": 99}, call | {"max_tokens": 12}, {"max_tokens": 2}]
    rows = [{"id": i, "messages": [user("Hi")], "tools": TOOLS, "sampling": each} for i, each in enumerate(settings)]
    run = jobs.run(rows, *PARSE)
    assert all(row["reasoning"] for row in run.rows)
    assert [row["tool_calls"] and len(row["tool_calls"]) for row in run.rows] == [[], 1, None, []]
    give_scores(run.folder, {"0": [1], "1": [1], "2": [0], "3": [0]})
    return run


def test_the_models_own_template_writes_an_sft_line_with_its_reasoning_and_its_call(jobs, run):
    tokenizer = AutoTokenizer.from_pretrained(jobs.model)
    endings = ["yes", "<tool_call>\n<function=f>\n<parameter=a>\n3\n</parameter>\n</function>\n</tool_call>"]
    for line, row, ending in zip(exported(run, "sft"), run.rows[:2], endings, strict=True):
        written = tokenizer.apply_chat_template(line["messages"], tools=line["tools"], tokenize=False)
        assert written == f"{row['prompt']}{row['reasoning']}\n</think>\n\n{ending}<|im_end|>\n"


def test_other_exports_have_the_answer_or_on_request_the_whole_text(run):
    choice, call, *_ = run.rows
    replies = [line["messages"][-1] for line in exported(run, "messages")]
    assert replies[0] == assistant("yes") | {"reasoning_content": choice["reasoning"]}
    assert replies[1] == assistant("") | {"reasoning_content": call["reasoning"], "tool_calls": call["tool_calls"]}
    assert exported(run, "fastchat")[0]["choices"][0]["turns"] == ["yes"]
    assert exported(run, "fastchat", "--unparsed")[0]["choices"][0]["turns"] == [choice["text"].strip()]
    assert exported(run, "sft", "--unparsed")[1]["messages"][-1] == assistant(call["text"].strip())


def test_a_judge_sees_the_parsed_columns(run):
    template = "{{ [answer, reasoning, tool_calls | default([]), messages[-1].content] }}"
    seen = map(json.loads, Read(RunConfig(path=str(run.folder), template=template)).prompts)
    assert list(seen) == [[row["answer"], row["reasoning"], row["tool_calls"] or [], row["answer"]] for row in run.rows]


def test_the_report_counts_a_broken_call_and_reasoning_with_no_answer_but_not_a_call_with_no_text(run):
    page = report(run.folder).read_text()
    assert [tiles(page)[label] for label in ("Unparsed calls", "Empty")] == ["1 25.0% id 2", "1 25.0% id 3"]
    assert (page.count("<summary>Reasoning"), page.count('"text call">f({')) == (4, 1)
    assert '"text output">yes<' in page


def test_a_continued_answer_or_reasoning_is_one_message(jobs):
    rows = [
        {"messages": [user("Hi"), assistant("It is")], "sampling": {"choices": [" so", " not"]}},
        {"messages": [user("Hi"), assistant("") | {"reasoning": "Let me"}], "sampling": {"choices": ["no"], "n": 1}},
    ]
    run = jobs.run(rows, *PARSE, "dataset.continue_final=true", "sampling.n=8", "sampling.temperature=50")
    give_scores(run.folder, {"0": [float(row["text"] == " so") for row in run.rows[:8]], "1": [1]})
    [pair] = exported(run, "dpo")
    assert [pair[part] for part in ("prompt", "chosen", "rejected")] == [
        [user("Hi")],
        [assistant("It is so")],
        [assistant("It is not")],
    ]
    reasoning = "Let me" + run.rows[-1]["reasoning"]
    assert exported(run, "messages")[-1]["messages"] == [user("Hi"), assistant("no") | {"reasoning_content": reasoning}]


def test_reasoning_that_a_begun_content_opened_stays_in_that_content(tmp_path_factory, tmp_path):
    jobs = Jobs(family_model(tmp_path_factory, "smollm3").folder, tmp_path)
    run = jobs.run([{"messages": [user("Hi"), assistant("<think>Let me")]}], *PARSE, "dataset.continue_final=true")
    [row], [chat] = run.rows, exported(run, "messages")
    assert row["reasoning"]
    assert chat["messages"] == [user("Hi"), assistant(f"<think>Let me{row['text']}".strip())]


def test_a_request_that_ends_with_an_answer_keeps_it_as_a_message_of_its_own(jobs):
    chat = [user("Hi"), assistant("Hello")]
    run = jobs.run([{"url": "/v1/chat/completions", "body": {"messages": chat}}], "dataset=openai-batch")
    assert exported(run, "messages")[0]["messages"] == [*chat, assistant(run.rows[0]["text"].strip())]
