"""The contract on the real model: `pytest tests/long/real_contract.py`, a few minutes."""

import pytest

from pipeline.model.model_config import ModelConfig
from tests.support.jobs import Jobs, Result, questions

ROWS = [row | {"sampling": {"temperature": 0.7 * (i % 2)}} for i, row in enumerate(questions(8, turns=2))]
JOB = ("sampling.n=2", "sampling.logprobs=1", "sampling.max_tokens=20", "output.shard_rows=2")


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return Jobs(ModelConfig().name, tmp_path_factory.mktemp("real"))


@pytest.fixture(scope="module")
def plain(real):
    return real.run(ROWS, *JOB, "drafter=none", "engine.max_sequences=64", "engine.threads=2").parts


def test_one_sequence_at_a_time_with_drafts(real, plain):
    run = real.run(ROWS, *JOB, "engine.max_sequences=1")
    assert run.summary["num_accepted_tokens"] > 50
    assert run.parts == plain


def test_a_cache_that_preempts(real, plain):
    run = real.run(ROWS, *JOB, "engine.kv_cache_gb=0.007", "drafter.adaptive=false", "drafter.max_draft=2")
    assert run.attempts[0]["workers"]["worker-0"]["preemptions"] > 0
    assert run.parts == plain


def test_two_ray_workers_of_one_thread(real, plain):
    run = real.run(ROWS, *JOB, "executor=ray", "executor.workers=2", "engine.threads=1", "engine.max_sequences=2")
    assert len({stats["worker"] for stats in run.stats}) == 2
    assert run.parts == plain


def test_a_run_that_is_killed_and_resumed(real, plain):
    rows, folder = real.write(ROWS), real.new_folder()
    with real.start(rows, *JOB, "engine.max_sequences=2", folder=folder) as driver:
        driver.until(lambda: Result(folder).stats)
    assert not (folder / "summary.json").exists()
    assert real.run(rows, *JOB, folder=folder).parts == plain
