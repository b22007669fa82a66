"""The recipes in jobs/, from their commands to their files, twice on the real SmolLM2-135M-Instruct."""

import json
import os
import re
import subprocess
import sys
from statistics import mean

import pytest

from pipeline.data.sources.mt_bench import fetch_questions
from pipeline.run import main
from tests.support.jobs import ROOT, Result

LOCAL = ("executor=local", "tracking=none", "engine.device=cpu")
# What a job's second run does otherwise. None of it may change a byte.
OTHERWISE = ("drafter=none", "engine.max_sequences=5")


def results(folder):
    files = [file for pattern in ("data/*", "grades/*", "grades.json", "exports/*") for file in folder.glob(pattern)]
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_mt_bench_is_answered_judged_and_scored_by_category(tmp_path):
    questions = [row for row in lines(fetch_questions()) if row["question_id"] in (85, 112, 119)]
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, questions)))
    environment = os.environ | {"REPRISE_PYTHON": sys.executable, "PYTHONPATH": f"{ROOT}:{ROOT}/kernels"}
    for name, more in (("a", ()), ("b", OTHERWISE)):
        answer_keys = ["dataset.path=questions.jsonl", "sampling.max_tokens=40", *LOCAL, *more]
        judge_keys = ["sampling.temperature=1", *LOCAL, *more]  # without noise, this model rates every answer 1
        command = [ROOT / "jobs/mt-bench/run.sh", name, *answer_keys, "--", *judge_keys]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
    for step in ("answers", "verdicts"):
        assert results(tmp_path / "a" / step) == results(tmp_path / "b" / step) != {}

    verdicts = Result(tmp_path / "a/verdicts").rows
    ratings = {row["id"]: int(re.search(r"\nRating: \[\[(\d+)\]\]$", row["text"])[1]) for row in verdicts}
    assert list(ratings) == [f"{name}/0/{turn}" for name in (85, 112, 119) for turn in (0, 1)]
    assert len(set(ratings.values())) > 2
    wanted = {"writing": mean(list(ratings.values())[:2]), "math": mean(list(ratings.values())[2:])}
    grades = json.loads((tmp_path / "a/answers/grades.json").read_text())
    assert {name: group["mean"] for name, group in grades["by_category"].items()} == pytest.approx(wanted)
    assert re.search(rf"Mean by category:\n  math +{wanted['math']:.4f}", done.stdout)
    assert "Scores by category" in (tmp_path / "a/answers/report.html").read_text()


def test_rejection_sampling_keeps_right_answers(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    words = ["job=jobs/rejection-sampling/job.yaml", "dataset.limit=3", "sampling.max_tokens=96", *LOCAL]
    for name, more in (("a", ()), ("b", OTHERWISE)):
        assert main([*words, *more, f"output.dir={tmp_path / name}"]) == 0
    assert results(tmp_path / "a") == results(tmp_path / "b")

    chats, pairs = (lines(tmp_path / f"a/exports/{format}.jsonl") for format in ("sft", "dpo"))
    assert min(len(chats), len(pairs)) >= 2
    for chat in chats:
        question, answer = (message["content"] for message in chat["messages"])
        assert question.startswith(chat["input"]["question"])
        assert str(chat["input"]["answer"]) in answer
    best = {chat["id"]: chat["messages"] for chat in chats}
    assert all(pair["prompt"] + pair["chosen"] == best[pair["id"]] for pair in pairs)
