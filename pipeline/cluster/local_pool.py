"""`executor=local`: one worker, on a thread of the driver."""

from __future__ import annotations

from typing import Any

from pipeline.cluster.worker import Placement, Worker
from pipeline.cluster.worker_messages import Assignment, WorkerLost, WorkerReport
from pipeline.errors import JobError
from pipeline.generation.task import JobSpec


class LocalPool:
    hang_s = float("inf")  # a thread cannot be killed

    def __init__(self, spec: JobSpec) -> None:
        self._worker = Worker(0, spec, Placement())

    def __enter__(self) -> LocalPool:
        self._worker.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._worker.stop()

    def poll(self, unfinished: int) -> list[WorkerReport | WorkerLost]:
        return [self._worker.report()]

    def assign(self, worker: str, assignment: Assignment) -> None:
        self._worker.assign(assignment)

    def kill(self, worker: str, cause: str) -> None:
        raise JobError(f"The job has lost its one worker, as {cause}")
