"""Whole jobs that reason, call tools and continue answers, on tiny models with published chat templates."""

import json
from datetime import UTC, datetime

import jsonschema
import pytest
from openai.types.chat import ChatCompletion
from transformers import AutoTokenizer

from pipeline import diff, status, verify
from pipeline.data.chat import Renderer
from pipeline.data.sample import Sample
from reprise import LLM
from tests.support.forging import copied, edit_manifest, forge
from tests.support.jobs import Jobs
from tests.support.responses import FAMILIES, family_model, tool
from tests.support.sources import assistant, user
from tests.support.stopping import generating

ROWS = [
    {"id": "chat", "turns": ["Hi", "And?"]},
    {"id": "choice", "prompt": "Well?", "sampling": {"choices": ["yes", "no"]}},
    {"id": "error", "prompt": " "},
]
KEYS = ("output.parse=true", "sampling.thinking_budget=5", "sampling.n=2", "sampling.temperature=3")
TOOLS = [tool("f", a={"type": "integer", "minimum": 1, "maximum": 3}), tool("g", b={"enum": ["x", "y"]})]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return family_model(tmp_path_factory, "qwen3_5_think")  # whose prompt opens the reasoning


@pytest.fixture(scope="module")
def jobs(model, tmp_path_factory):
    return Jobs(model.folder, tmp_path_factory.mktemp("reasoning"))


@pytest.fixture(scope="module")
def parsed(jobs):
    return jobs.run(ROWS, *KEYS, "drafter=suffix", expect=3)


def test_the_columns_split_the_text_and_the_next_turn_sees_the_answer(model, parsed):
    first, second, *_ = rows = parsed.rows
    assert list(first)[-4:] == ["reasoning", "answer", "tool_calls", "input"]
    for row in rows[:6]:
        reasoning, _, answer = row["text"].partition("</think>")
        assert row["token_ids"].index(model.token("</think>")) <= 5
        assert (row["reasoning"], row["answer"], row["tool_calls"]) == (reasoning.strip() or None, answer.strip(), [])
    assert f"assistant\n{first['answer']}<|im_end|>" in second["prompt"]
    assert {row["answer"] for row in rows[4:6]} <= {"yes", "no"}
    assert [(row["reasoning"], row["answer"], row["tool_calls"]) for row in rows[6:]] == [(None, None, None)] * 2
    assert parsed.summary["unparsed"] == 0


def test_parts_are_the_same_without_a_drafter_and_when_copied_from_a_run_that_did_not_parse(jobs, parsed):
    plain = jobs.run(ROWS, *KEYS[1:], "drafter=none", expect=3)
    assert "answer" not in plain.rows[0]
    assert "unparsed" not in plain.summary
    assert plain.summary["digest"] != parsed.summary["digest"]
    again = jobs.run(ROWS, *KEYS, "drafter=none", f"output.reuse={plain.folder}", expect=3)
    assert again.parts == parsed.parts
    assert again.summary["reused"] >= 4
    jobs.run(ROWS, *KEYS, folder=plain.folder, expect=2)


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("reasoning", "other"),
        ("answer", "other"),
        ("tool_calls", None),
        ("tool_calls", [{"type": "function", "function": {"name": "f", "arguments": "{}"}}]),
    ],
)
def test_diff_finds_a_difference_in_the_parsed_columns_alone(parsed, tmp_path, capsys, column, value):
    other = copied(parsed.folder, tmp_path / "other")
    assert diff.main([str(parsed.folder), str(other)]) == 0
    forge(other, 0, lambda rows: rows[0].update({column: value}), cover=False)
    assert diff.main([str(parsed.folder), str(other)]) == 1
    assert "1 different" in capsys.readouterr().out


def test_diff_says_why_equal_runs_have_two_digests_if_only_one_parses(jobs, capsys):
    plain, split = (jobs.run(ROWS[1:2], "sampling.thinking_budget=5", f"output.parse={on}") for on in (False, True))
    assert diff.main([str(plain.folder), str(split.folder)]) == 0
    assert "only one has the columns of output.parse" in capsys.readouterr().out


@pytest.mark.parametrize("template", ["dataset.template={{ prompt }}", "dataset.template_file=prompt.jinja"])
def test_a_template_has_no_answer_to_continue(jobs, capsys, template):
    assert not jobs.run(ROWS, template, "dataset.continue_final=true", expect=2).folder.exists()
    assert "a template makes only the user's message" in capsys.readouterr().err


def test_a_job_that_is_stopped_between_turns_resumes_to_the_same_parts(jobs, parsed):
    with generating(stop_after=1):
        stopped = jobs.run(ROWS, *KEYS, "engine.max_sequences=1", expect=143)
    with generating() as made:
        assert jobs.run(ROWS, *KEYS, folder=stopped.folder, expect=3).parts == parsed.parts
    assert (0, 0, 0) not in made
    assert (0, 0, 1) in made


def test_an_llm_gives_the_columns_of_a_job(model, parsed):
    with LLM(model.folder, keys={"output.parse": True, "engine.device": "cpu"}, progress=False) as llm:
        records = llm.generate(ROWS, thinking_budget=5, n=2, temperature=3, max_tokens=24)
        [called] = llm.generate(["Hi"], thinking_budget=0, required_call={"tools": TOOLS[1:]})
    columns = ("text", "reasoning", "answer", "tool_calls")
    assert [[getattr(one, name) for name in columns] for one in records] == [
        [row[name] for name in columns] for row in parsed.rows
    ]
    assert [call["function"]["name"] for call in called.tool_calls] == ["g"]


def test_a_default_that_is_spelled_out_is_no_part_of_the_identity(jobs):
    run = jobs.run(ROWS[:1], "sampling.keep_special_tokens=false", "sampling.constrain_after_reasoning=false")
    new = ("parse", "thinking_budget", "keep_special_tokens", "constrain_after_reasoning", "required_call")
    assert not [key for key in run.manifest["identity"] if key.endswith(new)]


def test_verify_checks_the_parsed_columns_and_the_new_keys(parsed, tmp_path, capsys):
    assert verify.main([str(parsed.folder)]) == verify.main([str(parsed.folder), "--sample=0.5"]) == 0
    forged = copied(parsed.folder, tmp_path / "forged")
    forge(forged, 0, lambda rows: rows[4].update(answer="maybe"))
    edit_manifest(forged, lambda manifest: manifest["identity"].pop("sampling.thinking_budget"))
    assert verify.main([str(forged)]) == 1
    printed = capsys.readouterr().out
    assert "answer at character 0 is 'maybe'" in printed
    assert "sampling.thinking_budget is 5, but None in its identity" in printed


def test_a_call_that_is_cut_off_stays_in_the_text_and_is_counted(jobs, capsys):
    rows = [{"prompt": "Hi", "sampling": {"required_call": {"tools": TOOLS}, "max_tokens": most}} for most in (12, 99)]
    run = jobs.run(rows, *KEYS[:2])
    cut, whole = run.rows
    assert (cut["tool_calls"], len(whole["tool_calls"]), run.summary["unparsed"]) == (None, 1, 1)
    assert cut["answer"].startswith("<tool_call>")
    assert cut["text"].endswith(cut["answer"])
    assert status.main([str(run.folder)]) == 0
    assert "Unparsed, for a malformed tool call: 1" in capsys.readouterr().out


def test_requests_with_tools_are_answered_with_calls_that_the_openai_library_reads(jobs):
    bodies = {
        "required": {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "n": 2},
        "named": {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "g"}}},
        "function": {"functions": [TOOLS[0]["function"]], "function_call": {"name": "f"}},
        "none": {"tools": TOOLS, "tool_choice": "none", "max_tokens": 9},
    }
    rows = [
        {"custom_id": name, "url": "/v1/chat/completions", "body": {"messages": [user("Hi")]} | body}
        for name, body in bodies.items()
    ]
    keys = ("dataset=openai-batch", "output.export=openai-batch", "sampling.max_tokens=99", KEYS[1])
    run = jobs.run(rows, *keys)
    lines = map(json.loads, (run.folder / "exports/openai-batch.jsonl").read_text().splitlines())
    required, [named], [function], [none] = (
        ChatCompletion.model_validate(line["response"]["body"]).choices for line in lines
    )
    schemas = {one["function"]["name"]: one["function"]["parameters"] for one in TOOLS}
    for choice in [*required, named]:
        [call] = choice.message.tool_calls
        jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert required[0].message.tool_calls[0].id != required[1].message.tool_calls[0].id
    assert (named.message.tool_calls[0].function.name, named.message.reasoning) == ("g", run.rows[2]["reasoning"])
    assert (function.finish_reason, function.message.function_call.name) == ("function_call", "f")
    assert (none.message.tool_calls, none.message.content) == (None, run.rows[4]["answer"])
    assert "<tools>" not in run.rows[4]["prompt"]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_continued_chat_has_the_prompt_that_transformers_gives(tmp_path_factory, name):
    model = family_model(tmp_path_factory, name)
    theirs = AutoTokenizer.from_pretrained(model.folder)
    ours = Renderer(model.tokenizer, {"now": datetime.now(UTC).astimezone().isoformat()})  # theirs reads the clock
    for begun in ("It is", "It is ", "1.\n"):
        chat = [user("Hi"), assistant(begun)]
        expected = theirs.apply_chat_template(chat, continue_final_message=True, tokenize=False)
        assert ours.chat_text(chat, Sample("", continue_final=True)) == expected


def test_a_job_continues_an_answer_or_its_reasoning(jobs):
    rows = [
        {"messages": [user("Hi"), assistant("It is")], "sampling": {"choices": [" so"]}},
        {"messages": [user("Hi"), assistant("") | {"reasoning": "Let me"}]},
        {"messages": [user("Hi")]},
    ]
    answer, reasoning, neither = jobs.run(rows, *KEYS[:2], "dataset.continue_final=true", expect=3).rows
    assert answer["prompt"].endswith("</think>\n\nIt is")
    assert (answer["text"], answer["answer"], answer["reasoning"]) == (" so", " so", None)
    assert reasoning["prompt"].endswith("<think>\nLet me")
    assert reasoning["reasoning"] == reasoning["text"].partition("</think>")[0].rstrip()
    assert "must be the assistant's" in neither["error"]


def test_special_tokens_are_kept_on_request_but_never_the_end_token(model, jobs):
    likes = {"logit_bias": {model.token("<|im_start|>"): 100}, "max_tokens": 2}
    ends = {"logit_bias": {model.token("<|im_end|>"): 100}}
    kept = {"keep_special_tokens": True}
    settings = [likes, likes | kept, likes | kept | {"stop": "|><"}, ends | kept]
    run = jobs.run([{"prompt": "Hi", "sampling": one} for one in settings])
    assert [row["text"] for row in run.rows] == ["", "<|im_start|>" * 2, "<|im_start", ""]


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["sampling.thinking_budget=4"], "marks its reasoning with tokens"),
        (["sampling.thinking_budget=-1"], "sampling.thinking_budget must be"),
        (['sampling.required_call={"tools": [{"name": "f"}]}'], "known syntax of tool calls"),
        (
            ["sampling.thinking_budget=4", "sampling.regex=a", "sampling.constrain_after_reasoning=false"],
            "always waits",
        ),
        (["output.parse=true", "dataset.continuations=prompt"], "no answers to parse"),
    ],
)
def test_a_key_that_cannot_hold_is_refused_before_generating(tiny_model, tmp_path, capsys, words, named):
    assert not Jobs(tiny_model, tmp_path).run(ROWS[1:], *words, expect=2).folder.exists()
    assert named in capsys.readouterr().err
