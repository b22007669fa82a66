"""Jobs on one real Ray cluster, which declares two GPUs that are not there."""

import psutil
import pytest

from pipeline.cluster.executor_config import RayConfig
from pipeline.cluster.ray.session import ray_session
from tests.support.jobs import questions

JOB = ("sampling.n=2", "sampling.logprobs=1", "sampling.max_tokens=48", "output.shard_rows=4", "engine.max_sequences=2")


@pytest.fixture(scope="module")
def cluster():
    """Gives the processes that it is made of."""
    earlier = set(psutil.Process().children(recursive=True))
    with ray_session(RayConfig(), num_cpus=2, num_gpus=2):
        yield set(psutil.Process().children(recursive=True)) - earlier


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


def test_by_default_each_gpu_has_a_worker_and_both_commit_the_bytes_of_a_local_run(jobs, cluster, monkeypatch):
    from tests.support.actors import NOTES, TellsItsDevice

    monkeypatch.setattr("pipeline.cluster.ray.actor_pool.WorkerActor", TellsItsDevice)
    rows = [row | {"sampling": {"temperature": 0.7 * (i % 2)}} for i, row in enumerate(questions(48, turns=2))]
    run = jobs.run(rows, *JOB, "executor=ray", "engine.device=auto")
    assert sorted(note.read_text() for note in (jobs.scratch / NOTES).iterdir()) == ["0", "1"]
    assert {stats["worker"] for stats in run.stats} == {"worker-0", "worker-1"}
    assert run.summary["replication"]["received_tokens"] > 0
    assert run.parts == jobs.run(rows, *JOB, "engine.max_sequences=64").parts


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
