"""The tracker, against simulated workers."""

import random
from collections import Counter

import pytest

from pipeline.cluster.shard_tracker import ShardTracker
from pipeline.errors import JobError


def tracker_of(shards, size=4):
    return ShardTracker(range(shards), lambda shard: range(shard * size, (shard + 1) * size))


def simulate(seed, shards, size, kills, accidents=0.0, lost_nodes=0.0, unreadable=(), commits=None):
    """`kills(rows)` says whether a worker dies of running these rows together. Returns what was committed."""
    chance, tracker = random.Random(seed), tracker_of(shards, size)
    workers, commits, deaths = (
        [f"w{i}" for i in range(chance.randint(1, 4))],
        {} if commits is None else commits,
        Counter(),
    )
    for now in range(200_000):
        if not tracker.unfinished:
            return commits, deaths
        worker = chance.choice(workers)
        tracker.assign(worker, chance.randint(1, 3), len(workers), now)
        tasks = tracker.tasks(worker)
        assert len(tasks) <= 1 or not any(task.isolated for task in tasks)
        rows = {row for t in tasks for row in t.trial_rows or range(t.shard * size, (t.shard + 1) * size)}
        rows -= {row for task in tasks for row in task.crashed}.union(unreadable)
        cause = "node" if chance.random() < lost_nodes else "row" if kills(rows) else None
        if cause or (chance.random() < accidents and not any(task.isolated for task in tasks)):
            deaths[cause] += 1
            tracker.release(worker, blame=cause != "node")
            workers[workers.index(worker)] = f"w{now + 4}"
        elif tasks and chance.random() < 0.7:
            task = chance.choice(tasks)
            if rows:
                tracker.note_success()
            if tracker.complete(worker, task.number, now)[0]:
                assert task.shard not in commits
                commits[task.shard] = task.crashed
    raise AssertionError("the job does not end")


@pytest.mark.parametrize("size", [1, 4, 1000])
def test_exactly_the_rows_that_kill_are_crashed_whatever_else_goes_wrong(size):
    for seed in range(20):
        poison = set(random.Random(seed).sample(range(12 * size), seed % 3))
        commits, deaths = simulate(seed, 12, size, poison.intersection, accidents=0.1, lost_nodes=0.1)
        assert sorted(commits) == list(range(12))
        assert set().union(*commits.values()) == poison
        assert deaths["row"] <= 8 * len(poison)


def test_lost_nodes_never_count_against_a_row():
    commits, deaths = simulate(0, 6, 1, lambda rows: False, lost_nodes=0.97)
    assert deaths["node"] > 50
    assert not any(commits.values())


def test_rows_that_kill_only_together_stop_the_job():
    with pytest.raises(JobError, match="rows 4 to 7 together"):
        simulate(0, 3, 4, lambda rows: {5, 6} <= rows)


@pytest.mark.parametrize(
    ("shards", "size", "unreadable"), [(50, 4, ()), (1, 2, ()), (2, 1, ()), (1, 1, ()), (1, 3, [0]), (3, 1, [2])]
)
def test_when_every_row_kills_the_job_stops_and_stores_no_error(shards, size, unreadable):
    for seed in range(10):
        commits = {}
        with pytest.raises(JobError, match="no row is at fault"):
            simulate(seed, shards, size, bool, unreadable=unreadable, commits=commits)
        assert not any(commits.values())


def test_of_two_rows_the_one_that_kills_is_crashed_even_if_it_comes_first():
    assert simulate(1, 2, 1, {0}.intersection)[0] == {0: {0}, 1: set()}


def test_a_long_row_is_not_crashed_while_its_workers_save_more_of_it_before_they_die():
    tracker = tracker_of(1, size=1)
    for now in range(20):
        tracker.assign("w", 1, 1, now)
        (task,) = tracker.tasks("w")
        assert (task.trial_rows, task.crashed) == (None, set())
        assert not tracker.release("w", blame=True, advanced={task.number})


def test_the_first_worker_leaves_the_others_their_share():
    tracker = tracker_of(5)
    tracker.assign("a", 99, 2, now=0)
    tracker.assign("b", 99, 2, now=0)
    assert [[task.shard for task in tracker.tasks(worker)] for worker in "ab"] == [[0, 1, 2], [3, 4]]


def test_an_idle_worker_backs_up_a_straggler_and_the_first_copy_to_finish_counts():
    tracker = tracker_of(2)
    tracker.assign("slow", 1, 3, now=0)
    tracker.assign("quick", 1, 3, now=0)
    tracker.complete("quick", tracker.tasks("quick")[0].number, now=10)
    assert not tracker.assign("quick", 1, 3, now=11)
    assert tracker.assign("quick", 1, 3, now=16)
    assert not tracker.assign("third", 1, 3, now=16)
    (original,), (copy,) = tracker.tasks("slow"), tracker.tasks("quick")
    assert tracker.complete("quick", copy.number, now=20) == (True, ["slow", "quick"])
    assert tracker.complete("slow", original.number, now=21) == (False, [])
    assert not tracker.unfinished


def test_without_backups_a_straggler_is_left_to_its_worker():
    tracker = ShardTracker([0], lambda _: range(4), backups=False)
    assert tracker.assign("slow", 1, 2, now=0)
    assert not tracker.assign("quick", 1, 2, now=1000)
