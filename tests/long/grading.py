"""Grading on a real Ray, on a real S3 server, into MLflow, and of the real model's answers."""

import json
import os
import shutil
from collections import Counter
from itertools import combinations, groupby
from statistics import fmean

import math_verify
import pytest

from pipeline.cli import main
from pipeline.cluster.executor_config import RayConfig
from pipeline.cluster.ray.session import ray_session
from pipeline.grading.grader_config import PythonConfig
from pipeline.model.model_config import ModelConfig
from pipeline.tracking.mlflow_store import open_client
from tests.support.grading import GUESSING, PROBLEMS, column, grade_files, stored_run, summary_of
from tests.support.jobs import Jobs, questions
from tests.support.seaweed import BUCKET, download, environment, needs_seaweed, seaweed

REWARDS = """
import os
import psutil

def score(record, row):
    worker = psutil.Process().parent()
    if worker.cmdline()[0].startswith("ray::"):
        with open(row["log"], "a") as log:
            print(record.row, file=log)
        if record.row == 5 and not os.path.exists(row["log"] + ".killed"):
            open(row["log"] + ".killed", "w").close()
            worker.kill()
    if record.row == 2:
        os._exit(1)
    return len(record.text) / 7
"""


def test_a_large_job_is_graded_on_its_ray_to_the_same_bytes_though_a_worker_dies(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(PythonConfig, "TASK_COMPLETIONS", 4)
    (tmp_path / "rewards.py").write_text(REWARDS)
    jobs, log = Jobs(tiny_model, tmp_path), tmp_path / "graded-on-ray"
    rows = [row | {"log": str(log)} for row in questions(9)]
    words = ("sampling.n=2", "output.shard_rows=1", "grader=python", "grader.function=rewards:score")
    local = jobs.run(rows, *words)
    assert not log.exists()
    on_ray = jobs.run(rows, *words, "executor=ray")
    assert set(log.read_text().split()) == set(map(str, range(9)))
    assert os.path.exists(f"{log}.killed")
    assert summary_of(on_ray.folder)["ungraded_by_cause"] == {"crashed": 2}
    assert grade_files(on_ray.folder) == grade_files(local.folder)


def test_a_cluster_without_cpus_and_a_workers_failure_end_with_a_remedy(tmp_path, capsys):
    run = stored_run(tmp_path / "run", [({"answer": 1}, ["1"])] * 4)
    with ray_session(RayConfig(), num_cpus=0):
        assert main(["grade", str(run), "grader=exact", "executor.wait_s=1"]) == 1
    assert "no CPU to grade on. The completions are kept." in capsys.readouterr().err
    shutil.copy(run / "data/part-00000000.parquet", run / "data/part-00000001.parquet")
    assert main(["grade", str(run), "grader=exact", "executor=ray"]) == 1
    assert "part-00000001.parquet is missing or damaged" in capsys.readouterr().err
    assert not (run / "grades.json").exists()


@needs_seaweed
def test_grading_anew_on_s3_leaves_the_bytes_of_a_local_grading(tmp_path, tmp_path_factory, monkeypatch):
    rows = [({"answer": 1, "other": 2}, ["1", "2", "2"])] * 7
    local = stored_run(tmp_path / "local", rows)
    assert main(["grade", str(local), "grader=exact", "grader.answer=other"]) == 0
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with seaweed(tmp_path_factory.mktemp("seaweed")) as endpoint:
        for name, value in environment(endpoint).items():
            monkeypatch.setenv(name, value)
        remote = stored_run(f"s3://{BUCKET}/run", rows)
        assert main(["grade", remote, "grader=exact"]) == 0
        assert main(["grade", remote, "grader.answer=other", "executor=ray"]) == 0
        copy = download(endpoint, f"{BUCKET}/run", tmp_path / "copy")
    assert grade_files(copy) == grade_files(local)


def test_mlflow_has_the_latest_grades(tiny_model, tmp_path):
    jobs = Jobs(tiny_model, tmp_path)
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        folder = jobs.run(PROBLEMS, *GUESSING, "grader=exact", "tracking=mlflow", f"tracking.uri={uri}").folder
        first = summary_of(folder)
        assert main(["grade", str(folder), r"grader.extract=\d"]) == 0
    second, client = summary_of(folder), open_client(uri)
    (logged,) = client.search_runs([client.get_experiment_by_name("reprise").experiment_id])
    history = client.get_metric_history(logged.info.run_id, "grades/mean")
    assert [(point.step, point.value) for point in history] == [(0, first["mean"]), (1, second["mean"])]
    assert first["mean"] != second["mean"]
    assert logged.data.metrics["grades_high/pass_at_4"] == second["intervals"]["pass@4"][1]
    (artifact,) = tmp_path.glob("mlruns/**/grades.json")
    assert json.loads(artifact.read_text()) == second
    assert artifact.with_name("report.html").exists()


def test_the_real_models_sums_get_the_figures_that_math_verify_gives_by_itself(tmp_path):
    sums = [(2, 3), (7, 8), (12, 9), (25, 25), (14, 37), (100, 1), (68, 57), (9, 9)]
    rows = [{"question": f"What is {a} + {b}?", "answer": a + b} for a, b in sums]
    result = Jobs(ModelConfig().name, tmp_path).run(rows, "sampling.n=4", "sampling.temperature=1", "grader=math")
    passes, majorities = [], []
    for row, group in groupby(result.rows, lambda each: each["row"]):
        right, given = math_verify.parse(str(rows[row]["answer"])), [math_verify.parse(each["text"]) for each in group]
        passes.append([math_verify.verify(right, each) for each in given])
        # An answer votes for the first that math-verify finds equal to it.
        votes = Counter(next(i for i, it in enumerate(given) if math_verify.verify(it, each)) for each in given if each)
        majorities.append(bool(votes) and passes[-1][votes.most_common(1)[0][0]])
    assert column(result.folder, "score") == [float(passed) for row in passes for passed in row]
    summary = summary_of(result.folder)
    assert 0 < summary["pass@1"] < 1
    for k in (1, 2, 4):
        assert summary[f"pass@{k}"] == pytest.approx(
            fmean(any(draw) for row in passes for draw in combinations(row, k))
        )
    assert summary["maj@4"] == fmean(majorities)
