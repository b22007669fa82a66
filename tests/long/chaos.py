"""`make chaos`: CHAOS_FAULTS faults (100) at moments drawn from CHAOS_SEED, in four series of jobs side by side."""

import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import pytest

from tests.support import forks, witness
from tests.support.chaos import Chaos
from tests.support.jobs import Jobs, Result

# Of 1,000. A fault costs about ten seconds on Ray, one on the local executor, and forty if it comes late.
ON_RAY = Counter(
    kill_worker=20,
    kill_starting_worker=15,
    kill_relay=35,
    freeze_worker=10,
    kill_driver=10,
    stop_driver=10,
    stop_every_process=10,
)
LOCAL = Counter(stop_driver=150, interrupt_driver=50, kill_driver=165, kill_starting_driver=65)  # in each of two
LATE = Counter(kill_driver_late=30)


def scaled(mix, total, chance):
    """Every kind occurs at least once."""
    faults = [fault for fault, share in mix.items() for _ in range(max(round(share * total / 1000), 1))]
    chance.shuffle(faults)
    return faults


class Series:
    """Jobs, one after the other, until they have had all these faults."""

    def __init__(self, name, faults, failed):
        self.name, self.faults, self.failed = name, faults, failed
        self.survived, self.amid_children = Counter(), 0

    def run(self, new_chaos, seeds):
        try:
            while self.faults and not self.failed.is_set():
                with new_chaos(seed=next(seeds)) as chaos:
                    self._harm(chaos)
                    if chaos.forked:
                        chaos.finish()
                    else:
                        finish_with_a_frozen_worker(chaos)
                chaos.assert_same_as_a_quiet_run(quiet_run(chaos))
                print(f"{self.name}: a job has ended with the bytes of a quiet run.", flush=True)
        except BaseException as failure:
            print(f"{self.name}: failed: {failure!r:.500}", flush=True)
            self.failed.set()
            raise

    def _harm(self, chaos):
        done = 0.0
        # On Ray the end of a job is left to `finish_with_a_frozen_worker`.
        while self.faults and not self.failed.is_set() and (chaos.forked or done < 0.6):
            if not chaos.strike(self.faults[-1]):
                return
            fault, generated = self.faults.pop(), chaos.generated()
            done = generated.total() / sum(chaos.sizes)
            self.survived[fault] += 1
            self.amid_children += any(made < chaos.sizes[row] for row, made in generated.items())
            print(f"{self.name}: {fault} at {done:.0%} of a job; {len(self.faults)} to go.", flush=True)


@pytest.mark.timeout(0)
def test_jobs_survive_faults_with_the_bytes_of_a_quiet_run_and_keep_their_finished_work(tiny_model, tmp_path):
    total, seed = int(os.environ.get("CHAOS_FAULTS", "100")), int(os.environ.get("CHAOS_SEED", "1"))
    jobs, chance, failed = Jobs(tiny_model, tmp_path), random.Random(seed), threading.Event()
    forks.start_server(tiny_model)
    local = partial(Chaos, jobs, 9, forked=True, step_s=0.004)
    plans = {
        Series("Ray", scaled(ON_RAY, total, chance), failed): partial(Chaos, jobs, 90, step_s=0.015),
        Series("local 1", scaled(LOCAL, total, chance), failed): local,
        Series("local 2", scaled(LOCAL, total, chance), failed): local,
        Series("late", scaled(LATE, total, chance), failed): partial(Chaos, jobs, 18, forked=True, step_s=0.06),
    }
    with ThreadPoolExecutor(len(plans)) as threads:
        runs = [
            threads.submit(series.run, new_chaos, count(chance.randrange(10**9))) for series, new_chaos in plans.items()
        ]
    for run in runs:
        run.result()
    for series in plans:
        survived = series.survived.total()
        print(f"{series.name}: {survived} faults, {series.amid_children} amid a row's children:", dict(series.survived))
    assert sum(series.amid_children for series in plans) > total / 2


def quiet_run(chaos):
    quiet, log = Result(chaos.jobs.new_folder()), chaos.jobs.new_log()
    words = chaos.jobs.words(chaos.rows, *chaos.job, "drafter=none", folder=quiet.folder)
    with forks.ForkedDriver(words, log, witness.settings(os.devnull)) as driver:
        assert driver.wait(900) == 0, driver.stderr
    return quiet


def finish_with_a_frozen_worker(chaos):
    """Nothing notices this freeze, so only backup copies of the frozen worker's shards can end the job."""
    if chaos.driver:
        chaos.stop_driver()
    chaos.start("executor.hang_s=3600", "engine.max_sequences=16", step_s=0.005)
    name, frozen = chaos.pick_worker()
    before = {stats["shard"] for stats in chaos.run.stats}
    chaos.driver.until(lambda: any(s["worker"] == name and s["shard"] not in before for s in chaos.run.stats))
    chaos.send(frozen, signal.SIGSTOP)
    chaos.driver.family()
    assert chaos.driver.wait(900) == 0, chaos.driver.stderr
    assert "is lost" not in chaos.driver.stderr
    assert not chaos.driver.family()
