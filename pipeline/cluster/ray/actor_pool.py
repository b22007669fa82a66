"""`executor=ray`: workers are actors, hired as resources appear and replaced when they go."""

from __future__ import annotations

import logging
import time
from collections import Counter
from dataclasses import dataclass
from itertools import count
from typing import Any

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pipeline.cluster.executor_config import RayConfig
from pipeline.cluster.ray.actors import WorkerActor, answer
from pipeline.cluster.ray.resources import Node, NodeBackoff, ResourceRequest, plan_workers
from pipeline.cluster.replication.relay import Relay
from pipeline.cluster.worker import worker_name
from pipeline.cluster.worker_messages import Assignment, WorkerLost, WorkerReport
from pipeline.errors import JobError
from pipeline.generation.task import JobSpec

log = logging.getLogger(__name__)

_SURVEY_S = 2.0  # between looks at the cluster's nodes
_SAY_WAITING_S = 15.0
_NODE_CHECK_S = 20.0  # a node that does not answer in this time is taken for lost


@dataclass
class _WorkerHandle:
    actor: Any
    ask: ResourceRequest
    since: float
    avoids: frozenset[str]  # nodes
    node: str | None = None  # None until it has been placed and has answered
    orders: Assignment | None = None


class RayPool:
    def __init__(self, config: RayConfig, plan: JobSpec) -> None:
        self.hang_s = config.hang_s
        self._config, self._plan = config, plan
        self._home = ray.get_runtime_context().get_node_id()
        self._handles: dict[str, _WorkerHandle] = {}
        self._calls: dict[Any, str] = {}  # the one report that each worker owes
        self._retries: list[str] = []
        self._node_checks: dict[Any, tuple[WorkerLost, float]] = {}  # a call to a lost worker's node, and its deadline
        self._losses: list[WorkerLost] = []
        self._numbers = count()
        self._bench = NodeBackoff()
        self._relay: Any = None
        self._surveyed = float("-inf")
        self._staffed = time.monotonic()  # when there last was a worker
        self._said_waiting = ""

    def __enter__(self) -> RayPool:
        return self

    def __exit__(self, *_: Any) -> None:
        """Wait for the deaths, so that a worker with a backup copy cannot write into the finished folder."""
        for actor in filter(None, [*(handle.actor for handle in self._handles.values()), self._relay]):
            ray.kill(actor)
        last_calls = [handle.actor.report.remote() for handle in self._handles.values() if handle.node]
        ray.wait(last_calls, num_returns=len(last_calls), timeout=2)

    def poll(self, unfinished: int) -> list[WorkerReport | WorkerLost]:
        if time.monotonic() > self._surveyed + _SURVEY_S:
            self._survey(unfinished)
        ready: list[Any] = []
        if self._calls:
            ready, _ = ray.wait(list(self._calls), timeout=0 if self._losses else 1.0)
        elif not self._losses:
            time.sleep(0.25)
        if ready and len(self._calls) > 1:
            ready, _ = ray.wait(list(self._calls), num_returns=len(self._calls), timeout=0)
        reports = [report for call in ready if (report := self._answer(call))]
        self._close_inquests()
        losses, self._losses = self._losses, []
        return [*reports, *losses]

    def send(self, worker: str, orders: Assignment) -> None:
        if handle := self._handles.get(worker):
            if handle.orders is None and handle.node:
                self._bench.clear(handle.node)
            handle.orders = orders
            handle.actor.order.remote(orders)

    def dismiss(self, worker: str, cause: str, *, with_node: bool = False) -> None:
        if worker not in self._handles:
            return
        handle = self._remove(worker)
        node = handle.node or handle.ask.node
        if node and handle.orders is None:
            self._bench.failed_start(node, time.monotonic())
        if with_node or node in (None, self._home):
            self._losses.append(WorkerLost(worker, cause, with_node))
        else:  # Ray learns of a node's death later than of its workers', so ask the node itself
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            call = ray.remote(answer).options(num_cpus=0, max_retries=0, scheduling_strategy=there).remote()
            self._node_checks[call] = WorkerLost(worker, cause), time.monotonic() + _NODE_CHECK_S

    def _remove(self, worker: str) -> _WorkerHandle:
        handle = self._handles.pop(worker)
        ray.kill(handle.actor)
        self._calls = {call: name for call, name in self._calls.items() if name != worker}
        self._surveyed = float("-inf")
        return handle

    def _answer(self, call: Any) -> WorkerReport | None:
        worker = self._calls.pop(call)
        handle = self._handles[worker]
        try:
            handle.node, report = ray.get(call)
        except exceptions.ActorUnavailableError:  # it may be back, or be declared dead, by the next survey
            self._retries.append(worker)
        except exceptions.OutOfMemoryError:
            raise JobError(
                f"Ray stopped {worker}, as its node ran out of memory. Lower engine.kv_cache_gb or "
                "executor.workers, and run the job again."
            ) from None
        except exceptions.RayError as error:
            self.dismiss(worker, _cause(error), with_node=getattr(error, "preempted", False))
        else:
            self._calls[handle.actor.report.remote()] = worker
            return report
        return None

    def _close_inquests(self) -> None:
        for call, (loss, deadline) in list(self._node_checks.items()):
            try:
                ray.get(call, timeout=0)
            except exceptions.RayError as error:
                if isinstance(error, exceptions.GetTimeoutError) and time.monotonic() < deadline:
                    continue
                loss = WorkerLost(loss.worker, "its node is gone", with_node=True)
            del self._node_checks[call]
            self._losses.append(loss)

    def _survey(self, unfinished: int) -> None:
        now = time.monotonic()
        for worker in self._retries:
            if handle := self._handles.get(worker):
                self._calls[handle.actor.report.remote()] = worker
                if handle.orders:
                    handle.actor.order.remote(handle.orders)
        self._retries.clear()
        nodes, avoided = _live_nodes(), self._bench.nodes(now)
        if not nodes and self._config.address is None:
            raise JobError("The job's own Ray has died. Its logs are in ray/session_latest under the temporary folder.")
        seats = plan_workers(self._config, self._plan.engine, nodes, unfinished)
        missing = Counter(seats)
        for worker, handle in sorted(self._handles.items(), key=lambda named: named[1].node is None):
            if handle.node is None and (missing[handle.ask] <= 0 or handle.avoids - avoided):
                self._remove(worker)
            else:
                missing[handle.ask] -= 1
        open_seats = [ask for ask in missing.elements() if ask.node not in avoided]
        for ask in open_seats[: max(len(seats) - len(self._handles), 0)]:
            self._hire(ask, avoided, peers=len(seats) > 1 or self._config.address is not None)
        self._surveyed = now
        self._mind_the_wait(nodes)

    def _hire(self, ask: ResourceRequest, avoided: frozenset[str], *, peers: bool) -> None:
        if peers and self._relay is None and self._plan.drafter.cache_sharing().replicate:
            home = NodeAffinitySchedulingStrategy(self._home, soft=True)
            self._relay = _actor(Relay, num_cpus=0, max_restarts=-1, scheduling_strategy=home).remote()
        options: dict[str, Any] = {"num_cpus": ask.cpus, "num_gpus": ask.gpus, "max_concurrency": 3}
        if ask.node:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(ask.node, soft=False)
            avoided = frozenset()
        elif avoided:
            options["label_selector"] = {"ray.io/node-id": f"!in({','.join(sorted(avoided))})"}
        number = next(self._numbers)
        embedded = self._config.address is None
        actor = _actor(WorkerActor, **options).remote(number, self._plan, ask, self._relay, embedded)
        self._handles[worker_name(number)] = _WorkerHandle(actor, ask, time.monotonic(), avoided)
        self._calls[actor.report.remote()] = worker_name(number)

    def _mind_the_wait(self, nodes: list[Node]) -> None:
        now, wait_s = time.monotonic(), self._config.wait_s
        unplaced = [handle for handle in self._handles.values() if handle.node is None]
        if len(unplaced) < len(self._handles):
            self._staffed = now
        overdue = [handle for handle in unplaced if now > handle.since + min(_SAY_WAITING_S, wait_s / 2)]
        if not overdue:
            return
        what = (
            f"{len(overdue)} of {len(self._handles)} workers, each of which needs {overdue[0].ask}. The cluster has "
            f"{sum(node.cpus for node in nodes):g} CPUs and {sum(node.gpus for node in nodes):g} GPUs in all"
        )
        if now > self._staffed + wait_s and not any(_could_start(handle, nodes, now) for handle in unplaced):
            raise JobError(
                f"After executor.wait_s={wait_s:g} seconds the job still waits for {what}. Add or free resources, "
                "or change engine.device or engine.threads, and run the job again."
            )
        if what != self._said_waiting:
            self._said_waiting = what
            log.warning("Waiting for %s. The job runs on the workers that it can get.", what)


def _could_start(handle: _WorkerHandle, nodes: list[Node], now: float) -> bool:
    """Whether its silence may be only the start of its process, for which a short `wait_s` leaves no time."""
    fits = any(node.cpus >= handle.ask.cpus and node.gpus >= handle.ask.gpus for node in nodes)
    return fits and now < handle.since + _SAY_WAITING_S


def _actor(kind: type, **options: Any) -> Any:
    return ray.remote(kind).options(enable_task_events=False, **options)


def _live_nodes() -> list[Node]:
    return [
        Node(node["NodeID"], node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0))
        for node in sorted(ray.nodes(), key=lambda node: node["NodeID"])
        if node["Alive"]
    ]


def _cause(error: exceptions.RayError) -> str:
    """Ray's account of a death runs to a page, of which only a constructor's exception tells the user anything."""
    if getattr(error, "actor_init_failed", False):
        return str(error).strip().splitlines()[-1]
    return "its process died"
