"""A worker: one thread loads the model and runs the shard routine, while others take orders and give reports."""

from __future__ import annotations

import os
import socket
import threading
import time
import traceback
from collections import deque
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa

from pipeline.cluster.replication.relay import Link
from pipeline.cluster.replication.replica import Replica
from pipeline.cluster.replication.warm_start import warm_up
from pipeline.cluster.worker_messages import Assignment, WorkerInfo, WorkerReport
from pipeline.errors import JobError, UsageError
from pipeline.generation.shard_routine import ShardRoutine
from pipeline.generation.task import JobSpec
from pipeline.model.checkpoint import resolve
from pipeline.model.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from pipeline.engine.engine import Engine

REPORT_S = 1.0  # the longest between two reports
_REFRESH_S = 0.1


class Placement(NamedTuple):
    """A worker's place on its node."""

    share: float = 1.0  # of the node's cores and memory
    own_copy: bool = False  # it may read the model from another disk than the driver does


class Worker:
    def __init__(self, number: int, plan: JobSpec, seat: Placement, link: Link | None = None) -> None:
        self._number, self._plan, self._seat, self._link = number, plan, seat, link
        self._orders = Assignment(0, ())
        self._report = WorkerReport(worker_name(number))
        self._refreshed = 0.0
        self._logs: deque[tuple[int, str]] = deque(maxlen=100)
        self._ordered = threading.Event()
        self._news = threading.Event()
        self._stopping = False
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._live, name="engine", daemon=True)
        self._news.set()

    def start(self) -> None:
        self._thread.start()

    def order(self, orders: Assignment) -> None:
        with self._lock:
            if orders.serial > self._orders.serial:
                self._orders = orders
        self._ordered.set()

    def report(self) -> WorkerReport:
        """Answer as soon as the driver has something to act on, and within REPORT_S in any case."""
        self._news.wait(REPORT_S)
        with self._lock:
            self._news.clear()
            logs = [self._logs.popleft() for _ in range(len(self._logs))]
            return replace(self._report, logs=logs)

    def stop(self, patience_s: float) -> None:
        self._stopping = True
        self._ordered.set()
        self._thread.join(patience_s)

    def relay_log(self, level: int, text: str) -> None:
        """Send an entry of this process's log to the driver, with the next report."""
        self._logs.append((level, text))

    def _live(self) -> None:
        try:
            self._work()
        except (UsageError, JobError) as failure:
            self._publish(replace(self._report, failure=failure), news=True)
        except BaseException as error:
            if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
                shortage = JobError(
                    f"{self._report.worker} ran out of memory ({error}). Lower engine.kv_cache_gb, "
                    "engine.max_sequences or executor.workers, and run the job again."
                )
                self._publish(replace(self._report, failure=shortage), news=True)
            else:
                self._publish(replace(self._report, crash=traceback.format_exc()), news=True)

    def _work(self) -> None:
        from pipeline.engine.build import load_engine

        plan = self._plan
        plan.folder.root.expect_reachable()
        checkpoint = resolve(plan.model)
        tokenizer = load_tokenizer(checkpoint.folder)
        engine = load_engine(checkpoint, tokenizer, plan.engine, plan.drafter, share=self._seat.share)
        replica = self._prepare_drafter(engine)
        pa.array([0])  # the first call imports pandas, which at the first commit would stall the engine
        fingerprint = checkpoint.fingerprint() if self._seat.own_copy else None
        identity = WorkerInfo(
            engine.numerics, engine.probe, fingerprint, engine.description, socket.gethostname(), os.getpid()
        )
        routine = ShardRoutine(plan, engine, tokenizer, self._report.worker)
        serial = 0
        try:
            while not self._stopping:
                self._ordered.clear()
                orders = self._orders
                if orders.serial != serial:
                    serial = orders.serial
                    routine.hold(orders.tasks)
                self._refresh(identity, serial, routine, engine, replica)
                if routine.busy:
                    routine.advance()
                else:
                    self._ordered.wait(0.05)
                if replica:
                    replica.tend()
        finally:
            routine.close()

    def _prepare_drafter(self, engine: Engine) -> Replica | None:
        cache = engine.drafter.output_cache if engine.drafter else None
        if cache is None:
            return None
        warm_up(cache, self._plan.folder)
        max_tokens = self._plan.drafter.cache_sharing().max_tokens
        return Replica(self._number, cache, self._link, max_tokens) if self._link else None

    def _refresh(
        self, identity: WorkerInfo, serial: int, routine: ShardRoutine, engine: Engine, replica: Replica | None
    ) -> None:
        last, wants, now = self._report, routine.wants, time.monotonic()
        hungrier = wants > 0 and (last.wants == 0 or last.serial != serial)
        news = hungrier or not routine.done.keys() <= last.done.keys()
        if news or now > self._refreshed + _REFRESH_S:
            self._refreshed = now
            report = WorkerReport(
                last.worker,
                identity,
                serial,
                wants,
                dict(routine.done),
                routine.completions,
                dict(vars(engine.counters)),
                engine.kv_use,
                replica.figures() if replica else {},
            )
            self._publish(report, news=news)

    def _publish(self, report: WorkerReport, *, news: bool) -> None:
        with self._lock:
            self._report = report
            if news:
                self._news.set()


def worker_name(number: int) -> str:
    return f"worker-{number}"
