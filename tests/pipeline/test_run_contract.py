"""The files of a job depend on the job, and on nothing about how it ran."""

import json
import random

import pyarrow.parquet as pq
import pytest

from pipeline.data.store.digest import digest, record_sum
from pipeline.data.store.reader import open_run
from tests.support.jobs import Jobs, Result, questions

# Half of the rows are greedy.
ROWS = [row | {"sampling": {"temperature": 0.7 * (i % 2)}} for i, row in enumerate(questions(16, turns=2))]
JOB = ("sampling.n=2", "sampling.logprobs=1", "sampling.max_tokens=48", "output.shard_rows=4")


@pytest.fixture(scope="module")
def plain(tiny_model, tmp_path_factory):
    jobs = Jobs(tiny_model, tmp_path_factory.mktemp("plain"))
    return jobs.run(ROWS, *JOB, "drafter=none", "engine.max_sequences=1", "engine.threads=1")


@pytest.mark.parametrize(
    "words",
    [
        ("drafter=none", "engine.max_sequences=64", "engine.threads=2"),
        ("drafter=suffix", "engine.max_sequences=1"),
        ("drafter=suffix", "engine.max_step_tokens=7", "engine.prefix_cache=false", "drafter.tree=false"),
        ("drafter=ngram",),
    ],
    ids=" ".join,
)
def test_parts_are_the_same_bytes_however_the_job_runs(jobs, plain, words):
    assert jobs.run(ROWS, *JOB, *words).parts == plain.parts


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_parts_are_the_same_bytes_when_drafts_are_accepted(jobs, temperature):
    job = (questions(8, turns=2), *JOB, f"sampling.temperature={temperature}")
    drafted = jobs.run(*job, "drafter.adaptive=false", "engine.max_sequences=64")
    assert drafted.summary["num_accepted_tokens"] > 20
    assert drafted.parts == jobs.run(*job, "drafter=none").parts


def test_parts_are_the_same_bytes_when_a_small_cache_preempts(jobs, plain):
    cramped = jobs.run(ROWS, *JOB, "engine.kv_cache_gb=0.0001", "drafter.adaptive=false")
    assert cramped.attempts[0]["workers"]["worker-0"]["preemptions"] > 0
    assert cramped.parts == plain.parts


def test_a_shard_of_a_thousand_rows_is_the_same_bytes_under_random_schedules(jobs):
    chance = random.Random(5)
    rows = jobs.write([{"prompt": "so " * chance.randint(1, 9), "extra": i} for i in range(1000)])
    job = ("sampling.max_tokens=6", "sampling.logprobs=1", "output.shard_rows=1000")
    expected = jobs.run(rows, *job, "drafter=none").parts
    assert len(expected) == 1
    for _ in range(2):
        schedule = f"engine.max_sequences={chance.randint(20, 90)}", f"engine.max_step_tokens={chance.randint(90, 400)}"
        assert jobs.run(rows, *job, *schedule, "drafter.adaptive=false").parts == expected


def test_the_digest_ignores_sharding_and_is_that_of_the_stored_records(jobs, plain):
    resharded = jobs.run(ROWS, *JOB, "output.shard_rows=5")
    assert resharded.rows == plain.rows
    assert resharded.summary["digest"] == plain.summary["digest"]
    assert digest(record_sum(open_run(plain.folder).records())) == plain.summary["digest"]


def test_a_run_killed_after_its_first_commit_resumes_to_the_same_bytes(jobs):
    rows, folder = jobs.write(questions(64, turns=2)), jobs.new_folder()
    with jobs.start(rows, *JOB, "engine.max_sequences=1", folder=folder) as driver:
        driver.until(lambda: Result(folder).stats)
    assert not (folder / "summary.json").exists()
    committed = {name: file for name, file in Result(folder).files.items() if name.startswith("stats/part")}

    resumed = jobs.run(rows, *JOB, "output.shard_rows=7", "drafter=none", folder=folder)
    quiet = jobs.run(rows, *JOB)
    assert resumed.parts == quiet.parts
    assert resumed.summary["digest"] == quiet.summary["digest"]
    assert committed.items() <= resumed.files.items()
    assert sorted(file.name for file in folder.iterdir()) == [
        "attempts",
        "data",
        "manifest.json",
        "stats",
        "summary.json",
    ]


def test_every_completion_has_one_row_in_order_with_its_source(plain):
    rows = plain.rows
    assert [(r["row"], r["id"], r["child"], r["turn"]) for r in rows] == [
        (i, f"q{i}", child, turn) for i in range(16) for child in range(2) for turn in range(2)
    ]
    assert all(json.loads(row["input"]) == ROWS[row["row"]] for row in rows)
    assert all(len(row["logprobs"]) == len(row["top_logprobs"]) == len(row["token_ids"]) for row in rows)
    assert [(field.name, str(field.type)) for field in pq.read_schema(plain.folder / "data/part-00000000.parquet")] == [
        ("row", "int64"),
        ("id", "string"),
        ("child", "int32"),
        ("turn", "int32"),
        ("seed", "int64"),
        ("prompt", "string"),
        ("prompt_tokens", "int32"),
        ("text", "string"),
        ("token_ids", "list<element: int32>"),
        ("logprobs", "list<element: float>"),
        ("top_logprobs", "list<element: list<element: struct<token_id: int32, logprob: float>>>"),
        ("finish_reason", "string"),
        ("error", "string"),
        ("input", "string"),
    ]


def test_a_second_turn_sees_its_own_childs_stripped_answer(plain):
    rows = plain.rows
    assert any(row["text"] != row["text"].strip() for row in rows[::2])
    for first, second in zip(rows[::2], rows[1::2], strict=True):
        assert (
            second["prompt"] == f"{first['prompt']}{first['text'].strip()}<|end|><|user|>And then?<|end|><|assistant|>"
        )


def test_the_summary_adds_up(jobs):
    run = jobs.run(ROWS, *JOB, "drafter.adaptive=false")
    summary, rows = run.summary, run.rows
    assert (summary["completions"], summary["errors"]) == (64, 0)
    assert summary["prompt_tokens"] == sum(row["prompt_tokens"] for row in rows)
    assert summary["output_tokens"] == sum(len(row["token_ids"]) for row in rows)
    assert summary["tokens_per_s"] == pytest.approx(summary["output_tokens"] / summary["seconds"])
    engine = run.attempts[0]["workers"]["worker-0"]
    assert (summary["num_drafts"], summary["num_draft_tokens"]) == (engine["drafts"], engine["draft_tokens"])
    assert summary["num_accepted_tokens"] == engine["accepted_tokens"]
    assert summary["tokens_per_step"] == pytest.approx(engine["output_tokens"] / engine["passes"])
    assert summary["mean_acceptance_length"] == pytest.approx(1 + sum(summary["acceptance_per_position"]))


def test_the_real_model_answers_and_drafting_changes_no_byte(tmp_path):
    jobs = Jobs("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path)
    rows = [{"turns": ["What is the capital of France?", "Say that again, twice."]}]
    job = ("sampling.temperature=0", "sampling.max_tokens=16", "sampling.logprobs=1")
    drafted = jobs.run(rows, *job, "drafter.adaptive=false")
    assert "Paris" in drafted.rows[0]["text"]
    assert drafted.summary["num_accepted_tokens"] > 0
    assert len(drafted.manifest["model"]["revision"]) == 40
    assert drafted.parts == jobs.run(rows, *job, "drafter=none").parts


@pytest.mark.parametrize("key", ["numerics", "probe"])
def test_a_resume_refuses_a_worker_that_computes_otherwise(jobs, capsys, key):
    run = jobs.run(ROWS[:1])
    (run.folder / "data/part-00000000.parquet").unlink()
    (run.folder / "manifest.json").write_text(json.dumps(run.manifest | {key: "another"}))
    assert not jobs.run(ROWS[:1], folder=run.folder, expect=2).parts
    assert "another" in capsys.readouterr().err
