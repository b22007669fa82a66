import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import cli
from tests.support.chats import ROWS, SYSTEM, TEMPLATE, TOOLS
from tests.support.jobs import Jobs
from tests.support.sources import assistant, read_path, user

NAN = float("nan")
ALPACA = {"instruction": "c", "input": "d", "system": SYSTEM["content"], "history": [["a", "b"]]}


def test_alpacas_system_and_history_are_part_of_the_chat(read):
    chat = [SYSTEM, user("a"), assistant("b"), user("c\n\nd")]
    assert read([ALPACA], system="the job's").samples[0].turns == [chat]
    assert read([ALPACA], regenerate="all").samples[0].turns == [chat[:2], chat[3:]]
    sheet = 'Instruction,Input,System,History\nc,d,Answer in Welsh.,"[[""a"",""b""]]"\ne,,,[]\n'
    assert [sample.turns for sample in read(sheet, "rows.csv").samples] == [[chat], [[user("e")]]]


@pytest.mark.parametrize(
    ("format", "column"), [("openai", "messages"), ("openai's functions", "messages"), ("sharegpt", "conversations")]
)
def test_the_fields_beside_a_nested_chat_count_as_its_columns_do(read, format, column):
    """OpenAI's preference files keep the messages and the tools under `input`."""
    (flat,) = read([ROWS[format]]).samples
    rows = [{"input": ROWS[format]}, {"input": json.dumps(ROWS[format]), "chat_template_kwargs": {"mood": 1}}]
    nested, as_text = read(rows, prompt=f"input.{column}").samples
    assert nested.turns == as_text.turns == flat.turns
    assert (nested.template_args, as_text.template_args) == ({"tools": TOOLS}, {"tools": TOOLS, "mood": 1})


def test_a_key_makes_the_columns_data(read):
    rows = [{"messages": [user("a")], "system": "s", "tools": "a hammer", "chat_template_kwargs": {"a": 1}}]
    assert "`tools` must be a list of objects" in read(rows).samples[0].error
    (sample,) = read(rows, chat_columns=False).samples
    assert (sample.turns, sample.template_args) == ([[user("a")]], {})


@pytest.mark.parametrize(
    "column", [{"history": [["a"]]}, {"system": 3}, {"chat_template_kwargs": {"messages": []}}, {"functions": ["f"]}]
)
def test_a_malformed_column_is_named_with_the_key(read, column):
    error = read([ALPACA | column]).samples[0].error
    assert error.startswith(f"bad_prompt: `{next(iter(column))}` must be")
    assert "dataset.chat_columns=false" in error


def test_nan_is_missing(read, tmp_path):
    rows = [{"instruction": "Name a river.", "input": NAN, "system": NAN, "sampling": NAN}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    for source in (read(rows), read_path(tmp_path / "rows.parquet")):
        assert source.samples[0].turns == [[user("Name a river.")]]
    assert read([{"prompt": NAN}, {"prompt": "NaN"}]).prompts == ["empty_prompt", "NaN"]
    assert read([{"a": {"b": NAN}}], template="{{ a.b | default('none') }}").prompts == ["none"]


def test_a_job_gives_every_turn_the_rows_tools_and_variables_and_exports_them(tiny_model, tmp_path, capsys):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    jobs, tools = Jobs(model, tmp_path), [{"name": "f"}]
    rows = [{"turns": ["a", "b"], "tools": tools, "chat_template_kwargs": {"mood": "glad"}}, {"turns": ["a"]}]
    words = ("model.template_args.mood=sad", "output.export=messages")
    run = jobs.run(rows, *words)
    assert [row["prompt"].partition("<")[0] for row in run.rows] == ['[{"name": "f"}]glad'] * 2 + ["sad"]
    log = capsys.readouterr().err
    assert "The chats include `tools` (rows: 1), `chat_template_kwargs` (rows: 1)." in log
    assert "leave out" not in log
    first, second = map(json.loads, (run.folder / "exports/messages.jsonl").read_text().splitlines())
    assert (first["tools"], first["chat_template_kwargs"]) == (tools, {"mood": "glad"})
    assert list(second) == ["id", "child", "messages", "finish_reason"]
    assert cli.main(["verify", str(run.folder)]) == 0
    assert jobs.run(rows, *words, f"output.reuse={run.folder}").summary["reused"] == 3
    without = (*words, "dataset.chat_columns=false")
    assert jobs.run(rows, *without, f"output.reuse={run.folder}").summary["reused"] == 1
    jobs.run(rows, *without, folder=run.folder, expect=2)


def test_an_export_keeps_the_tools_that_the_job_gave_to_rows_without_their_own(jobs):
    rows = [{"prompt": "a"}, {"messages": [user("a")], "tools": [{"name": "own"}]}]
    run = jobs.run(rows, f"model.template_args={json.dumps({'tools': TOOLS})}", "output.export=messages")
    lines = map(json.loads, (run.folder / "exports/messages.jsonl").read_text().splitlines())
    assert [line["tools"] for line in lines] == [TOOLS, [{"name": "own"}]]


@pytest.mark.parametrize(
    ("row", "words", "named"),
    [
        ({"instruction": "a", "instances": [{"input": "b"}]}, [], "`instances` (rows: 2)"),
        ({"instruction": "a", "input": "b", "Context": "c"}, [], "`Context` (rows: 2)"),
        ({"instruction": "a", "input": "b"}, ["dataset.prompt=instruction"], "`input` (rows: 2)"),
        ({"prompt": "a", "system": "s", "tools": TOOLS}, [], "`system` (rows: 2), `tools` (rows: 2)"),
        ({"messages": [SYSTEM, user("a")], "system": "another"}, [], "`system` (rows: 2)"),
        ({"messages": [user("a")], "chat_template_kwargs": {"mood": 1}}, [], "the rows' 'mood', which"),
        (ROWS["sharegpt"], [], "the rows' 'tools', 'tool_calls', 'reasoning', which"),
        ({"q": {"text": "a", "context": "c"}}, ["dataset.prompt=q.text"], "`q.context` (rows: 2)"),
        ({"q": {"chat": [user("a")], "system": "s"}, "system": "t"}, ["dataset.prompt=q.chat"], "`system` (rows: 2)"),
        ({"q": {"instruction": "a"}}, ["dataset.prompt=q.instruction"], None),
        ({"question": "a", "context": "c"}, ["dataset.template={{ context }} {{ question }}"], None),
        ({"messages": [user("a")], "system": "s"}, ["dataset.chat_columns=false"], None),
        ({"prompt": "a", "system": NAN, "tools": "[]", "context": ""}, [], None),
    ],
)
def test_what_the_prompts_leave_out_is_named_once(jobs, capsys, row, words, named):
    jobs.run([row, row], "dry_run=true", *words)
    log = capsys.readouterr().err
    assert log.count("The prompts leave out") == (named is not None)
    assert named is None or f"The prompts leave out {named}" in log


def test_a_huge_prompt_of_any_turn_is_an_error_that_is_stored_without_it(jobs):
    huge = "word " * 20_000
    run = jobs.run([{"prompt": huge}, {"turns": ["a", huge]}], expect=3)
    assert [(row["error"] or "").partition(":")[0] for row in run.rows] == ["prompt_too_long", "", "prompt_too_long"]
    assert run.rows[0]["prompt"] == run.rows[2]["prompt"] == ""
    assert cli.main(["verify", str(run.folder)]) == 0


def test_the_roles_that_a_template_passes_over_are_named_once(tiny_model, tmp_path, capsys):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    template = "{% for m in messages if m.role in ['user', 'tool'] %}{{ m.content }}{% endfor %}"
    (model / "chat_template.jinja").write_text(template)
    rows = [{"messages": [{"role": role, "content": "a"}, user("b")]} for role in ("system", "tool", "critic") * 2]
    Jobs(model, tmp_path).run(rows, "dry_run=true")
    assert capsys.readouterr().err.count("leave out the messages of the role 'critic' and 'system', which") == 1
