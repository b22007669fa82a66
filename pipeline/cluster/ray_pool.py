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

from pipeline.cluster.config import RayConfig
from pipeline.cluster.messages import Loss, Orders, Plan, Report
from pipeline.cluster.ray_actors import WorkerActor
from pipeline.cluster.relay import Relay
from pipeline.cluster.seats import Ask, Node, plan_seats
from pipeline.cluster.worker import worker_name
from pipeline.engine.config import SuffixConfig
from pipeline.errors import JobError

log = logging.getLogger(__name__)

_SURVEY_S = 2.0  # between looks at the cluster's nodes
_SAY_WAITING_S = 10.0


@dataclass
class _Hire:
    actor: Any
    ask: Ask
    since: float
    node: str | None = None  # None until it has been placed and has answered
    orders: Orders | None = None


class RayPool:
    replaces = True

    def __init__(self, config: RayConfig, plan: Plan) -> None:
        self.hang_s = config.hang_s
        self._config, self._plan = config, plan
        self._hires: dict[str, _Hire] = {}
        self._calls: dict[Any, str] = {}  # the one report that each worker owes
        self._retries: list[str] = []
        self._numbers = count()
        self._unfit: set[str] = set()
        self._relay: Any = None
        self._surveyed = float("-inf")
        self._staffed = time.monotonic()  # when there last was a worker
        self._said_waiting = ""

    def __enter__(self) -> RayPool:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
        """Wait for the deaths, so that a worker with a backup copy cannot write into the finished folder."""
        for actor in filter(None, [*(hire.actor for hire in self._hires.values()), self._relay]):
            ray.kill(actor)
        last_calls = [hire.actor.report.remote() for hire in self._hires.values() if hire.node]
        ray.wait(last_calls, num_returns=len(last_calls), timeout=2)

    def poll(self, unfinished: int) -> list[Report | Loss]:
        if time.monotonic() > self._surveyed + _SURVEY_S:
            self._survey(unfinished)
        if not self._calls:
            time.sleep(0.25)
            return []
        ready, _ = ray.wait(list(self._calls), timeout=1.0)
        if ready and len(self._calls) > 1:
            ready, _ = ray.wait(list(self._calls), num_returns=len(self._calls), timeout=0)
        return [event for call in ready if (event := self._answer(call))]

    def send(self, worker: str, orders: Orders) -> None:
        if hire := self._hires.get(worker):
            hire.orders = orders
            hire.actor.order.remote(orders)

    def dismiss(self, worker: str, *, unfit: bool = False) -> bool:
        hire = self._hires.pop(worker, None)
        if hire is None:  # it is among the losses of this poll
            return True
        ray.kill(hire.actor)
        self._calls = {call: name for call, name in self._calls.items() if name != worker}
        self._surveyed = float("-inf")
        if unfit and hire.node:
            self._unfit.add(hire.node)
        return any(node.id == (hire.node or hire.ask.node or node.id) for node in _live_nodes())

    def _answer(self, call: Any) -> Report | Loss | None:
        worker = self._calls.pop(call)
        hire = self._hires[worker]
        try:
            hire.node, report = ray.get(call)
        except exceptions.ActorUnavailableError:  # it may be back, or be declared dead, by the next survey
            self._retries.append(worker)
            return None
        except exceptions.OutOfMemoryError:
            raise JobError(
                f"Ray stopped {worker}, as its node ran out of memory. Lower engine.kv_cache_gb or "
                "executor.workers, and run the job again."
            ) from None
        except exceptions.RayError as error:
            with_node = not self.dismiss(worker) or getattr(error, "preempted", False)
            return Loss(worker, "its node is gone" if with_node else _cause(error), with_node)
        if hire.node in self._unfit:
            self.dismiss(worker)
            return Loss(worker, "its node was refused", with_node=True)
        self._calls[hire.actor.report.remote()] = worker
        return report

    def _survey(self, unfinished: int) -> None:
        self._surveyed = time.monotonic()
        for worker in self._retries:
            if hire := self._hires.get(worker):
                self._calls[hire.actor.report.remote()] = worker
                if hire.orders:
                    hire.actor.order.remote(hire.orders)
        self._retries.clear()
        nodes = [node for node in _live_nodes() if node.id not in self._unfit]
        seats = plan_seats(self._config, self._plan.engine, nodes, unfinished)
        missing = Counter(seats)
        for worker, hire in sorted(self._hires.items(), key=lambda named: named[1].node is None):
            if hire.node is None and missing[hire.ask] <= 0:
                self.dismiss(worker)
            missing[hire.ask] -= 1
        for ask in list(missing.elements())[: max(len(seats) - len(self._hires), 0)]:
            self._hire(ask, peers=len(seats) > 1 or self._config.address is not None)
        self._mind_the_wait(nodes)

    def _hire(self, ask: Ask, *, peers: bool) -> None:
        drafter = self._plan.drafter
        if peers and self._relay is None and isinstance(drafter, SuffixConfig) and drafter.replicate:
            home = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
            self._relay = _actor(Relay, num_cpus=0, max_restarts=-1, scheduling_strategy=home).remote()
        options: dict[str, Any] = {"num_cpus": ask.cpus, "num_gpus": ask.gpus, "max_concurrency": 3}
        if ask.node:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(ask.node, soft=False)
        elif self._unfit:
            options["label_selector"] = {"ray.io/node-id": f"!in({','.join(sorted(self._unfit))})"}
        number = next(self._numbers)
        embedded = self._config.address is None
        actor = _actor(WorkerActor, **options).remote(number, self._plan, ask, self._relay, embedded)
        self._hires[worker_name(number)] = _Hire(actor, ask, time.monotonic())
        self._calls[actor.report.remote()] = worker_name(number)

    def _mind_the_wait(self, nodes: list[Node]) -> None:
        now, wait_s = time.monotonic(), self._config.wait_s
        unplaced = [hire for hire in self._hires.values() if hire.node is None]
        if len(unplaced) < len(self._hires):
            self._staffed = now
        overdue = [hire for hire in unplaced if now > hire.since + min(_SAY_WAITING_S, wait_s / 2)]
        if not overdue:
            return
        what = (
            f"{len(overdue)} of {len(self._hires)} workers, for lack of {overdue[0].ask} for each. The cluster has "
            f"{sum(node.cpus for node in nodes):g} CPUs and {sum(node.gpus for node in nodes):g} GPUs"
            f"{' on the nodes that were not refused' if self._unfit else ''}"
        )
        if now > self._staffed + wait_s:
            raise JobError(
                f"After executor.wait_s={wait_s:g} seconds the job still waits for {what}. Add or free resources, "
                "or change engine.device or engine.threads, and run the job again."
            )
        if what != self._said_waiting:
            self._said_waiting = what
            log.warning("Waiting for %s. The job runs on the workers that it can get.", what)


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
