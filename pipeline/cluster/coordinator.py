"""The driver's loop: admit workers, assign shards, and deal with workers that are lost or hang."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from pipeline.cluster.pool import Pool
from pipeline.cluster.shard_tracker import ShardTracker
from pipeline.cluster.worker_messages import Assignment, WorkerInfo, WorkerLost, WorkerReport
from pipeline.data.store.stats import ShardStats
from pipeline.errors import JobError, UsageError

log = logging.getLogger(__name__)

_MAX_FAILED_STARTS = 3  # in a row, beyond the number of workers that were starting together
_MAX_LOG_LINES = 1000  # distinct ones, from all workers
_HANG_CHECK_S = 0.5
_DRIVER_PAUSE_S = 3.0  # a longer gap between two checks is the driver's own, and counts against no worker
_LOADING_PATIENCE = 4  # times `hang_s`: importing and compiling hold the GIL, so a worker that loads answers late


@dataclass
class _WorkerState:
    report: WorkerReport  # its latest
    last_progress: float  # when it last made progress; with no tasks, a report is enough
    admitted: bool = False
    killed: bool = False
    version: int = 0  # of the assignment last sent


@dataclass
class Coordinator:
    pool: Pool
    tracker: ShardTracker
    shard_size: float  # completions in a usual shard
    check_worker: Callable[[WorkerInfo], None]  # raises UsageError for a worker that must not take part
    on_commit: Callable[[ShardStats], None]
    on_last_worker_lost: Callable[[], None]
    clock: Callable[[], float] = time.monotonic
    lost_workers: int = 0
    reports: dict[str, WorkerReport] = field(default_factory=dict)  # the latest of each worker that was ever admitted
    _workers: dict[str, _WorkerState] = field(default_factory=dict)
    _peak_workers: int = 0
    _failed_starts: int = 0
    _last_hang_check: float | None = None
    _logged: set[str] = field(default_factory=set)

    @property
    def active_workers(self) -> list[str]:
        return [worker for worker, state in self._workers.items() if state.admitted]

    def step(self) -> None:
        """Wait for reports and losses, for up to about a second, and act on them."""
        for event in self.pool.poll(len(self.tracker.unfinished)):
            if isinstance(event, WorkerLost):
                self._on_lost(event)
            else:
                self._on_report(event)
        now = self.clock()
        if self._last_hang_check is None or now > self._last_hang_check + _HANG_CHECK_S:
            self._kill_hung_workers(now)

    def uncommitted_completions(self, saved: Mapping[int, int]) -> int:
        """Finished, but in no part yet. `saved` has those of earlier attempts. Of two copies, the one ahead counts."""
        by_shard = {shard: count for shard, count in saved.items() if shard in self.tracker.unfinished}
        for worker, state in self._workers.items():
            for task in self.tracker.tasks(worker):
                if task.trial_rows is None:
                    finished = state.report.completions.get(task.number, 0)
                    by_shard[task.shard] = max(by_shard.get(task.shard, 0), finished)
        return sum(by_shard.values())

    def _on_report(self, report: WorkerReport) -> None:
        worker, now = report.worker, self.clock()
        state = self._workers.setdefault(worker, _WorkerState(report, now))
        previous, state.report = state.report, report
        self._peak_workers = max(self._peak_workers, len(self._workers))
        self._forward_logs(report)
        if report.answered:
            self.tracker.note_success()
        reassigned = self._complete_tasks(report, now)
        stepped = report.counters.get("steps", 0) != previous.counters.get("steps", 0)
        if stepped or report.version != previous.version or reassigned or not self.tracker.tasks(worker):
            state.last_progress = now
        self._admit_or_kill(state)
        if state.admitted and not state.killed:
            self.reports[worker] = report
            # A report from before its latest assignment asks again for what it has been given.
            if report.demand > 0 and report.version == state.version:
                shards = math.ceil(report.demand / self.shard_size)
                if self.tracker.assign(worker, shards, len(self._workers), now):
                    reassigned.add(worker)
        for name in reassigned & self._workers.keys():
            self._workers[name].version += 1
            self.pool.assign(name, Assignment(self._workers[name].version, self.tracker.tasks(name)))

    def _forward_logs(self, report: WorkerReport) -> None:
        """Each line is logged once, as every worker says much the same."""
        for level, text in report.logs:
            if text not in self._logged and len(self._logged) < _MAX_LOG_LINES:
                self._logged.add(text)
                log.log(level, "%s", text)

    def _complete_tasks(self, report: WorkerReport, now: float) -> set[str]:
        """Returns the workers that need a new assignment."""
        reassigned: set[str] = set()
        for number, stats in report.done.items():
            finished_shard, relieved = self.tracker.complete(report.worker, number, now)
            reassigned.update(relieved)
            if finished_shard and stats:
                self.on_commit(stats)
        return reassigned

    def _admit_or_kill(self, state: _WorkerState) -> None:
        """Admit a worker that is ready, and kill one that has failed. A worker's JobError ends the job."""
        report = state.report
        try:
            if report.failure:
                raise report.failure
            if report.crash:
                self._kill(state, f"it failed:\n{report.crash}")
            elif (info := report.info) and not state.admitted:
                self.check_worker(info)
                state.admitted = True
                self._failed_starts = 0
                log.info("%s is ready (process %d on %s): %s", report.worker, info.pid, info.host, info.description)
        except UsageError as refusal:
            others = [other for other in self._workers.values() if other is not state and not other.killed]
            if not others and not self.reports:  # the job cannot run as it is configured
                raise
            self._kill(state, f"it was refused. {refusal}")

    def _kill(self, state: _WorkerState, cause: str) -> None:
        state.killed = True
        self.pool.kill(state.report.worker, cause)

    def _on_lost(self, lost: WorkerLost) -> None:
        state = self._workers.pop(lost.worker, None)
        self.lost_workers += 1
        log.warning("%s is lost: %s", lost.worker, lost.cause)
        if state is None or not state.admitted:
            if not lost.with_node:
                self._failed_starts += 1
            if self._failed_starts >= _MAX_FAILED_STARTS + self._peak_workers and not self.active_workers:
                raise JobError(f"{self._failed_starts} workers in a row did not start. Of the last: {lost.cause}")
            return
        for row in self.tracker.release(lost.worker, blame=not lost.with_node, advanced=state.report.advanced):
            log.warning("Row %d kills a worker even when it runs alone, and is stored as crashed.", row)
        if not self.active_workers:
            self.on_last_worker_lost()

    def _kill_hung_workers(self, now: float) -> None:
        gap = now - (self._last_hang_check or now)
        self._last_hang_check = now
        for state in self._workers.values():
            if gap > _DRIVER_PAUSE_S:
                state.last_progress += gap
            timeout = self.pool.hang_s * (1 if state.admitted else _LOADING_PATIENCE)
            if not state.killed and now > state.last_progress + timeout:
                self._kill(state, f"it made no progress for executor.hang_s={self.pool.hang_s:g} seconds")
