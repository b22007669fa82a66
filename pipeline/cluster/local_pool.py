"""`executor=local`: one worker, on a thread of the driver."""

from __future__ import annotations

from typing import Any

from pipeline.cluster.messages import Loss, Orders, Plan, Report
from pipeline.cluster.worker import Seat, Worker
from pipeline.errors import JobError


class LocalPool:
    hang_s = float("inf")  # a thread cannot be killed

    def __init__(self, plan: Plan) -> None:
        self._worker = Worker(0, plan, Seat())

    def __enter__(self) -> LocalPool:
        self._worker.start()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
        self._worker.stop(patience_s=2 if failure else 60)

    def poll(self, unfinished: int) -> list[Report | Loss]:
        return [self._worker.report()]

    def send(self, worker: str, orders: Orders) -> None:
        self._worker.order(orders)

    def dismiss(self, worker: str, cause: str) -> None:
        raise JobError(f"The job has lost its one worker, as {cause}")
