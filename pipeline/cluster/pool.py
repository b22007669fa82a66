"""What the coordinator asks of an executor."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from pipeline.cluster.executor_config import ExecutorConfig, RayConfig
from pipeline.cluster.worker_messages import Assignment, WorkerLost, WorkerReport
from pipeline.generation.task import JobSpec


class Pool(Protocol):
    hang_s: float  # a worker that makes no progress for this long should be replaced

    def poll(self, unfinished: int) -> list[WorkerReport | WorkerLost]:
        """Start the workers that are missing for this many shards, and wait up to about a second for reports."""

    def assign(self, worker: str, assignment: Assignment) -> None:
        """Never waits."""

    def kill(self, worker: str, cause: str) -> None:
        """A later poll gives its `WorkerLost`, once it is known whether its node went with it."""


@contextmanager
def open_pool(config: ExecutorConfig, spec: JobSpec) -> Iterator[Pool]:
    """When the block ends, every worker has saved what it had finished, and none is running any more."""
    if isinstance(config, RayConfig):
        from pipeline.cluster.ray.session import ray_session

        with ray_session(config):
            from pipeline.cluster.ray.actor_pool import RayPool

            with RayPool(config, spec) as pool:
                yield pool
    else:
        from pipeline.cluster.local_pool import LocalPool

        with LocalPool(spec) as local:
            yield local
