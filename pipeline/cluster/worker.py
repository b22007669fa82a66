"""A worker: one thread loads the model and runs the shard routine, while others take assignments and give reports."""

from __future__ import annotations

import os
import socket
import threading
import time
import traceback
from collections import deque
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa

from pipeline.cluster.replication.relay import SyncCall
from pipeline.cluster.replication.replica import Replica
from pipeline.cluster.replication.warm_start import load_outputs
from pipeline.cluster.worker_messages import Assignment, WorkerInfo, WorkerReport
from pipeline.errors import JobError, UsageError
from pipeline.generation.shard_routine import ShardRoutine
from pipeline.generation.task import JobSpec
from pipeline.model.checkpoint import resolve
from pipeline.model.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from pipeline.engine.engine import Engine

REPORT_S = 1.0  # the longest between two reports
STOP_S = 20.0  # the longest that a worker may take to save and stop; Slurm and Kubernetes allow 30
_LAST_STEP_S = 2.0  # of that, the longest wait for the step that is under way
_REFRESH_S = 0.1  # between two updates of the report, while nothing is urgent
_IDLE_WAIT_S = 0.05


class Placement(NamedTuple):
    share: float = 1.0  # of the node's cores and memory
    own_model_copy: bool = False  # it may read the model from another disk than the driver does


class Worker:
    def __init__(self, number: int, spec: JobSpec, placement: Placement, sync: SyncCall | None = None) -> None:
        """`sync` calls the relay, if the drafter's cache is replicated."""
        self._number, self._spec, self._placement, self._sync = number, spec, placement, sync
        self._assignment = Assignment(0, ())
        self._report = WorkerReport(worker_name(number))
        self._refreshed_at = 0.0
        self._logs: deque[tuple[int, str]] = deque(maxlen=100)
        self._wake = threading.Event()  # for an idle engine thread
        self._urgent = threading.Event()  # the report has something that the driver must act on
        self._stopping = False
        self._routine: ShardRoutine | None = None  # from when the model is loaded until the worker stops
        self._stop_lock = threading.Lock()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._main, name="engine", daemon=True)
        self._urgent.set()

    def start(self) -> None:
        self._thread.start()

    def assign(self, assignment: Assignment) -> None:
        with self._lock:
            if assignment.version > self._assignment.version:
                self._assignment = assignment
        self._wake.set()

    def report(self) -> WorkerReport:
        """A long poll: it answers as soon as something is urgent, and within REPORT_S in any case."""
        self._urgent.wait(REPORT_S)
        with self._lock:
            self._urgent.clear()
            logs = [self._logs.popleft() for _ in range(len(self._logs))]
            return replace(self._report, logs=logs)

    def stop(self) -> None:
        """Returns once all that has finished is saved, also if the engine has failed or is in a long step."""
        self._stopping = True
        self._wake.set()
        with self._stop_lock:
            self._thread.join(_LAST_STEP_S)
            routine, self._routine = self._routine, None
            if routine:
                routine.close(STOP_S - _LAST_STEP_S)

    def forward_log(self, level: int, text: str) -> None:
        """Send an entry of this process's log to the driver, with the next report."""
        self._logs.append((level, text))

    def _main(self) -> None:
        try:
            self._load_and_generate()
        except (UsageError, JobError) as failure:
            self._publish(replace(self._report, failure=failure), urgent=True)
        except BaseException as error:
            if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":  # the second is torch's
                shortage = JobError(
                    f"{self._report.worker} ran out of memory ({error}). Lower engine.kv_cache_gb, "
                    "engine.max_sequences or executor.workers, and run the job again."
                )
                self._publish(replace(self._report, failure=shortage), urgent=True)
            else:
                self._publish(replace(self._report, crash=traceback.format_exc()), urgent=True)

    def _load_and_generate(self) -> None:
        from pipeline.engine.build import load_engine
        from pipeline.engine.precompile import compiling_in_parallel

        spec = self._spec
        spec.folder.root.expect_reachable()
        checkpoint = resolve(spec.model, rules=spec.rules)
        tokenizer = load_tokenizer(checkpoint.folder)
        with compiling_in_parallel(spec.model, spec.rules, spec.drafter, self._placement.share):
            engine = load_engine(checkpoint, tokenizer, spec.engine, spec.drafter, share=self._placement.share)
        replica = self._prepare_drafter(engine)
        pa.array([0])  # the first call imports pandas, which at the first commit would stall the engine
        fingerprint = checkpoint.fingerprint() if self._placement.own_model_copy else None
        host, pid = socket.gethostname(), os.getpid()
        info = WorkerInfo(engine.numerics, engine.probe, fingerprint, engine.description, host, pid)
        version = 0
        routine = self._routine = ShardRoutine(spec, engine, tokenizer, self._report.worker)
        while not self._stopping:
            self._wake.clear()
            assignment = self._assignment
            if assignment.version != version:
                version = assignment.version
                routine.assign(assignment.tasks)
            self._refresh_report(info, version, routine, engine, replica)
            if routine.busy:
                routine.step()
            else:
                self._wake.wait(_IDLE_WAIT_S)
            if replica:
                replica.poll()

    def _prepare_drafter(self, engine: Engine) -> Replica | None:
        cache = engine.drafter.output_cache if engine.drafter else None
        if cache is None:
            return None
        load_outputs(cache, self._spec.folder)
        max_tokens = self._spec.drafter.cache_sharing().max_tokens
        return Replica(self._number, cache, self._sync, max_tokens) if self._sync else None

    def _refresh_report(
        self, info: WorkerInfo, version: int, routine: ShardRoutine, engine: Engine, replica: Replica | None
    ) -> None:
        last, demand, now = self._report, routine.demand, time.monotonic()
        new_demand = demand > 0 and (last.demand == 0 or last.version != version)
        newly_done = routine.done.keys() - last.done.keys()
        urgent = new_demand or bool(newly_done)
        if urgent or now > self._refreshed_at + _REFRESH_S:
            self._refreshed_at = now
            report = WorkerReport(
                worker=last.worker,
                info=info,
                version=version,
                demand=demand,
                done=dict(routine.done),
                completions=routine.completions,
                advanced=routine.advanced,
                answered=routine.answered,
                counters=asdict(engine.counters),
                kv_use=engine.kv_use,
                lengths=engine.output_lengths,
                replication=asdict(replica.stats) if replica else {},
            )
            self._publish(report, urgent=urgent)

    def _publish(self, report: WorkerReport, *, urgent: bool) -> None:
        with self._lock:
            self._report = report
            if urgent:
                self._urgent.set()


def worker_name(number: int) -> str:
    return f"worker-{number}"
