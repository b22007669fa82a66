"""One start of the driver on a run folder: find what is missing, have it made, and finish the run."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pipeline.cluster.coordinator import Coordinator
from pipeline.cluster.executor_config import ExecutorConfig
from pipeline.cluster.pool import open_pool
from pipeline.cluster.replication.warm_start import gather_outputs
from pipeline.cluster.shard_tracker import ShardTracker
from pipeline.cluster.timeline import Timeline
from pipeline.cluster.worker_messages import WorkerInfo
from pipeline.data.store.claim import Claim
from pipeline.data.store.folder import RunFolder
from pipeline.data.store.grades import sweep_grades
from pipeline.data.store.location import StorageError
from pipeline.data.store.manifest import Manifest
from pipeline.data.store.parallel import bounded_map
from pipeline.data.store.reader import Run
from pipeline.data.store.saved import SavedCompletions
from pipeline.data.store.spool import Spool
from pipeline.data.store.stats import ShardStats, Totals
from pipeline.errors import UsageError
from pipeline.generation.task import JobSpec
from pipeline.model.tokenizer import Tokenizer
from pipeline.signals import raise_if_stopped
from pipeline.tracking.observer import Observer
from reprise_kernels.interface import EXACT

log = logging.getLogger(__name__)

_OBSERVE_S = 0.5
_SAVE_TIMELINE_S = 30.0


@dataclass(frozen=True)
class Job:
    """A job whose configuration and input have been checked."""

    spec: JobSpec
    manifest: Manifest  # the folder's own; or, for a new run, one that has no numerics yet and is not yet written
    spool: Spool
    checkpoint: dict[str, Any]  # the model's fingerprint, which every worker's copy must have
    tokenizer: Tokenizer
    warm_from: Sequence[Run] = ()


class AttemptResult(NamedTuple):
    manifest: Manifest
    summary: dict[str, Any]
    fresh: bool  # False: the run had been finished before, and nothing was done


def execute(job: Job, executor: ExecutorConfig, observer: Observer) -> AttemptResult:
    """Run or resume a job. If this raises, every finished completion is kept for the next attempt."""
    folder, manifest = job.spec.folder, job.manifest
    summary = folder.read_summary() if manifest.numerics else None
    if summary is not None and not _is_whole(summary):
        log.warning("%s is damaged, and is made again.", folder.root / "summary.json")
    elif summary is not None:
        _, pending = _scan_shards(folder, manifest, quietly=True)
        if not pending:
            return AttemptResult(manifest, summary, fresh=False)
    with contextlib.ExitStack() as held:
        try:
            claim = held.enter_context(Claim(folder))
        except StorageError as error:
            if error.full:
                raise
            raise UsageError(f"output.dir cannot be used. {error}") from None
        stored = folder.read_manifest()
        if stored is not None and stored.id != manifest.id:
            raise UsageError(f"Another driver began a run in {folder} a moment ago. Run the job again.")
        attempt = _Attempt(job, claim, observer)
        try:
            summary = attempt.run(executor)
        except BaseException as failure:
            attempt.abort(failure)
            raise
        return AttemptResult(attempt.manifest, summary, fresh=True)


class _Attempt:
    def __init__(self, job: Job, claim: Claim, observer: Observer) -> None:
        self.manifest = job.manifest
        self._job, self._claim, self._observer = job, claim, observer
        self._folder = job.spec.folder
        self._number = self._folder.next_attempt()
        self._totals, pending = _scan_shards(self._folder, job.manifest)
        any_success = self._totals.completions > self._totals.errors
        backups = self._folder.root.atomic_writes  # else a copy that is killed as it writes would empty the part
        self._tracker = ShardTracker(pending, job.manifest.rows_of, any_success=any_success, backups=backups)
        if not job.manifest.numerics:
            self._folder.saved.delete()  # another job's, which `rm DIR/*` has left behind
        self._saved = SavedCompletions(self._folder, job.manifest.id)
        self._saved_before = self._saved.counts(self._tracker.unfinished)
        done = self._totals.completions + sum(self._saved_before.values())
        self._timeline = Timeline(done, job.manifest.completions)
        self._observer_started = False

    def run(self, executor: ExecutorConfig) -> dict[str, Any]:
        folder, manifest, unfinished = self._folder, self.manifest, self._tracker.unfinished
        folder.reopen()
        folder.sweep()
        done, saved = manifest.shards - len(unfinished), sum(self._saved_before.values())
        if done or saved:
            rest = f", and {saved:,} completions of the others are saved" if saved else ""
            log.info("Resuming: %d of %d shards are done%s.", done, manifest.shards, rest)
        if unfinished:
            self._job.spool.publish(folder, manifest.shard_rows, unfinished)
            self._spool_drafter_outputs()
            self._generate(executor)
        self._start_observer()
        self._claim.check()
        summary = self._totals.summary() | {"replication": self._timeline.replication()}
        self._save_timeline()
        folder.finish(summary)
        with contextlib.suppress(UsageError):  # damaged grades are left for the next grading to replace
            sweep_grades(Run(folder, self.manifest, summary))
        self._observer.finish(self.manifest.fingerprint, summary)
        return summary

    def abort(self, failure: BaseException) -> None:
        stopped = isinstance(failure, KeyboardInterrupt)
        if not stopped:
            with contextlib.suppress(StorageError):
                self._start_observer()
        self._observer.abort(stopped=stopped)
        with contextlib.suppress(StorageError), self._folder.root.without_retries():
            if self.manifest.numerics:
                log.info("Kept: %s of %s completions.", f"{self._kept():,}", f"{self.manifest.completions:,}")
                self._save_timeline()
            else:  # nothing was made, so leave nothing
                self._folder.sweep()

    def _kept(self) -> int:
        """The completions that the folder holds. The workers may have committed shards since their last reports."""
        unfinished = self._tracker.unfinished
        found = bounded_map(self._folder.read_stats, unfinished.intersection(self._folder.part_numbers()))
        late = [stats for stats in found if stats and stats.attempt == self._number and not stats.crashed]
        saved = self._saved.counts(unfinished - {stats.shard for stats in late})
        return self._totals.completions + sum(stats.completions for stats in late) + sum(saved.values())

    def _generate(self, executor: ExecutorConfig) -> None:
        shard_size = self.manifest.completions / self.manifest.shards
        observed_at = saved_at = time.monotonic()
        spec = replace(self._job.spec, attempt=self._number, run_id=self.manifest.id)
        with open_pool(executor, spec) as pool:
            self._start_observer()
            coordinator = Coordinator(
                pool,
                self._tracker,
                shard_size,
                check_worker=self._check_worker,
                on_commit=self._totals.add,
                on_last_worker_lost=self._spool_drafter_outputs,
            )
            while self._tracker.unfinished:
                raise_if_stopped()
                self._claim.check()
                coordinator.step()
                if not coordinator.reports:  # no worker is ready yet
                    continue
                now = time.monotonic()
                if now > observed_at + _OBSERVE_S or not self._tracker.unfinished:
                    observed_at = now
                    self._observe(coordinator)
                if now > saved_at + _SAVE_TIMELINE_S:
                    saved_at = now
                    self._save_timeline()

    def _observe(self, coordinator: Coordinator) -> None:
        done = self._totals.completions + coordinator.uncommitted_completions(self._saved_before)
        reports, active, lost = coordinator.reports, coordinator.active_workers, coordinator.lost_workers
        self._observer.update(self._timeline.record(done, reports, active, lost))

    def _start_observer(self) -> None:
        """Not before Ray is up: MLflow's imports would slow its start, and cost nothing while a worker loads."""
        if not self._observer_started:
            self._observer_started = True
            self._observer.start(self.manifest.id, self.manifest.job, str(self._folder))

    def _check_worker(self, worker: WorkerInfo) -> None:
        """The first worker sets the run's numerics, and every later one must have the same."""
        manifest = self.manifest
        if worker.checkpoint not in (None, self._job.checkpoint):
            raise UsageError(f"The model's files on {worker.host} are not those that the driver read. Copy them anew.")
        if not manifest.numerics:
            self.manifest = replace(manifest, numerics=worker.numerics, probe=worker.probe)
            self._folder.write_manifest(self.manifest)
        elif (worker.numerics, worker.probe) != (manifest.numerics, manifest.probe):
            raise UsageError(
                f"The run in {self._folder} has the numerics {manifest.numerics} (probe {manifest.probe[:12]}), but "
                f"the worker on {worker.host} has {worker.numerics} (probe {worker.probe[:12]}), so its completions "
                "would differ. Use the kind of device and the release that began the run, or another output.dir."
                + ("" if manifest.numerics == EXACT else " A run with model.quantize=int8 takes any kind of device.")
            )
        if not self._timeline.begun:
            self._timeline.begin()
            self._save_timeline()  # takes this attempt's number before any shard can carry it

    def _spool_drafter_outputs(self) -> None:
        """For workers that start when no other is there to send them a snapshot of its cache."""
        if max_tokens := self._job.spec.drafter.cache_sharing().max_tokens:
            finished = (shard for shard in range(self.manifest.shards) if shard not in self._tracker.unfinished)
            own = Run(self._folder, self.manifest, None)
            gather_outputs(own, finished, self._job.warm_from, self._job.tokenizer, max_tokens)

    def _save_timeline(self) -> None:
        if self._timeline.begun:
            self._folder.write_attempt(self._number, self._timeline.as_json())


def _is_whole(summary: dict[str, Any]) -> bool:
    """Whether it has each figure, with its type."""
    expected: dict[str, Any] = Totals().summary() | {"seconds": 0.0, "replication": {}}
    return all(isinstance(summary.get(key), type(value)) for key, value in expected.items())


def _scan_shards(folder: RunFolder, manifest: Manifest, *, quietly: bool = False) -> tuple[Totals, list[int]]:
    """The totals of the shards that match their checksums, and the numbers of all the others."""

    def inspect(shard: int) -> ShardStats | None:
        stats = folder.read_stats(shard)
        if stats is not None and not folder.part_is_intact(stats):
            if not quietly:
                log.warning("%s does not match its checksum, and is made again.", folder.part(shard))
            return None
        return stats if stats and not stats.crashed else None  # crashed rows are tried again

    totals, pending = Totals(), set(range(manifest.shards))
    for stats in filter(None, bounded_map(inspect, pending.intersection(folder.part_numbers()))):
        totals.add(stats)
        pending.remove(stats.shard)
    return totals, sorted(pending)
