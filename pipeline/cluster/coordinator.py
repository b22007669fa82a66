"""The driver's loop: admit workers, hand out shards, and deal with those that are lost or stand still."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from pipeline.cluster.pool import Pool
from pipeline.cluster.shard_tracker import ShardTracker
from pipeline.cluster.worker_messages import Assignment, WorkerInfo, WorkerLost, WorkerReport
from pipeline.data.store.stats import ShardStats
from pipeline.errors import JobError, UsageError

log = logging.getLogger(__name__)

_FAILED_STARTS = 3  # in a row, beyond the number of workers that were starting together
_OWN_PAUSE_S = 3.0  # a longer gap between two turns is the driver's own, and counts against no worker


@dataclass
class _Member:
    report: WorkerReport
    moved: float  # when it last showed life or, while it has tasks, progress
    admitted: bool = False
    dismissed: bool = False
    serial: int = 0  # of the orders last sent
    mark: tuple[int, int] = (0, 0)


@dataclass
class Coordinator:
    pool: Pool
    ledger: ShardTracker
    shard_size: float  # completions in a usual shard
    admit: Callable[[WorkerInfo], None]  # raises UsageError for a worker that must not take part
    committed: Callable[[ShardStats], None]
    deserted: Callable[[], None]  # the last worker is lost, and its suffix cache with it
    clock: Callable[[], float] = time.monotonic
    losses: int = 0
    reports: dict[str, WorkerReport] = field(default_factory=dict)  # the latest of each worker that was ever admitted
    _members: dict[str, _Member] = field(default_factory=dict)
    _failed_starts: int = 0
    _most_members: int = 0
    _turned: float | None = None
    _said: set[str] = field(default_factory=set)

    @property
    def working(self) -> list[str]:
        return [worker for worker, member in self._members.items() if member.admitted]

    def turn(self) -> None:
        """Wait for news, for up to about a second, and act on it."""
        for event in self.pool.poll(len(self.ledger.unfinished)):
            if isinstance(event, WorkerLost):
                self._lose(event)
            else:
                self._hear(event)
        now = self.clock()
        if self._turned is None or now > self._turned + 0.5:
            self._look_for_hangs(now)

    def completions_in_hand(self) -> int:
        """Finished, but not yet committed. Of two copies of a shard, the one that is ahead counts."""
        ahead: dict[int, int] = {}
        for worker, member in self._members.items():
            for task in self.ledger.tasks(worker):
                if task.trial is None:
                    ahead[task.shard] = max(ahead.get(task.shard, 0), member.report.completions.get(task.number, 0))
        return sum(ahead.values())

    def _hear(self, report: WorkerReport) -> None:
        worker, now = report.worker, self.clock()
        member = self._members.setdefault(worker, _Member(report, now))
        member.report = report
        self._most_members = max(self._most_members, len(self._members))
        for level, text in report.logs:
            if text not in self._said and len(self._said) < 1000:  # every worker says much the same
                self._said.add(text)
                log.log(level, "%s", text)
        changed = self._collect(report, now)
        mark = report.counters.get("steps", 0), report.serial
        if mark != member.mark or changed or not self.ledger.tasks(worker):
            member.mark, member.moved = mark, now
        self._examine(member)
        if member.admitted and not member.dismissed:
            self.reports[worker] = report
            hungry = report.wants > 0 and report.serial == member.serial
            shards = math.ceil(report.wants / self.shard_size)
            if hungry and self.ledger.grant(worker, shards, len(self._members), now):
                changed.add(worker)
        for name in changed & self._members.keys():
            self._members[name].serial += 1
            self.pool.send(name, Assignment(self._members[name].serial, self.ledger.tasks(name)))

    def _examine(self, member: _Member) -> None:
        """Admit a worker that is ready, and dismiss one that has failed. A JobError of a worker's ends the job."""
        report = member.report
        try:
            if report.failure:
                raise report.failure
            if report.crash:
                self._dismiss(member, f"it failed:\n{report.crash}")
            elif report.identity and not member.admitted:
                self._welcome(member, report.identity)
        except UsageError as refusal:
            others = [other for other in self._members.values() if other is not member and not other.dismissed]
            if not others and not self.reports:  # the job cannot run as it is configured
                raise
            self._dismiss(member, f"it was refused. {refusal}")

    def _collect(self, report: WorkerReport, now: float) -> set[str]:
        """Book a worker's finished tasks, and name the workers whose orders that changes."""
        changed: set[str] = set()
        for number, stats in report.done.items():
            finished, holders = self.ledger.complete(report.worker, number, now)
            changed.update(holders)
            if finished and stats:
                self.committed(stats)
        return changed

    def _welcome(self, member: _Member, identity: WorkerInfo) -> None:
        self.admit(identity)
        member.admitted = True
        self._failed_starts = 0
        log.info(
            "%s is ready (process %d on %s): %s",
            member.report.worker,
            identity.pid,
            identity.host,
            identity.description,
        )

    def _dismiss(self, member: _Member, cause: str) -> None:
        member.dismissed = True
        self.pool.dismiss(member.report.worker, cause)

    def _lose(self, loss: WorkerLost) -> None:
        member = self._members.pop(loss.worker, None)
        self.losses += 1
        log.warning("%s is lost: %s", loss.worker, loss.cause)
        if member is None or not member.admitted:
            self._failed_starts += not loss.with_node
            if self._failed_starts >= _FAILED_STARTS + self._most_members and not self.working:
                raise JobError(f"{self._failed_starts} workers in a row did not start. Of the last: {loss.cause}")
            return
        for row in self.ledger.release(loss.worker, blame=not loss.with_node):
            log.warning("Row %d kills a worker even when it runs alone, and is stored as crashed.", row)
        if not self.working:
            self.deserted()

    def _look_for_hangs(self, now: float) -> None:
        pause = now - (self._turned or now)
        self._turned = now
        for member in self._members.values():
            if pause > _OWN_PAUSE_S:
                member.moved += pause
            # Importing and compiling hold the interpreter's lock, so a worker that loads answers late.
            if not member.dismissed and now > member.moved + self.pool.hang_s * (1 if member.admitted else 4):
                self._dismiss(member, f"it made no progress for executor.hang_s={self.pool.hang_s:g} seconds")
