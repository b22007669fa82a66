import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from pipeline.tracking.mlflow_store import StoreError, open_client
from tests.support.jobs import ROOT, questions

# Two processes that track a job each. They fork after the slow import, so they start in the same moment.
TWO_JOBS = """
import os, sys
from pipeline.data.store.reader import open_run
from pipeline.tracking.mlflow_run import MlflowConfig, MlflowRun, set_mlflow_environment
set_mlflow_environment()
import mlflow.store.tracking.sqlalchemy_store
run, child = open_run(sys.argv[1]), os.fork()
tracker = MlflowRun(MlflowConfig(report=False), run.manifest, str)
tracker.start(str(child), run.manifest.job, "folder")
tracker.finish("", run.summary)
if child:
    os.wait()
"""


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


@pytest.mark.long
def test_two_jobs_that_start_together_on_a_new_file_give_two_runs(jobs, tmp_path):
    folder, here = jobs.run(questions(1)).folder, tmp_path / "here"
    here.mkdir()
    env = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/kernels"}
    subprocess.run([sys.executable, "-c", TWO_JOBS, folder], cwd=here, env=env, check=True)
    with closing(sqlite3.connect(here / "mlflow.db")) as database:
        assert database.execute("SELECT status, experiment_id FROM runs").fetchall() == [("FINISHED", 1)] * 2
    assert sorted(os.listdir(here)) == ["mlflow.db", "mlruns"]


def test_a_stop_in_the_middle_of_the_migrations_leaves_no_file(tmp_path, monkeypatch):
    def stop(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("mlflow.store.db.utils._upgrade_db", stop)
    with pytest.raises(KeyboardInterrupt):
        open_client(f"sqlite:///{tmp_path}/mlflow.db")
    assert not (tmp_path / "mlflow.db").exists()


@contextmanager
def not_as_root():
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.parametrize(("folder_mode", "has_file"), [(0o555, False), (0o777, True)], ids=["folder", "file"])
def test_a_read_only_place_is_refused_before_mlflow_can_wait_for_it(monkeypatch, folder_mode, has_file):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with tempfile.TemporaryDirectory() as folder:
        if has_file:
            Path(folder, "mlflow.db").touch(0o444)
        os.chmod(folder, folder_mode)
        with not_as_root(), pytest.raises(StoreError, match=r"\(Permission denied\). Check its permissions"):
            open_client(f"sqlite:///{folder}/mlflow.db")


@pytest.mark.parametrize(
    ("uri", "remedy"),
    [
        ("{}/mlruns", "MLFLOW_ALLOW_FILE_STORE=true"),
        ("file://{}/mlruns", "MLFLOW_ALLOW_FILE_STORE=true"),
        ("sqlite:///{}/notes.txt", "file is not a database"),
    ],
)
def test_a_place_that_is_no_store_costs_one_warning_with_the_remedy(jobs, tmp_path, capsys, uri, remedy):
    (tmp_path / "notes.txt").write_text("Some notes.\n" * 20)
    jobs.run(questions(1), "tracking=mlflow", f"tracking.uri={uri.format(tmp_path)}")
    [warning] = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning: MLflow")]
    assert remedy in warning
    assert "set tracking.uri" in warning
