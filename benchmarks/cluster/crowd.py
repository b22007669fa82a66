"""The CPU time of the driver's and the relay's own logic for many simulated workers, without Ray's calls.

Each worker stands for a GPU that makes 12,000 tokens a second and finishes a shard of 1,024 completions every 17 s.
"""

from __future__ import annotations

import logging
import pickle
import time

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
    """The share of a core, calls a second, bytes sent a second, and the share of the others' tokens that arrives."""
    now, pause = 0.0, 0.1
    relay = Relay(lambda: now)
    cursors: dict[int, Cursor] = {}
    calls = sent = received = dropped = 0
    began = time.process_time()
    while now < SECONDS:
        for worker in range(workers):
            tokens = int(TOKENS_PER_S * pause)
            packet = Packet(worker, 0, tokens, now, bytes(4 * tokens + 17 * SEQUENCES))
            reply = relay.sync(SyncRequest(worker, cursors.get(worker), packet))
            cursors[worker], pause = reply.cursor, reply.pause_s
            now += pause / workers
            calls += 1
            sent += len(pickle.dumps(reply))
            received += sum(packet.tokens for packet in reply.packets)
            dropped += reply.dropped
    return (time.process_time() - began) / now, calls / now, sent / now, received / (received + dropped)


def main() -> None:
    logging.disable()
    print("| Workers | Driver | Relay | Its calls a second | Its MB/s out | Tokens delivered |")
    print("|---" * 6 + "|")
    for workers in (2, 64, 1000):
        load, calls, sent, delivered = relay_load(workers)
        relay = f"{load:.2%} | {calls:.0f} | {sent / 1e6:.1f} | {delivered:.1%}"
        print(f"| {workers:,} | {driver_load(workers):.2%} | {relay} |")


if __name__ == "__main__":
    main()
