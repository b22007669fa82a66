"""What runs inside Ray's actors."""

from __future__ import annotations

import gc
import os
from dataclasses import replace
from typing import Any

import ray

from pipeline.cluster.ray.resources import ResourceRequest
from pipeline.cluster.replication.relay import SyncReply, SyncRequest
from pipeline.cluster.worker import Placement, Worker
from pipeline.cluster.worker_messages import Assignment, WorkerReport
from pipeline.command import RARE_COLLECTIONS
from pipeline.generation.task import JobSpec
from pipeline.logs import logging_to

_RELAY_TIMEOUT_S = 10


class WorkerActor:
    def __init__(self, number: int, plan: JobSpec, ask: ResourceRequest, relay: Any, embedded: bool) -> None:
        gc.set_threshold(RARE_COLLECTIONS)
        self._node = ray.get_runtime_context().get_node_id()
        resources = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == self._node)
        share = ask.gpus / resources["GPU"] if ask.gpus else ask.cpus / resources["CPU"]
        if not embedded and not ask.gpus and plan.engine.threads is None:  # a node may declare fewer CPUs than it has
            plan = replace(plan, engine=replace(plan.engine, threads=max(int(ask.cpus), 1)))
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

        def link(post: SyncRequest) -> SyncReply:
            return ray.get(relay.exchange.remote(post), timeout=_RELAY_TIMEOUT_S)

        self._worker = Worker(number, plan, Placement(share, own_copy=not embedded), link if relay else None)
        self._logging = logging_to(self._worker.relay_log)
        self._logging.__enter__()  # for the life of the process
        self._worker.start()

    def order(self, orders: Assignment) -> None:
        self._worker.order(orders)

    def report(self) -> tuple[str, WorkerReport]:
        return self._node, self._worker.report()


def answer() -> None:
    """Shows that a node is there."""
