"""The coordinator, with scripted reports and a clock that the test moves."""

import pytest

from pipeline.cluster.coordinator import Coordinator
from pipeline.cluster.shard_tracker import ShardTracker
from pipeline.cluster.worker_messages import WorkerInfo, WorkerLost, WorkerReport
from pipeline.errors import JobError, UsageError

FIT, UNFIT = (WorkerInfo(numerics, "probe", None, "kernels", "host", 1) for numerics in ("ours", "theirs"))


class Script:
    hang_s = 10

    def __init__(self):
        self.now, self.events, self.assignments, self.killed = 0.0, [], {}, {}
        tracker = ShardTracker(range(8), lambda shard: range(shard, shard + 1))
        self.coordinator = Coordinator(self, tracker, 1, self.check_worker, print, lambda: None, lambda: self.now)

    def check_worker(self, info):
        if info is UNFIT:
            raise UsageError("other numerics")

    def poll(self, unfinished):
        return self.events

    def assign(self, worker, assignment):
        self.assignments[worker] = assignment

    def kill(self, worker, cause):
        self.killed[worker] = cause

    def step(self, *events, after=1):
        self.now += after
        self.events = events
        self.coordinator.step()


@pytest.fixture
def script():
    return Script()


def test_a_worker_that_answers_but_does_not_step_is_hung_and_one_that_steps_or_idles_is_not(script):
    script.step(
        WorkerReport("stuck", FIT, demand=1),
        WorkerReport("slow", FIT, demand=1),
        WorkerReport("mute", FIT),
        WorkerReport("idle", FIT),
    )
    for second in range(14):
        stuck, slow = (
            WorkerReport(name, FIT, 1, counters={"steps": n}) for name, n in (("stuck", 0), ("slow", second // 8))
        )
        script.step(stuck, slow, WorkerReport("idle", FIT))
    assert sorted(script.killed) == ["mute", "stuck"]


def test_a_pause_of_the_driver_counts_against_no_worker(script):
    script.step(WorkerReport("a", FIT, demand=1))
    script.step(after=1000)
    assert not script.killed


def test_a_report_from_before_the_last_assignment_gets_no_more_shards(script):
    script.step(WorkerReport("a", FIT, demand=2))
    script.step(WorkerReport("a", FIT, demand=2))
    assert len(script.assignments["a"].tasks) == 2


@pytest.mark.parametrize("with_node", [False, True])
def test_a_lost_workers_shard_goes_to_another_and_is_suspect_unless_the_node_went(script, with_node):
    script.step(WorkerReport("a", FIT, demand=1))
    script.step(WorkerLost("a", "gone", with_node), WorkerReport("b", FIT, demand=1))
    assert [(task.shard, task.isolated) for task in script.assignments["b"].tasks] == [(0, not with_node)]


def test_a_worker_with_other_numerics_gets_no_work_while_the_others_go_on(script):
    script.step(WorkerReport("a"), WorkerReport("b", UNFIT, demand=1))
    script.step(WorkerLost("b", "refused"), WorkerReport("a", FIT, demand=1))
    assert (list(script.assignments), list(script.killed)) == (["a"], ["b"])


def test_when_all_workers_have_other_numerics_the_job_is_refused(script):
    script.step(WorkerReport("a"), WorkerReport("b", UNFIT))
    with pytest.raises(UsageError, match="other numerics"):
        script.step(WorkerReport("a", UNFIT))


def test_workers_that_never_start_end_the_job_only_when_no_other_is_at_work(script):
    script.step(WorkerReport("good", FIT))
    script.step(*(WorkerLost(f"w{i}", "a bad node") for i in range(20)))
    with pytest.raises(JobError, match="did not start"):
        script.step(WorkerLost("good", "gone"), WorkerLost("last", "a bad node"))
