"""The commands and the code of docs/jobs.md, as they are written there. Only the model and the executor are ours."""

import json
import re
import shlex

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openai.types.chat import ChatCompletion

from pipeline import api, export, run
from tests.support.jobs import ROOT, Jobs, Result
from tests.support.keys import compose_job
from tests.support.sources import Read

PAGE = (ROOT / "docs/jobs.md").read_text(encoding="utf-8")
SHAREGPT = [{"from": speaker, "value": f"old {place}"} for place, speaker in enumerate(["human", "gpt"] * 2)]


def block(heading, language):
    return re.search(rf"^#+ {heading}.*?^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)[1]


def lines(path):
    with open(path, encoding="utf-8") as file:
        return list(map(json.loads, file))


@pytest.fixture(scope="module")
def here(tmp_path_factory):
    """One working folder, so that its MLflow file is built once."""
    folder = tmp_path_factory.mktemp("manual")
    (folder / "jobs").symlink_to(ROOT / "jobs")
    return folder


@pytest.fixture
def follow(here, tiny_model, monkeypatch):
    monkeypatch.chdir(here)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)

    def follow(heading, *more):
        python, flag, module, *words = shlex.split(block(heading, "sh").replace("\\\n", ""))
        assert (python, flag) == ("python", "-m")
        if module == "pipeline.export":
            assert export.main(words) == 0
        else:
            assert module == "pipeline.run"
            assert run.main([*words, *more, f"model.name={tiny_model}", "executor=local", "engine.device=cpu"]) == 0

    return follow


@pytest.mark.long
def test_mt_bench_for_the_judge(follow, here, monkeypatch):
    rows = [{"question_id": name, "category": "math", "turns": ["a", "b"]} for name in (82, 81)]
    (here / "question.jsonl").write_text("\n".join(json.dumps(row | {"sampling": {"max_tokens": 9}}) for row in rows))
    monkeypatch.setattr("pipeline.data.sources.mt_bench.fetch_questions", lambda: here / "question.jsonl")
    follow("MT-bench answers")
    answers = lines("outputs/mt-bench/exports/fastchat.jsonl")
    assert [(answer["question_id"], len(answer["choices"][0]["turns"])) for answer in answers] == [(81, 2), (82, 2)]

    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{here}/mlflow.db")
    experiment = client.get_experiment_by_name("reprise").experiment_id
    (tracked,) = client.search_runs([experiment], "run_name = 'outputs/mt-bench'")
    assert tracked.data.tags["digest"] == Result("outputs/mt-bench").summary["digest"]


def test_best_of_16_with_its_query_and_its_growth_to_32(follow, here):
    for name in "ab":
        (here / f"problems/set={name}").mkdir(parents=True)
        row = {"meta": {"uid": name}, "problem": {"text": "1 + 1?", "answer": 2}}
        pq.write_table(pa.Table.from_pylist([row]), here / f"problems/set={name}/0.parquet")
    follow("Best-of-16")
    joined = duckdb.sql(block("Best-of-16", "sql")).fetchall()
    assert sorted((uid, child, answer) for uid, child, _, answer in joined) == [
        (name, child, 2) for name in "ab" for child in range(16)
    ]
    follow("Growing a run")
    summary = Result("outputs/best-of-32").summary
    assert (summary["completions"], summary["reused"]) == (64, 32)


def test_new_chats_with_their_export_and_the_python_example(follow, here, tiny_model, monkeypatch, capsys):
    (here / "chats.json").write_text(json.dumps([{"conversations": SHAREGPT, "sampling": {"max_tokens": 9}}], indent=1))
    follow("New answers")
    follow("Exports")
    (chat,) = lines("outputs/chats/exports/messages.jsonl")
    assert [message["content"].startswith("old") for message in chat["messages"]] == [True, False, True, False]
    assert lines("chats.jsonl") == [chat]
    follow("A run as input", "sampling.max_tokens=4")
    for row, answer in zip(Result("outputs/shorter").rows, Result("outputs/chats").rows, strict=True):
        assert row["id"] == f"0/0/{answer['turn']}"
        assert f"Say this in fewer words: {answer['text']}" in row["prompt"]

    ours = {"model.name": tiny_model, "engine.device": "cpu"}
    monkeypatch.setattr(api, "compose_keys", lambda keys, compose=api.compose_keys: compose(keys | ours))
    capsys.readouterr()
    exec(block("From Python", "python"), {})
    assert re.fullmatch(r"0 0 .*\n0 1 .*\n1 0 .*\n1 1 .*\n\S+ \w{64} 2\n", capsys.readouterr().out, re.DOTALL)


def test_the_nightly_batch(follow, here):
    (here / "requests").mkdir()
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "n": 2, "max_tokens": 5}
    request = {"custom_id": "r1", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (here / "requests/2026-12-25.jsonl").write_text(json.dumps(request))
    follow("A nightly")
    (line,) = lines("outputs/nightly-batch/2026-12-25/exports/openai-batch.jsonl")
    assert (line["custom_id"], len(ChatCompletion.model_validate(line["response"]["body"]).choices)) == ("r1", 2)


def test_the_spreadsheet(follow, here):
    (here / "reviews.csv").write_bytes(
        "Reviews\r\n\r\nSKU;Product name;Review\r\n007;Café;Fine, 5\r\n".encode("cp1252")
    )
    follow("A spreadsheet")
    (row,) = Result("outputs/reviews").rows
    assert (row["id"], row["text"] in ("positive", "negative")) == ("007", True)
    assert "Is this review of Café positive or negative? Fine, 5" in row["prompt"]


def test_the_judges_prompt_has_the_chat_so_far_and_that_turns_reference(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    rows = [{"turns": ["One?", "Two?"], "reference": ["Uno", ""]}, {"turns": ["Three?"]}]
    answers = Jobs(tiny_model, tmp_path).run(rows, "sampling.choices=[Yes]")
    judge = compose_job(["job=jobs/mt-bench/judge.yaml", f"dataset.path={answers.folder}"])
    first, second, third = Read(judge.dataset).prompts
    assert "<user>\nOne?\n</user>\n\n<assistant>\nYes\n</assistant>\n\nA correct" in first
    assert ("<reference>\nUno\n" in first, "Two?" in first) == (True, False)
    assert ("One?" in second, second.count("<assistant>"), "<reference>" in second + third) == (True, 2, False)


def test_every_job_file_is_a_job_whose_folder_is_named_by_the_date(tmp_path):
    (tmp_path / "job.yaml").write_text(block("Job files", "yaml"))
    files = [tmp_path / "job.yaml", *ROOT.glob("jobs/*.yaml")]
    assert len(files) > 2
    assert all(compose_job([f"job={file}", "date=2026-01-02"]).output.dir.endswith("/2026-01-02") for file in files)
