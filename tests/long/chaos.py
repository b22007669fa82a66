"""`make chaos`: a hundred faults, on as few jobs as outlast them."""

import os
import random
import signal
from collections import Counter

import pytest

from tests.support.chaos import Chaos
from tests.support.jobs import Jobs

FAULTS = Counter(kill_worker=25, kill_starting_worker=22, kill_relay=34, freeze_worker=10, kill_driver=5, stop_driver=3)
ROWS = 2400


@pytest.mark.timeout(7200)
def test_jobs_survive_a_hundred_faults_with_the_bytes_of_a_quiet_run(tiny_model, tmp_path):
    seed, jobs = int(os.environ.get("CHAOS_SEED", "1")), Jobs(tiny_model, tmp_path)
    faults = list(FAULTS.elements())
    random.Random(seed).shuffle(faults)
    while faults:
        with Chaos(jobs, ROWS, seed + len(faults)) as chaos:
            while faults and (done := len(chaos.run.stats) / (ROWS / 8)) < 0.6:
                chaos.strike(fault := faults.pop())
                print(f"Survived {fault} at {done:.0%} of a job; {len(faults)} to go.", flush=True)
            finish_with_a_frozen_worker(chaos)
        chaos.assert_same_as_a_quiet_run()
        print("Survived a last freeze, with the bytes of a quiet run.", flush=True)


def finish_with_a_frozen_worker(chaos):
    """Nothing notices this freeze, so only backup copies of the frozen worker's shards can end the job."""
    if chaos.driver:
        chaos.end_driver(signal.SIGTERM)
    chaos.start("executor=ray", "executor.workers=2", "executor.hang_s=3600", "engine.max_sequences=16")
    name, frozen = chaos.pick_worker()
    before = {stats["shard"] for stats in chaos.run.stats}
    chaos.driver.until(lambda: any(s["worker"] == name and s["shard"] not in before for s in chaos.run.stats))
    frozen.suspend()
    chaos.driver.family()
    assert chaos.driver.wait(900) == 0, chaos.driver.stderr
    assert "is lost" not in chaos.driver.stderr
    assert not chaos.driver.family()
