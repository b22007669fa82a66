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
        self.now, self.events, self.orders, self.dismissed = 0.0, [], {}, {}
        ledger = ShardTracker(range(8), lambda shard: range(shard, shard + 1))
        self.crew = Coordinator(self, ledger, 1, self.admit, print, lambda: None, lambda: self.now)

    def admit(self, identity):
        if identity is UNFIT:
            raise UsageError("other numerics")

    def poll(self, unfinished):
        return self.events

    def send(self, worker, orders):
        self.orders[worker] = orders

    def dismiss(self, worker, cause):
        self.dismissed[worker] = cause

    def turn(self, *events, after=1):
        self.now += after
        self.events = events
        self.crew.turn()


@pytest.fixture
def script():
    return Script()


def test_a_worker_that_answers_but_does_not_step_is_hung_and_one_that_steps_or_idles_is_not(script):
    script.turn(
        WorkerReport("stuck", FIT, wants=1),
        WorkerReport("slow", FIT, wants=1),
        WorkerReport("mute", FIT),
        WorkerReport("idle", FIT),
    )
    for second in range(14):
        stuck, slow = (
            WorkerReport(name, FIT, 1, counters={"steps": n}) for name, n in (("stuck", 0), ("slow", second // 8))
        )
        script.turn(stuck, slow, WorkerReport("idle", FIT))
    assert sorted(script.dismissed) == ["mute", "stuck"]


def test_a_pause_of_the_driver_counts_against_no_worker(script):
    script.turn(WorkerReport("a", FIT, wants=1))
    script.turn(after=1000)
    assert not script.dismissed


def test_a_report_from_before_the_last_orders_gets_no_more_shards(script):
    script.turn(WorkerReport("a", FIT, wants=2))
    script.turn(WorkerReport("a", FIT, wants=2))
    assert len(script.orders["a"].tasks) == 2


@pytest.mark.parametrize("with_node", [False, True])
def test_a_lost_workers_shard_goes_to_another_and_is_suspect_unless_the_node_went(script, with_node):
    script.turn(WorkerReport("a", FIT, wants=1))
    script.turn(WorkerLost("a", "gone", with_node), WorkerReport("b", FIT, wants=1))
    assert [(task.shard, task.alone) for task in script.orders["b"].tasks] == [(0, not with_node)]


def test_a_worker_with_other_numerics_gets_no_work_while_the_others_go_on(script):
    script.turn(WorkerReport("a"), WorkerReport("b", UNFIT, wants=1))
    script.turn(WorkerLost("b", "refused"), WorkerReport("a", FIT, wants=1))
    assert (list(script.orders), list(script.dismissed)) == (["a"], ["b"])


def test_when_all_workers_have_other_numerics_the_job_is_refused(script):
    script.turn(WorkerReport("a"), WorkerReport("b", UNFIT))
    with pytest.raises(UsageError, match="other numerics"):
        script.turn(WorkerReport("a", UNFIT))


def test_workers_that_never_start_end_the_job_only_when_no_other_is_at_work(script):
    script.turn(WorkerReport("good", FIT))
    script.turn(*(WorkerLost(f"w{i}", "a bad node") for i in range(20)))
    with pytest.raises(JobError, match="did not start"):
        script.turn(WorkerLost("good", "gone"), WorkerLost("last", "a bad node"))
