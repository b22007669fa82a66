"""Jobs on one real Ray cluster, which declares two GPUs that are not there."""

import os
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import psutil
import pytest

from pipeline.cluster.executor_config import RayConfig
from pipeline.cluster.ray.session import ray_session
from pipeline.engine.engine_config import EngineConfig
from tests.support.jobs import ROOT, questions

JOB = ("sampling.n=2", "sampling.logprobs=1", "sampling.max_tokens=48", "output.shard_rows=4", "engine.max_sequences=2")


@pytest.fixture(scope="module")
def long_tmpdir(tmp_path_factory):
    return tmp_path_factory.mktemp("x" * 100)


@pytest.fixture(scope="module")
def cluster(long_tmpdir):
    """Gives the processes that it is made of."""
    earlier = set(psutil.Process().children(recursive=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(long_tmpdir))
        patch.setattr(tempfile, "tempdir", None)
        with ray_session(RayConfig(), num_cpus=2, num_gpus=2):
            patch.undo()
            yield set(psutil.Process().children(recursive=True)) - earlier


def test_an_embedded_ray_keeps_its_files_in_a_tmpdir_that_is_too_long_for_a_socket(cluster, long_tmpdir):
    assert list(long_tmpdir.glob("ray/session_2*/logs/raylet.out"))


@pytest.mark.parametrize("other", ["Ray", "Python"])
def test_a_cluster_of_other_versions_is_refused_with_both(cluster, other):
    import ray

    ours = ("2.1.0", sys.version.split()[0]) if other == "Ray" else (ray.__version__, "3.9.1")
    script = f"""
import ray._private.utils, pipeline.cluster.ray.session as session, pipeline.command as command
ray._private.utils.compute_version_info = lambda: {ours!r}
config = session.RayConfig(address={ray.get_runtime_context().gcs_address!r})
command.leave(command.guarded(session.ray_session(config).__enter__))
"""
    env = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/kernels"}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=False)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert f"Ray: {ray.__version__} Python: {sys.version.split()[0]}" in done.stderr
    assert f"Ray: {ours[0]} Python: {ours[1]}" in done.stderr


def test_a_gpu_that_ray_offers_and_torch_cannot_use_is_an_error(jobs, cluster, capsys):
    import torch

    if torch.cuda.is_available():
        pytest.skip("this machine has a GPU")
    jobs.run(questions(1), "executor=ray", "engine.device=auto", "drafter=none", expect=2)
    assert "sees no GPU" in capsys.readouterr().err


def test_apple_silicons_gpu_is_not_counted_and_a_cluster_without_gpus_names_the_key(cluster, monkeypatch, caplog):
    from pipeline.cluster.ray import actor_pool

    def warns(device):
        caplog.clear()
        with actor_pool.RayPool(RayConfig(address="auto"), SimpleNamespace(engine=EngineConfig(device=device))):
            return "asks for CPU workers. Set engine.device=cuda" in caplog.text

    assert not warns("auto")
    monkeypatch.setattr(actor_pool, "sys", SimpleNamespace(platform="darwin"))
    assert [(node.cpus, node.gpus) for node in actor_pool._live_nodes()] == [(2, 0)]
    assert (warns("auto"), warns("cpu")) == (True, False)


def test_an_embedded_ray_listens_on_loopback_only_and_lacks_the_process_that_asks_for_cloud_metadata(cluster):
    sockets = [connection for process in cluster for connection in process.net_connections()]
    assert {connection.laddr.ip.removeprefix("::ffff:") for connection in sockets} == {"127.0.0.1"}
    commands = " ".join(word for process in cluster for word in process.cmdline())
    assert "gcs_server" in commands
    assert "dashboard.py" not in commands
    assert not [process for process in cluster if "DashboardAgent" in process.cmdline()[0]]


def test_an_embedded_rays_workers_have_the_drivers_priority(cluster):
    import ray

    assert ray.get(ray.remote(lambda: psutil.Process().nice()).remote()) == psutil.Process().nice()


@pytest.mark.long
def test_by_default_each_gpu_has_a_worker_and_both_commit_the_bytes_of_a_local_run(jobs, cluster, monkeypatch):
    from tests.support.actors import NOTES, TellsItsDevice

    monkeypatch.setattr("pipeline.cluster.ray.actor_pool.WorkerActor", TellsItsDevice)
    rows = [row | {"sampling": {"temperature": 0.7 * (i % 2)}} for i, row in enumerate(questions(48, turns=2))]
    run = jobs.run(rows, *JOB, "executor=ray", "engine.device=auto")
    assert sorted(note.read_text() for note in (jobs.scratch / NOTES).iterdir()) == ["0", "1"]
    assert {stats["worker"] for stats in run.stats} == {"worker-0", "worker-1"}
    assert run.summary["replication"]["received_tokens"] > 0
    assert run.parts == jobs.run(rows, *JOB, "engine.max_sequences=64").parts


@pytest.mark.long
def test_a_row_that_kills_every_worker_is_the_only_one_crashed_and_the_next_run_retries_it(jobs, cluster, monkeypatch):
    from tests.support.actors import POISON_SEED, DiesOfPoison

    monkeypatch.setattr("pipeline.cluster.ray.actor_pool.WorkerActor", DiesOfPoison)
    rows = questions(12)
    rows[6]["sampling"] = {"seed": POISON_SEED}
    run = jobs.run(rows, *JOB, "executor=ray", "drafter=none", expect=3)
    quiet = jobs.run(rows, *JOB)
    assert [(row["id"], row["error"].partition(":")[0]) for row in run.rows if row["error"]] == [("q6", "crashed")] * 2
    assert [row for row in run.rows if row["id"] != "q6"] == [row for row in quiet.rows if row["id"] != "q6"]
    assert run.attempts[0]["lost_workers"] == 4
    assert jobs.run(rows, *JOB, folder=run.folder).parts == quiet.parts


def test_a_job_whose_gpus_are_all_taken_says_what_it_waits_for_and_gives_up(jobs, cluster, monkeypatch, capsys):
    from ray.util import placement_group, remove_placement_group

    monkeypatch.setattr("pipeline.cluster.ray.actor_pool._ACTOR_START_S", 1)
    taken = placement_group([{"GPU": 2}])
    assert taken.wait(30)
    words = "executor=ray", "executor.address=auto", "executor.workers=3", "executor.wait_s=3", "engine.device=cuda"
    try:
        jobs.run(questions(12), *JOB, *words, "drafter=none", expect=1)
    finally:
        remove_placement_group(taken)
    err = capsys.readouterr().err
    assert "Waiting for 3 of 3 workers, each of which needs a GPU. The cluster has 2 CPUs and 2 GPUs" in err
    assert "Error: After executor.wait_s=3 seconds" in err
