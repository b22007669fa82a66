import json
import math
import shutil

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from pipeline.export import main
from tests.support.jobs import questions
from tests.support.sources import assistant, user


def exported(run, format, *options):
    file = run.folder.with_suffix(f".{format}")
    assert main([str(run.folder), format, str(file), *options]) == 0
    return [json.loads(line) for line in file.read_text().splitlines()]


def request(name, url="/v1/chat/completions", **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "gpt-4o"} | body}


def test_fastchat_answers_are_sorted_by_their_integer_ids(jobs, capsys):
    rows = [{"question_id": name, "turns": ["Hi", "More" * (1 if name else 600)]} for name in (100, 9, 0)]
    run = jobs.run(rows, "sampling.n=2", "output.shard_rows=1", expect=3)
    lines = exported(run, "fastchat")
    assert [line["question_id"] for line in lines] == [0, 9, 100]
    assert list(lines[0]) == ["question_id", "answer_id", "model_id", "choices", "tstamp"]
    assert len({line["answer_id"] for line in lines}) == 3
    texts = [row["text"].strip() for row in run.rows]
    assert lines[2]["choices"] == [{"index": 0, "turns": texts[:2]}, {"index": 1, "turns": texts[2:4]}]
    assert lines[0]["choices"][0]["turns"] == [texts[8], "ERROR"]
    assert "(lines: 3; questions with a turn that reads ERROR: 1)" in capsys.readouterr().out


def test_messages_are_whole_chats_and_those_with_an_error_are_counted(jobs, capsys):
    rows = [
        {"id": "a", "messages": [user("q1"), assistant("old"), user("q2\u2028"), assistant("old")]},
        {"id": "b", "prompt": ""},
        {"id": "c", "prompt": "q", "sampling": {"choices": ["yes"], "n": 1}},
    ]
    run = jobs.run(rows, "sampling.n=2", "sampling.min_tokens=1", "dataset.regenerate=all", expect=3)
    new = [assistant(row["text"].strip()) for row in run.rows]
    assert exported(run, "messages") == [
        {"id": "a", "child": 0, "messages": [user("q1"), new[0], user("q2\u2028"), new[1]], "finish_reason": "length"},
        {"id": "a", "child": 1, "messages": [user("q1"), new[2], user("q2\u2028"), new[3]], "finish_reason": "length"},
        {"id": "c", "child": 0, "messages": [user("q"), assistant("yes")], "finish_reason": "stop"},
    ]
    assert "chats left out for an error: 2" in capsys.readouterr().out


def test_the_openai_packages_own_types_take_every_response_body(jobs, capsys):
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": ["é🙂"]}}}
    rows = [
        request("plain", messages=[user("Hi")], n=2, seed=3),
        request("scored", messages=[user("Hi")], logprobs=True, top_logprobs=2, response_format=schema),
        request("own score", messages=[user("Hi")], logprobs=True, logit_bias={"1": 100}),
        request("text", "/v1/completions", prompt="Hi"),
        request("scored text", "/v1/completions", prompt="Hi", logprobs=2, max_tokens=3, ignore_eos=True),
        request("tools", messages=[user("Hi")], tools=[{"type": "function"}], tool_choice="any"),
        request("hot", messages=[user("Hi")], temperature=-1),
    ]
    run = jobs.run(rows, "dataset=openai-batch", expect=3)
    assert capsys.readouterr().err.count("The requests name gpt-4o, but the job's model answers") == 1
    lines = exported(run, "openai-batch")
    assert [line["custom_id"] for line in lines] == [row["custom_id"] for row in rows]
    assert [(line["response"], line["error"]["code"]) for line in lines[5:]] == [
        (None, "unsupported"),
        (None, "bad_setting"),
    ]
    assert {(line["response"]["status_code"], line["error"]) for line in lines[:5]} == {(200, None)}
    plain, scored, own, text, scored_text = (
        kind.model_validate(line["response"]["body"], strict=True, extra="forbid")
        for kind, line in zip([ChatCompletion] * 3 + [Completion] * 2, lines, strict=False)
    )
    stored = run.rows
    assert plain.model == jobs.model.name
    assert [choice.message.content for choice in plain.choices] == [row["text"] for row in stored[:2]]
    assert plain.usage.total_tokens == stored[0]["prompt_tokens"] + sum(len(row["token_ids"]) for row in stored[:2])
    tokens = scored.choices[0].logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == scored.choices[0].message.content + "<|end|>"
    assert json.loads(scored.choices[0].message.content) == "é🙂"
    assert [token.logprob for token in tokens] == stored[2]["logprobs"]
    assert all(len(token.top_logprobs) == 2 and math.isfinite(token.logprob) for token in tokens)
    assert [token.top_logprobs for token in own.choices[0].logprobs.content] == [[]]
    assert text.choices[0].text == stored[4]["text"]
    assert scored_text.choices[0].logprobs.token_logprobs == stored[5]["logprobs"]
    assert len(scored_text.choices[0].logprobs.text_offset) == 3


def test_an_export_has_the_same_bytes_however_and_whenever_the_job_ran(jobs, capsysbinary):
    rows, formats = [{"prompt": "a"}, {"prompt": "b"}], "output.export=[fastchat,openai-batch,messages]"
    first = jobs.run(rows, formats)
    second = jobs.run(rows, formats, "output.shard_rows=1", "drafter=none")
    for format in ("fastchat", "openai-batch", "messages"):
        capsysbinary.readouterr()
        assert main([str(first.folder), format, "-"]) == 0
        files = {(run.folder / f"exports/{format}.jsonl").read_bytes() for run in (first, second)}
        assert files == {capsysbinary.readouterr().out}


def test_a_finished_job_writes_only_the_exports_that_it_lacks(jobs):
    run = jobs.run(questions(2))
    files = jobs.run(questions(2), "output.export=messages", folder=run.folder).files
    assert "exports/messages.jsonl" in files
    assert jobs.run(questions(2), "output.export=messages", folder=run.folder).files == files
    (run.folder / "data/part-00000000.parquet").unlink()
    assert "exports/messages.jsonl" not in jobs.run(questions(2), folder=run.folder).files


@pytest.mark.parametrize(
    ("format", "message"), [("fastchat", "dataset.id=none"), ("openai-batch", "has 2 turns"), ("csv", "output.export")]
)
def test_an_export_that_cannot_hold_the_rows_is_refused_before_generating(jobs, capsys, format, message):
    assert not jobs.run(questions(1, turns=2), f"output.export={format}", expect=2).folder.exists()
    assert message in capsys.readouterr().err


def test_a_refused_export_leaves_the_file_and_the_run_as_they_were(jobs, capsys, tmp_path):
    run, file = jobs.run(questions(2), "output.shard_rows=1"), tmp_path / "kept.jsonl"
    file.write_text("kept")

    def refusal(format="messages", to=file):
        assert main([str(run.folder), format, str(to)]) == 2
        return capsys.readouterr().err

    assert "integers" in refusal("fastchat")
    assert "is not a file" in refusal(to=tmp_path)
    assert "part of the run" in refusal(to=run.folder / "manifest.json")
    shutil.copy(run.folder / "data/part-00000000.parquet", run.folder / "data/part-00000001.parquet")
    assert "part-00000001.parquet is missing or damaged" in refusal()
    (run.folder / "summary.json").unlink()
    assert "not finished" in refusal()
    assert file.read_text() == "kept"


@pytest.mark.parametrize("path", ["in/rows.jsonl", "in", "in/*.jsonl"])
def test_an_export_over_the_runs_own_input_is_refused(jobs, capsys, tmp_path, monkeypatch, path):
    project = tmp_path / "project"
    (project / "in").mkdir(parents=True)
    jobs.write(questions(1)).rename(project / "in/rows.jsonl")
    monkeypatch.chdir(project)
    jobs.run(path, folder="out/run")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to(project / "in")
    for file in ("project/in/rows.jsonl", "link/rows.jsonl"):
        assert main(["project/out/run", "messages", file]) == 2
    assert [main(["project/out/run", "messages", "rows.jsonl"]) for _ in range(2)] == [0, 0]
    assert main(["project/out/run", "messages", "project/in/new.jsonl"]) == 0
    assert ("now lies among the run's input files" in capsys.readouterr().err) == (path != "in/rows.jsonl")
    monkeypatch.chdir(project.rename(tmp_path / "moved"))
    assert main(["out/run", "messages", "in/rows.jsonl"]) == 2
    assert "the run's own input" in capsys.readouterr().err
    assert json.loads((tmp_path / "moved/in/rows.jsonl").read_text()) == questions(1)[0]


def test_so_is_a_job_whose_exports_would_replace_its_input(jobs, capsys, tmp_path):
    (tmp_path / "exports").mkdir()
    file = jobs.write(questions(1)).rename(tmp_path / "exports/messages.jsonl")
    jobs.run(file, folder=tmp_path, expect=2)
    assert "is the job's input" in capsys.readouterr().err
    assert file.exists()


def test_a_partial_export_has_the_lines_of_the_committed_shards(jobs, capsys):
    run = jobs.run([{"prompt": text} for text in "abcdefg"], "output.shard_rows=2")
    whole = {format: exported(run, format) for format in ("fastchat", "openai-batch", "messages")}
    for name in ("summary.json", "data/part-00000000.parquet", "stats/part-00000002.json"):
        (run.folder / name).unlink()
    assert main([str(run.folder), "messages", "-"]) == 2
    assert "--partial" in capsys.readouterr().err
    for format, lines in whole.items():
        assert exported(run, format, "--partial") == [lines[2], lines[3], lines[6]]
        assert "(lines: 3; rows that are not finished: 4)" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_the_data_folder_opens_as_it_is_in_pandas_duckdb_and_datasets(jobs, tmp_path, monkeypatch, name):
    import datasets
    import duckdb
    import pandas

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (tmp_path / name).write_text('{"prompt": ""}\n{"prompt": "a"}' if name == "a.jsonl" else "n,prompt\n1,\n2,a")
    run = jobs.run(tmp_path / name, "output.shard_rows=1", "sampling.logprobs=1", "output.export=messages", expect=3)
    data, texts = str(run.folder / "data"), [row["text"] for row in run.rows]
    assert list(pandas.read_parquet(data)["text"]) == texts
    assert duckdb.sql(f"SELECT text FROM '{data}/*.parquet' ORDER BY row").fetchall() == [(text,) for text in texts]
    assert datasets.load_dataset(data, split="train", cache_dir=str(tmp_path / "cache")).to_list() == run.rows
