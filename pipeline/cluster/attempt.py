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
from pipeline.data.store.location import StorageError
from pipeline.data.store.manifest import Manifest
from pipeline.data.store.parallel import bounded_map
from pipeline.data.store.reader import Run
from pipeline.data.store.spool import Spool
from pipeline.data.store.stats import ShardStats, Totals
from pipeline.errors import UsageError
from pipeline.generation.task import JobSpec
from pipeline.model.tokenizer import Tokenizer
from pipeline.signals import raise_if_stopped
from pipeline.tracking.observer import Observer

log = logging.getLogger(__name__)

_OBSERVE_S = 0.5
_SAVE_HISTORY_S = 30.0


@dataclass(frozen=True)
class Job:
    """A job whose configuration and input have been checked."""

    plan: JobSpec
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
    """Run or resume a job. If this raises, every shard that was committed is kept for the next attempt."""
    folder, manifest = job.plan.folder, job.manifest
    summary = folder.read_summary() if manifest.numerics else None
    if summary is not None and not _survey(folder, manifest, quietly=True)[1]:
        return AttemptResult(manifest, summary, fresh=False)
    with contextlib.ExitStack() as held:
        try:
            claim = held.enter_context(Claim(folder))
        except StorageError as error:
            raise (error if error.full else UsageError(f"output.dir cannot be used. {error}")) from None
        stored = folder.read_manifest()
        if stored is not None and stored.id != manifest.id:
            raise UsageError(f"Another driver began a run in {folder} a moment ago. Run the job again.")
        attempt = _Attempt(job, claim, observer)
        try:
            summary = attempt.run(executor)
        except BaseException as failure:
            attempt.abandon(failure)
            raise
        return AttemptResult(attempt.manifest, summary, fresh=True)


class _Attempt:
    def __init__(self, job: Job, claim: Claim, observer: Observer) -> None:
        self.manifest = job.manifest
        self._job, self._claim, self._observer = job, claim, observer
        self._folder = job.plan.folder
        self._number = self._folder.next_attempt()
        self._totals, pending = _survey(self._folder, job.manifest)
        self._ledger = ShardTracker(pending, job.manifest.rows_of, proven=len(pending) < job.manifest.shards)
        self._history = Timeline(self._totals.completions, job.manifest.completions)
        self._announced = False

    def run(self, executor: ExecutorConfig) -> dict[str, Any]:
        folder, manifest, unfinished = self._folder, self.manifest, self._ledger.unfinished
        folder.reopen()
        folder.sweep()
        if len(unfinished) < manifest.shards:
            log.info("Resuming: %d of %d shards are done.", manifest.shards - len(unfinished), manifest.shards)
        if unfinished:
            self._job.spool.publish(folder, manifest.shard_rows, unfinished)
            self._warm()
            self._generate(executor)
        self._announce()
        self._claim.check()
        summary = self._totals.summary() | {"replication": self._history.replication()}
        self._save_history()
        folder.finish(summary)
        self._observer.finish(self.manifest.fingerprint, summary)
        return summary

    def abandon(self, failure: BaseException) -> None:
        stopped = isinstance(failure, KeyboardInterrupt)
        if not stopped:
            with contextlib.suppress(StorageError):
                self._announce()
        self._observer.abort(stopped=stopped)
        with contextlib.suppress(StorageError), self._folder.root.without_retries():
            if self.manifest.numerics:
                self._save_history()
            else:  # nothing was made, so leave nothing
                self._folder.sweep()

    def _generate(self, executor: ExecutorConfig) -> None:
        shard_size = self.manifest.completions / self.manifest.shards
        observed = saved = time.monotonic()
        with open_pool(executor, replace(self._job.plan, attempt=self._number)) as pool:
            self._announce()
            crew = Coordinator(pool, self._ledger, shard_size, self._admit, self._totals.add, self._warm)
            while self._ledger.unfinished:
                raise_if_stopped()
                self._claim.check()
                crew.turn()
                now = time.monotonic()
                if crew.reports and (now > observed + _OBSERVE_S or not self._ledger.unfinished):
                    observed = now
                    done = self._totals.completions + crew.completions_in_hand()
                    self._observer.update(self._history.record(done, crew.reports, crew.working, crew.losses))
                if crew.reports and now > saved + _SAVE_HISTORY_S:
                    saved = now
                    self._save_history()

    def _announce(self) -> None:
        """Not before Ray is up: MLflow's imports would slow its start, and cost nothing while a worker loads."""
        if not self._announced:
            self._announced = True
            self._observer.start(self.manifest.id, self.manifest.job, str(self._folder))

    def _admit(self, worker: WorkerInfo) -> None:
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
            )
        if not self._history.begun:
            self._history.begin()
            self._save_history()  # takes this attempt's number before any shard can carry it

    def _warm(self) -> None:
        if max_tokens := self._job.plan.drafter.cache_sharing().max_tokens:
            finished = (shard for shard in range(self.manifest.shards) if shard not in self._ledger.unfinished)
            own = Run(self._folder, self.manifest, None)
            gather_outputs(own, finished, self._job.warm_from, self._job.tokenizer, max_tokens)

    def _save_history(self) -> None:
        if self._history.begun:
            self._folder.write_attempt(self._number, self._history.as_json())


def _survey(folder: RunFolder, manifest: Manifest, *, quietly: bool = False) -> tuple[Totals, list[int]]:
    """The figures of the shards that are sound, and the numbers of all the others."""

    def inspect(shard: int) -> ShardStats | None:
        stats = folder.read_stats(shard)
        if stats is not None and not folder.part_is_intact(stats):
            if not quietly:
                log.warning("%s does not match its checksum, and is made again.", folder.part(shard))
            return None
        return None if stats is None or stats.crashed else stats

    totals, pending = Totals(), set(range(manifest.shards))
    for stats in filter(None, bounded_map(inspect, pending.intersection(folder.part_numbers()))):
        totals.add(stats)
        pending.remove(stats.shard)
    return totals, sorted(pending)
