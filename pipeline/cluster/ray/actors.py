"""What runs inside Ray's actors."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import ray

from pipeline.cluster.process_settings import tune_worker_process
from pipeline.cluster.ray.resources import ResourceRequest
from pipeline.cluster.replication.relay import SyncReply, SyncRequest
from pipeline.cluster.worker import Placement, Worker
from pipeline.cluster.worker_messages import Assignment, WorkerReport
from pipeline.generation.task import JobSpec
from pipeline.logs import logging_to

_RELAY_TIMEOUT_S = 10


class WorkerActor:
    def __init__(self, number: int, spec: JobSpec, resources: ResourceRequest, relay: Any, embedded: bool) -> None:
        tune_worker_process()
        self._node = ray.get_runtime_context().get_node_id()
        total = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == self._node)
        share = resources.gpus / total["GPU"] if resources.gpus else resources.cpus / total["CPU"]
        # A node may declare fewer CPUs than it has, and then a share of its real cores would be too many.
        if not embedded and not resources.gpus and spec.engine.threads is None:
            spec = replace(spec, engine=replace(spec.engine, threads=max(int(resources.cpus), 1)))
        if resources.gpus and spec.engine.device == "auto":  # so that a GPU which torch cannot use is an error
            spec = replace(spec, engine=replace(spec.engine, device="cuda"))

        def sync(request: SyncRequest) -> SyncReply:
            return ray.get(relay.sync.remote(request), timeout=_RELAY_TIMEOUT_S)

        self._worker = Worker(number, spec, Placement(share, own_model_copy=not embedded), sync if relay else None)
        self._logging = logging_to(self._worker.forward_log)
        self._logging.__enter__()  # for the life of the process
        self._worker.start()

    def assign(self, assignment: Assignment) -> None:
        self._worker.assign(assignment)

    def report(self) -> tuple[str, WorkerReport]:
        return self._node, self._worker.report()

    def stop(self) -> None:
        self._worker.stop()


def ping() -> None:
    """Shows that a node is there."""
