"""Jobs on one real Ray cluster, which declares two GPUs that are not there."""

import os

import pytest

from tests.support.jobs import questions

JOB = ("sampling.n=2", "sampling.logprobs=1", "sampling.max_tokens=48", "output.shard_rows=4", "engine.max_sequences=2")


@pytest.fixture(scope="module")
def cluster():
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    import ray

    ray.init("local", num_cpus=2, num_gpus=2, include_dashboard=False, object_store_memory=80 << 20)
    yield ray
    ray.shutdown()


def test_by_default_each_gpu_has_a_worker_and_both_commit_the_bytes_of_a_local_run(jobs, cluster, monkeypatch):
    from tests.support.actors import NOTES, TellsItsDevice

    monkeypatch.setattr("pipeline.cluster.ray_pool.WorkerActor", TellsItsDevice)
    rows = [row | {"sampling": {"temperature": 0.7 * (i % 2)}} for i, row in enumerate(questions(48, turns=2))]
    run = jobs.run(rows, *JOB, "executor=ray", "engine.device=auto")
    assert sorted(note.read_text() for note in (jobs.scratch / NOTES).iterdir()) == ["0", "1"]
    assert {stats["worker"] for stats in run.stats} == {"worker-0", "worker-1"}
    assert run.summary["replication"]["received_tokens"] > 0
    assert run.parts == jobs.run(rows, *JOB, "engine.max_sequences=64").parts
