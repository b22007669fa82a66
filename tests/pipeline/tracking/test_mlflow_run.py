import socket

from tests.support.jobs import questions


def test_a_job_has_one_run_with_its_parameters_metrics_and_digest_across_a_resume(jobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    job = (questions(8), "tracking=mlflow", "drafter.adaptive=false", "sampling.temperature=0")
    run = jobs.run(*job)
    (run.folder / "data/part-00000000.parquet").unlink()
    jobs.run(*job, folder=run.folder)

    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    (tracked,) = client.search_runs([client.get_experiment_by_name("reprise").experiment_id])
    assert tracked.info.status == "FINISHED"
    assert (tracked.data.params["drafter"], tracked.data.params["sampling.max_tokens"]) == ("suffix", "24")
    assert tracked.data.tags["digest"] == run.summary["digest"]
    assert tracked.data.metrics["tokens_per_s"] > 0
    assert 0 < tracked.data.metrics["acceptance_rate"] <= 1


def test_a_server_that_is_down_costs_one_warning_without_its_password(jobs, capsys):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        uri = f"http://me:hunter22@127.0.0.1:{reserved.getsockname()[1]}"
        run = jobs.run(questions(1), "tracking=mlflow", f"tracking.uri={uri}")
    err = capsys.readouterr().err
    assert err.count("Warning: MLflow") == 1
    assert "hunter22" not in err + str(run.manifest)
