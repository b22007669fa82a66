"""The CPU time of the driver's and the relay's own logic for many simulated workers, without Ray's calls.

Each worker stands for a GPU that makes 12,000 tokens a second and finishes a shard of 1,024 completions every 17 s.
Its tokens are drawn at random, by Zipf's law.
"""

from __future__ import annotations

import logging
import math
import pickle
import time

import numpy as np

from drafters.suffix import Updates
from pipeline.cluster.coordinator import Coordinator
from pipeline.cluster.replication.relay import Cursor, Packet, Relay, SyncRequest
from pipeline.cluster.shard_tracker import ShardTracker
from pipeline.cluster.timeline import Timeline
from pipeline.cluster.worker_messages import Assignment, WorkerInfo, WorkerLost, WorkerReport
from pipeline.engine.request import EngineStats

TOKENS_PER_S, SHARD, SHARD_S, SEQUENCES, SECONDS = 12_000, 1024, 17, 256, 40


class Crowd:
    """A pool whose workers each report once a second."""

    hang_s = 300.0

    def __init__(self, workers: int) -> None:
        self.second = 0
        self.assignments = {f"worker-{number}": Assignment(0, ()) for number in range(workers)}

    def poll(self, unfinished: int) -> list[WorkerReport | WorkerLost]:
        self.second += 1
        info, counters = WorkerInfo("", "", None, "", "", 0), vars(EngineStats(steps=self.second))
        reports: list[WorkerReport | WorkerLost] = []
        for number, (worker, (version, tasks)) in enumerate(self.assignments.items()):
            done = {task.number: None for task in tasks[:1] if (self.second + number) % SHARD_S == 0}
            report = WorkerReport(worker, info, version, int(len(tasks) < 2), dict(done), counters=counters)
            reports.append(pickle.loads(pickle.dumps(report)))
        return reports

    def assign(self, worker: str, assignment: Assignment) -> None:
        self.assignments[worker] = assignment

    def kill(self, worker: str, cause: str) -> None:
        raise AssertionError(cause)


def driver_load(workers: int) -> float:
    crowd, timeline = Crowd(workers), Timeline(0, 10**9)
    tracker = ShardTracker(range(10 * workers), lambda shard: range(shard * SHARD, (shard + 1) * SHARD))
    coordinator = Coordinator(crowd, tracker, SHARD, lambda _: None, lambda _: None, lambda: None, lambda: crowd.second)
    began = time.process_time()
    for _ in range(SECONDS):
        coordinator.step()
        for _ in range(2):
            timeline.record(coordinator.uncommitted_completions({}), coordinator.reports, coordinator.active_workers, 0)
    return (time.process_time() - began) / SECONDS


def relay_load(workers: int) -> tuple[float, float, float, float]:
    """The share of a core, calls a second, bytes sent a second, and the allowance that a worker uses in a second."""
    now, pause, busy_s = 0.0, 0.1, 0.0
    relay = Relay(lambda: now)
    cursors: dict[int, Cursor] = {}
    random = np.random.default_rng(0)
    text = (random.zipf(1.2, 1 << 23) % 100_000).astype(np.int32)
    calls = sent = received = offset = 0
    while now < SECONDS:
        length = math.ceil(TOKENS_PER_S * pause / SEQUENCES)  # that each sequence has gained
        streams, offsets = np.arange(SEQUENCES), np.full(SEQUENCES, offset, np.int32)
        starts = np.arange(SEQUENCES + 1, dtype=np.int32) * length
        offset += length
        round_s = length * SEQUENCES / TOKENS_PER_S
        for worker in range(workers):
            tokens = text[random.integers(len(text) - starts[-1]) :][: starts[-1]]
            updates = Updates(streams, offsets, starts, tokens, np.zeros(SEQUENCES, bool))
            packet = Packet(worker, 0, len(tokens), now, pickle.dumps(updates))
            began = time.process_time()
            reply = relay.sync(SyncRequest(worker, cursors.get(worker), packet))
            sent += len(pickle.dumps(reply))
            busy_s += time.process_time() - began
            cursors[worker], pause = reply.cursor, reply.pause_s
            now += round_s / workers
            calls += 1
            received += sum(item.tokens for items in (reply.packets, reply.summaries) for item in items)
    return busy_s / now, calls / now, sent / now, received / workers / now


def main() -> None:
    logging.disable()
    print("| Workers | Driver | Relay | Its calls a second | Its MB/s out | A worker's tokens a second in |")
    print("|---" * 6 + "|")
    for workers in (2, 64, 1000):
        load, calls, sent, delivered = relay_load(workers)
        relay = f"{load:.2%} | {calls:.0f} | {sent / 1e6:.1f} | {delivered:,.0f}"
        print(f"| {workers:,} | {driver_load(workers):.2%} | {relay} |")


if __name__ == "__main__":
    main()
