import json
import os
import secrets
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from pipeline import report
from pipeline.command import terminal
from pipeline.data.store.reader import open_run
from pipeline.engine.engine import Engine
from pipeline.run import main
from pipeline.tracking import metrics, mlflow_run
from pipeline.tracking.report import page
from pipeline.tracking.tracking_config import MlflowConfig
from tests.support.jobs import Result, questions

LONG_JOB = (questions(4), "sampling.max_tokens=400", "sampling.ignore_eos=true", "engine.max_sequences=1")


@pytest.fixture(autouse=True)
def _often(monkeypatch):
    monkeypatch.setattr(mlflow_run, "_SEND_S", 0.2)
    monkeypatch.setattr(mlflow_run, "_MAX_BACKOFF_S", 0.2)
    monkeypatch.setattr(metrics, "_SAMPLE_S", 0.2)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


class Experiment:
    def __init__(self, uri, name):
        from mlflow import MlflowClient

        self.client = MlflowClient(uri)
        self.id = self.client.create_experiment(name)
        self.words = "tracking=mlflow", f"tracking.uri={uri}", f"tracking.experiment={name}"

    @property
    def runs(self):
        return self.client.search_runs([self.id], order_by=["start_time ASC"])

    def series(self, name):
        points = [point for run in self.runs for point in self.client.get_metric_history(run.info.run_id, name)]
        return sorted(points, key=lambda point: (point.timestamp, point.step))


@pytest.fixture
def experiment(server, request):
    return Experiment(server.uri, request.node.name)


@contextmanager
def meanwhile(action):
    """A job in the block goes slowly until the action, on another thread, has ended."""
    step, ended = Engine.step, threading.Event()

    def until(condition):
        while not condition():
            assert not ended.wait(0.1), "the job ended first"

    with ThreadPoolExecutor(1) as thread, pytest.MonkeyPatch.context() as patch:
        acting = thread.submit(action, until)
        patch.setattr(Engine, "step", lambda engine: (time.sleep(0 if acting.done() else 0.05), step(engine))[1])
        try:
            yield
        finally:
            ended.set()
        acting.result()


@pytest.mark.long
def test_a_sweep_over_drafters_gives_runs_that_hold_each_jobs_figures(jobs, experiment, tmp_path):
    rows = [{"question_id": i, "category": kind, "turns": ["ab " * 9]} for i, kind in enumerate(["math", "coding"])]
    words = "--multirun", "dataset=mt-bench", "drafter=ngram,suffix", "drafter.adaptive=false", *experiment.words
    root = jobs.run(rows, "sampling.max_tokens=100", *words).folder
    assert [run.data.params["drafter"] for run in experiment.runs] == ["ngram", "suffix"]
    run, stored = experiment.runs[1], Result(root / "1-drafter-suffix")
    summary, figures = stored.summary, run.data.metrics
    assert (run.info.status, run.info.run_name) == ("FINISHED", f"{root.name}/1-drafter-suffix")
    assert {each.data.tags["digest"] for each in experiment.runs} == {summary["digest"]}
    in_force = [run.data.params[key] for key in ("sampling.temperature", "sampling.top_p", "model.dtype")]
    assert in_force == ["the dataset's", "1.0", "bfloat16"]
    assert run.data.tags["fingerprint"] == stored.manifest["fingerprint"]
    assert {"tokens_per_s", "tokens_per_step", "acceptance_rate", "kv_use"} <= figures.keys()
    assert (figures["progress"], figures["summary/tokens_per_step"]) == (1, summary["tokens_per_step"])
    math = summary["by_category"]["math"]
    assert figures["acceptance_rate_by_category/math"] == math["num_accepted_tokens"] / math["num_draft_tokens"] > 0
    assert figures["acceptance_rate_by_worker/worker-0"] == figures["summary/acceptance_rate"]
    positions = experiment.client.get_metric_history(run.info.run_id, "acceptance_by_position")
    assert {point.step: point.value for point in positions} == dict(enumerate(summary["acceptance_per_position"], 1))
    (source,) = experiment.client.get_run(run.info.run_id).inputs.dataset_inputs
    assert (source.dataset.name, json.loads(source.dataset.profile)) == ("mt-bench", {"num_rows": 2})
    experiment.client.download_artifacts(run.info.run_id, "", str(tmp_path))
    assert json.loads((tmp_path / "summary.json").read_text()) == summary
    assert main([f"job={tmp_path / 'config.yaml'}", f"output.dir={tmp_path / 'again'}", "tracking=none"]) == 0
    assert Result(tmp_path / "again").summary["digest"] == summary["digest"]


def test_a_job_logs_its_report_unless_told_not_to_and_the_command_logs_one_to_the_same_run(
    jobs, experiment, tmp_path, monkeypatch, capsys
):
    def logged(number):
        run = experiment.runs[number].info
        names = [artifact.path for artifact in experiment.client.list_artifacts(run.run_id)]
        assert run.status == "FINISHED"
        if "report.html" in names:
            return Path(experiment.client.download_artifacts(run.run_id, "report.html", str(tmp_path))).read_text()
        return None

    first = jobs.run(questions(2), *experiment.words).folder
    second = jobs.run(questions(3), *experiment.words, "tracking.report=false").folder
    with monkeypatch.context() as patch:
        patch.setattr(page, "render", lambda *_, **__: 1 / 0)
        jobs.run(questions(1), *experiment.words)
    assert (report.main([str(first), "--no-mlflow"]), report.main([str(second), "--no-mlflow"])) == (0, 0)
    assert [logged(0), logged(1), logged(2)] == [(first / "report.html").read_text(), None, None]
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_TOKEN", "for another server")
        assert (report.main([str(second)]), logged(1)) == (0, None)
    assert "only the folder names it" in capsys.readouterr().err
    assert report.main([str(second)]) == 0
    assert (logged(1), len(experiment.runs)) == ((second / "report.html").read_text(), 3)
    assert report.main([str(second), f"--tracking-uri=sqlite:///{tmp_path}/none.db"]) == 1
    assert not (tmp_path / "none.db").exists()


def test_one_run_follows_a_job_through_a_stop_a_failure_and_a_resume(jobs, experiment):
    def interrupt(until):
        until(lambda: len(experiment.series("progress")) > 1)
        os.kill(os.getpid(), signal.SIGTERM)

    with meanwhile(interrupt):
        named = "tracking.run_name=it's $x", "tracking.tags={team:evals,try:1}"
        folder = jobs.run(*LONG_JOB, *experiment.words, *named, expect=143).folder
    assert [(run.info.status, run.info.run_name) for run in experiment.runs] == [("KILLED", "it's $x")]
    jobs.run(*LONG_JOB, *experiment.words, "engine.kv_cache_gb=0.00004", folder=folder, expect=1)
    assert [run.info.status for run in experiment.runs] == ["FAILED"]
    jobs.run(*LONG_JOB, *experiment.words, "drafter=none", "tracking.tags.try=3", folder=folder)
    [run] = experiment.runs
    assert (run.info.status, run.info.run_name) == ("FINISHED", "it's $x")
    assert run.data.tags.items() >= {"team": "evals", "try": "3"}.items()
    assert run.data.params["sampling.temperature"] == "1.0"
    steps = [point.step for point in experiment.series("progress")]
    assert steps == sorted(steps)


def test_the_environment_may_name_the_experiment_and_a_deleted_one_gets_its_remedy(
    jobs, server, experiment, request, monkeypatch, capsys
):
    folder = jobs.run(questions(1), "tracking=none").folder

    def track(**keys):
        run = open_run(folder)
        tracker = mlflow_run.MlflowRun(MlflowConfig(server.uri, **keys), run.manifest, str)
        tracker.start(secrets.token_hex(), run.manifest.job, str(folder))
        tracker.finish("", run.summary)
        return len(experiment.runs)

    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment.id)
    assert track() == 1
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", request.node.name)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")
    assert (track(), track(experiment="another")) == (2, 2)
    experiment.client.delete_experiment(experiment.id)
    with terminal():
        track()
    assert f"`mlflow experiments restore --experiment-id {experiment.id}`" in capsys.readouterr().err


def test_a_server_that_hangs_and_comes_back_gets_everything(jobs, server, experiment, caplog, monkeypatch):
    def hang(until):
        until(lambda: experiment.series("progress"))
        with monkeypatch.context() as patch:
            patch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
            server.signal("suspend")
            try:
                until(lambda: "MLflow at" in caplog.text)
            finally:
                server.signal("resume")

    taken, sample = [], metrics.RateMeter.sample
    monkeypatch.setattr(metrics.RateMeter, "sample", lambda *given: taken.append(sample(*given)) or taken[-1])
    with meanwhile(hang):
        jobs.run(*LONG_JOB, *experiment.words)
    assert caplog.text.count("MLflow at") == 1
    assert [run.info.status for run in experiment.runs] == ["FINISHED"]
    sent = [point.value for points in taken for point in points if point.name == "seconds"]
    assert [point.value for point in experiment.series("seconds")] == sent


def test_a_server_that_stops_in_the_middle_of_a_job_costs_one_warning(jobs, server, experiment, caplog):
    def stop(until):
        until(lambda: any(point.value > 0 for point in experiment.series("tokens_per_s")))
        assert [run.info.status for run in experiment.runs] == ["RUNNING"]
        server.stop()
        until(lambda: "MLflow at" in caplog.text)

    with meanwhile(stop):
        run = jobs.run(*LONG_JOB, *experiment.words)
    assert caplog.text.count("MLflow at") == 1
    assert run.summary["output_tokens"] == 1600


@pytest.mark.parametrize("silent", [False, True])
def test_a_server_that_is_down_or_silent_costs_one_warning_without_its_password(jobs, capsys, monkeypatch, silent):
    monkeypatch.setattr(mlflow_run, "_SLOW_CALL_S", 0.5)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "600")
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        if silent:
            reserved.listen()
        uri = f"http://me:hunter22@127.0.0.1:{reserved.getsockname()[1]}"
        run = jobs.run(questions(1), "tracking=mlflow", f"tracking.uri={uri}")
    err = capsys.readouterr().err
    assert (err.count("Warning: MLflow"), "too slow" in err) == (1, silent)
    assert "hunter22" not in err + str(run.manifest)
