"""Two real workers, on threads."""

import contextlib
import threading

from pipeline.cluster.worker import Placement, Worker, worker_name
from pipeline.generation.shard_routine import ShardRoutine
from tests.support.jobs import questions


class Threads:
    hang_s = float("inf")

    def __init__(self, spec):
        self.workers = {worker_name(number): Worker(number, spec, Placement(0.5)) for number in range(2)}

    def poll(self, unfinished):
        return [worker.report() for worker in self.workers.values()]

    def assign(self, worker, assignment):
        self.workers[worker].assign(assignment)


def test_a_backup_copy_finishes_a_stragglers_shard_and_the_straggler_drops_it(jobs, monkeypatch):
    job = questions(8), "output.shard_rows=4", "engine.threads=1"
    expected = jobs.run(*job).parts
    begun, stragglers = threading.Event(), []

    def step(routine, real=ShardRoutine.step):
        if routine._worker == "worker-0" and routine._engine.counters.steps >= 2:
            stragglers[:] = [routine]
            begun.set()
            threading.Event().wait(0.01)
        elif routine._worker == "worker-0" or begun.wait(0.01):
            real(routine)

    @contextlib.contextmanager
    def open_pool(_, spec):
        pool = Threads(spec)
        for worker in pool.workers.values():
            worker.start()
        yield pool
        pool.poll(0)
        for worker in pool.workers.values():
            worker.stop()

    monkeypatch.setattr(ShardRoutine, "step", step)
    monkeypatch.setattr("pipeline.cluster.attempt.open_pool", open_pool)
    monkeypatch.setattr("pipeline.cluster.worker.REPORT_S", 0.05)
    monkeypatch.setattr("pipeline.cluster.shard_tracker._BACKUP_AFTER_S", 0)
    run = jobs.run(*job)
    assert run.parts == expected
    assert {stats["worker"] for stats in run.stats} == {"worker-1"}
    assert stragglers[0]._engine.idle
    assert not stragglers[0].busy
