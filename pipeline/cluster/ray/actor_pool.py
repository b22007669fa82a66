"""`executor=ray`: workers are actors, started as resources appear and replaced when they are lost."""

from __future__ import annotations

import logging
import math
import sys
import time
from collections import Counter
from dataclasses import dataclass
from itertools import count
from typing import Any

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pipeline.cluster.executor_config import RayConfig
from pipeline.cluster.ray.actors import WorkerActor, ping
from pipeline.cluster.ray.resources import Node, NodeBackoff, ResourceRequest, plan_workers
from pipeline.cluster.replication.relay import Relay
from pipeline.cluster.worker import worker_name
from pipeline.cluster.worker_messages import Assignment, WorkerLost, WorkerReport
from pipeline.errors import JobError
from pipeline.generation.task import JobSpec

log = logging.getLogger(__name__)

_RECONCILE_S = 2.0  # between two looks at the cluster's nodes
_ACTOR_START_S = 15.0  # an actor's process may take so long to start; after that it must be waiting for resources
_PING_TIMEOUT_S = 20.0  # a node that does not answer in this time is taken for lost


@dataclass
class _WorkerHandle:
    actor: Any
    resources: ResourceRequest
    created: float
    excluded_nodes: frozenset[str]
    node: str | None = None  # None while it is pending: until it has been placed and has answered
    assignment: Assignment | None = None  # its latest


class RayPool:
    def __init__(self, config: RayConfig, spec: JobSpec) -> None:
        self.hang_s = config.hang_s
        self._config, self._spec = config, spec
        self._driver_node = ray.get_runtime_context().get_node_id()
        self._handles: dict[str, _WorkerHandle] = {}
        self._report_calls: dict[ray.ObjectRef, str] = {}  # each worker has one `report` call open
        self._unavailable: list[str] = []  # workers whose call failed, though they may be alive
        self._pings: dict[ray.ObjectRef, tuple[WorkerLost, float]] = {}  # to lost workers' nodes, with their deadlines
        self._lost: list[WorkerLost] = []  # for the next poll
        self._worker_numbers = count()
        self._backoff = NodeBackoff()
        self._relay: Any = None
        self._reconciled_at = -math.inf
        self._had_worker_at = time.monotonic()
        self._last_warning = ""

    def __enter__(self) -> RayPool:
        if self._config.address and self._spec.engine.device == "auto" and not any(n.gpus for n in _live_nodes()):
            log.warning(
                "The cluster has no GPU now, so the job asks for CPU workers. Set engine.device=cuda to make an "
                "autoscaler add GPUs, or engine.device=cpu if CPUs are meant."
            )
        return self

    def __exit__(self, *_: Any) -> None:
        for handle in self._handles.values():
            ray.kill(handle.actor)
        if self._relay:
            ray.kill(self._relay)
        # These fail once the actors are dead, and until then one with a backup copy could write into the folder.
        calls = [handle.actor.report.remote() for handle in self._handles.values() if handle.node]
        ray.wait(calls, num_returns=len(calls), timeout=2)

    def poll(self, unfinished: int) -> list[WorkerReport | WorkerLost]:
        if time.monotonic() > self._reconciled_at + _RECONCILE_S:
            self._retry_unavailable()
            self._reconcile(unfinished)
        calls, ready = list(self._report_calls), list[ray.ObjectRef]()
        if calls:
            ready, _ = ray.wait(calls, timeout=0 if self._lost else 1.0)  # for the first
        elif not self._lost:
            time.sleep(0.25)
        if ready and len(calls) > 1:
            ready, _ = ray.wait(calls, num_returns=len(calls), timeout=0)  # and any others that are ready too
        reports = [report for call in ready if (report := self._get_report(call))]
        self._check_pings()
        lost, self._lost = self._lost, []
        return [*reports, *lost]

    def assign(self, worker: str, assignment: Assignment) -> None:
        if handle := self._handles.get(worker):
            if handle.assignment is None and handle.node:  # it has started well
                self._backoff.clear(handle.node)
            handle.assignment = assignment
            handle.actor.assign.remote(assignment)

    def kill(self, worker: str, cause: str, *, with_node: bool = False) -> None:
        if worker not in self._handles:
            return
        handle = self._remove(worker)
        node = handle.node or handle.resources.node
        if node and handle.assignment is None:
            self._backoff.failed_start(node, time.monotonic())
        if with_node or node in (None, self._driver_node):
            self._lost.append(WorkerLost(worker, cause, with_node))
        else:  # Ray learns of a node's death later than of its workers', so ask the node itself
            on_node = NodeAffinitySchedulingStrategy(node, soft=False)
            call = ray.remote(ping).options(num_cpus=0, max_retries=0, scheduling_strategy=on_node).remote()
            self._pings[call] = WorkerLost(worker, cause), time.monotonic() + _PING_TIMEOUT_S

    def _remove(self, worker: str) -> _WorkerHandle:
        handle = self._handles.pop(worker)
        ray.kill(handle.actor)
        self._report_calls = {call: name for call, name in self._report_calls.items() if name != worker}
        self._reconciled_at = -math.inf
        return handle

    def _request_report(self, worker: str) -> None:
        self._report_calls[self._handles[worker].actor.report.remote()] = worker

    def _get_report(self, call: ray.ObjectRef) -> WorkerReport | None:
        worker = self._report_calls.pop(call)
        try:
            self._handles[worker].node, report = ray.get(call)
        except exceptions.ActorUnavailableError:  # by the retry it may be back, or be declared dead
            self._unavailable.append(worker)
        except exceptions.OutOfMemoryError:
            raise JobError(
                f"Ray stopped {worker}, as its node ran out of memory. Lower engine.kv_cache_gb or "
                "executor.workers, and run the job again."
            ) from None
        except exceptions.RayError as error:
            self.kill(worker, _cause(error), with_node=getattr(error, "preempted", False))
        else:
            self._request_report(worker)
            return report
        return None

    def _check_pings(self) -> None:
        for call, (lost, deadline) in list(self._pings.items()):
            try:
                ray.get(call, timeout=0)
            except exceptions.RayError as error:
                if isinstance(error, exceptions.GetTimeoutError) and time.monotonic() < deadline:
                    continue
                lost = WorkerLost(lost.worker, "its node is gone", with_node=True)
            del self._pings[call]
            self._lost.append(lost)

    def _retry_unavailable(self) -> None:
        for worker in self._unavailable:
            if handle := self._handles.get(worker):
                self._request_report(worker)
                if handle.assignment:
                    handle.actor.assign.remote(handle.assignment)
        self._unavailable.clear()

    def _reconcile(self, unfinished: int) -> None:
        """Bring the actors into line with those that the cluster should have now. Only pending ones are removed."""
        now = time.monotonic()
        nodes, excluded = _live_nodes(), self._backoff.excluded(now)
        if not nodes and self._config.address is None:
            raise JobError("The job's own Ray has died. Its logs are in ray/session_latest under the temporary folder.")
        wanted = plan_workers(self._config, self._spec.engine, nodes, unfinished)
        missing = Counter(wanted)
        missing.subtract(handle.resources for handle in self._handles.values() if handle.node)
        for worker, handle in self._pending().items():
            backoff_ended = handle.excluded_nodes - excluded  # an actor's selector cannot change, so it is made anew
            if missing[handle.resources] <= 0 or backoff_ended:
                self._remove(worker)
            else:
                missing[handle.resources] -= 1
        may_have_peers = len(wanted) > 1 or self._config.address is not None
        for resources in missing.elements():
            if resources.node not in excluded and len(self._handles) < len(wanted):
                if may_have_peers and self._relay is None and self._spec.drafter.cache_sharing().replicate:
                    self._start_relay()
                self._start_worker(resources, excluded)
        self._reconciled_at = now
        self._warn_or_give_up(nodes)

    def _pending(self) -> dict[str, _WorkerHandle]:
        return {worker: handle for worker, handle in self._handles.items() if handle.node is None}

    def _start_relay(self) -> None:
        near_driver = NodeAffinitySchedulingStrategy(self._driver_node, soft=True)
        self._relay = _actor(Relay, num_cpus=0, max_restarts=-1, scheduling_strategy=near_driver).remote()

    def _start_worker(self, resources: ResourceRequest, excluded: frozenset[str]) -> None:
        # A `report` call blocks, and `assign` must get through meanwhile.
        options: dict[str, Any] = {"num_cpus": resources.cpus, "num_gpus": resources.gpus, "max_concurrency": 3}
        if resources.node:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(resources.node, soft=False)
            excluded = frozenset()
        elif excluded:
            options["label_selector"] = {"ray.io/node-id": f"!in({','.join(sorted(excluded))})"}
        number = next(self._worker_numbers)
        embedded = self._config.address is None
        actor = _actor(WorkerActor, **options).remote(number, self._spec, resources, self._relay, embedded)
        self._handles[worker_name(number)] = _WorkerHandle(actor, resources, time.monotonic(), excluded)
        self._request_report(worker_name(number))

    def _warn_or_give_up(self, nodes: list[Node]) -> None:
        """Say which workers wait for resources, and end the job once it has had none for `wait_s`."""
        now, wait_s = time.monotonic(), self._config.wait_s
        pending = self._pending().values()
        if len(pending) < len(self._handles):
            self._had_worker_at = now
        overdue = [handle for handle in pending if now > handle.created + min(_ACTOR_START_S, wait_s / 2)]
        if not overdue:
            return
        what = (
            f"{len(overdue)} of {len(self._handles)} workers, each of which needs {overdue[0].resources}. The cluster "
            f"has {sum(node.cpus for node in nodes):g} CPUs and {sum(node.gpus for node in nodes):g} GPUs in all"
        )
        if now > self._had_worker_at + wait_s and not any(_may_be_starting(handle, nodes, now) for handle in pending):
            raise JobError(
                f"After executor.wait_s={wait_s:g} seconds the job still waits for {what}. Add or free resources, "
                "or change engine.device or engine.threads, and run the job again."
            )
        if what != self._last_warning:
            self._last_warning = what
            log.warning("Waiting for %s. The job runs on the workers that it can get.", what)


def _may_be_starting(handle: _WorkerHandle, nodes: list[Node], now: float) -> bool:
    """A short `wait_s` must not end the job while an actor that has its resources is only starting its process."""
    fits = any(node.cpus >= handle.resources.cpus and node.gpus >= handle.resources.gpus for node in nodes)
    return fits and now < handle.created + _ACTOR_START_S


def _actor(kind: type, **options: Any) -> Any:
    return ray.remote(kind).options(enable_task_events=False, **options)


def _live_nodes() -> list[Node]:
    has_cuda = sys.platform != "darwin"  # Ray counts Apple silicon's GPU too
    return [
        Node(node["NodeID"], node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0) if has_cuda else 0)
        for node in sorted(ray.nodes(), key=lambda node: node["NodeID"])
        if node["Alive"]
    ]


def _cause(error: exceptions.RayError) -> str:
    """Ray's account of a death runs to a page, of which only a constructor's exception tells the user anything."""
    if getattr(error, "actor_init_failed", False):
        return str(error).strip().splitlines()[-1]
    return "its process died"
