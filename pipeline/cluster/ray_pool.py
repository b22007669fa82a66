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
from pipeline.cluster.ray_actors import WorkerActor, answer
from pipeline.cluster.relay import Relay
from pipeline.cluster.seats import Ask, Bench, Node, plan_seats
from pipeline.cluster.worker import worker_name
from pipeline.engine.config import SuffixConfig
from pipeline.errors import JobError

log = logging.getLogger(__name__)

_SURVEY_S = 2.0  # between looks at the cluster's nodes
_SAY_WAITING_S = 15.0
_INQUEST_S = 20.0  # a node that does not answer in this time is taken for lost


@dataclass
class _Hire:
    actor: Any
    ask: Ask
    since: float
    avoids: frozenset[str]  # nodes
    node: str | None = None  # None until it has been placed and has answered
    orders: Orders | None = None


class RayPool:
    def __init__(self, config: RayConfig, plan: Plan) -> None:
        self.hang_s = config.hang_s
        self._config, self._plan = config, plan
        self._home = ray.get_runtime_context().get_node_id()
        self._hires: dict[str, _Hire] = {}
        self._calls: dict[Any, str] = {}  # the one report that each worker owes
        self._retries: list[str] = []
        self._inquests: dict[Any, tuple[Loss, float]] = {}  # a call to a lost worker's node, and its deadline
        self._losses: list[Loss] = []
        self._numbers = count()
        self._bench = Bench()
        self._relay: Any = None
        self._surveyed = float("-inf")
        self._staffed = time.monotonic()  # when there last was a worker
        self._said_waiting = ""

    def __enter__(self) -> RayPool:
        return self

    def __exit__(self, *_: Any) -> None:
        """Wait for the deaths, so that a worker with a backup copy cannot write into the finished folder."""
        for actor in filter(None, [*(hire.actor for hire in self._hires.values()), self._relay]):
            ray.kill(actor)
        last_calls = [hire.actor.report.remote() for hire in self._hires.values() if hire.node]
        ray.wait(last_calls, num_returns=len(last_calls), timeout=2)

    def poll(self, unfinished: int) -> list[Report | Loss]:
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

    def send(self, worker: str, orders: Orders) -> None:
        if hire := self._hires.get(worker):
            if hire.orders is None and hire.node:
                self._bench.clear(hire.node)
            hire.orders = orders
            hire.actor.order.remote(orders)

    def dismiss(self, worker: str, cause: str, *, with_node: bool = False) -> None:
        if worker not in self._hires:
            return
        hire = self._remove(worker)
        node = hire.node or hire.ask.node
        if node and hire.orders is None:
            self._bench.failed_start(node, time.monotonic())
        if with_node or node in (None, self._home):
            self._losses.append(Loss(worker, cause, with_node))
        else:  # Ray learns of a node's death later than of its workers', so ask the node itself
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            call = ray.remote(answer).options(num_cpus=0, max_retries=0, scheduling_strategy=there).remote()
            self._inquests[call] = Loss(worker, cause), time.monotonic() + _INQUEST_S

    def _remove(self, worker: str) -> _Hire:
        hire = self._hires.pop(worker)
        ray.kill(hire.actor)
        self._calls = {call: name for call, name in self._calls.items() if name != worker}
        self._surveyed = float("-inf")
        return hire

    def _answer(self, call: Any) -> Report | None:
        worker = self._calls.pop(call)
        hire = self._hires[worker]
        try:
            hire.node, report = ray.get(call)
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
            self._calls[hire.actor.report.remote()] = worker
            return report
        return None

    def _close_inquests(self) -> None:
        for call, (loss, deadline) in list(self._inquests.items()):
            try:
                ray.get(call, timeout=0)
            except exceptions.RayError as error:
                if isinstance(error, exceptions.GetTimeoutError) and time.monotonic() < deadline:
                    continue
                loss = Loss(loss.worker, "its node is gone", with_node=True)
            del self._inquests[call]
            self._losses.append(loss)

    def _survey(self, unfinished: int) -> None:
        now = time.monotonic()
        for worker in self._retries:
            if hire := self._hires.get(worker):
                self._calls[hire.actor.report.remote()] = worker
                if hire.orders:
                    hire.actor.order.remote(hire.orders)
        self._retries.clear()
        nodes, avoided = _live_nodes(), self._bench.nodes(now)
        if not nodes and self._config.address is None:
            raise JobError("The job's own Ray has died. Its logs are in ray/session_latest under the temporary folder.")
        seats = plan_seats(self._config, self._plan.engine, nodes, unfinished)
        missing = Counter(seats)
        for worker, hire in sorted(self._hires.items(), key=lambda named: named[1].node is None):
            if hire.node is None and (missing[hire.ask] <= 0 or hire.avoids - avoided):
                self._remove(worker)
            else:
                missing[hire.ask] -= 1
        open_seats = [ask for ask in missing.elements() if ask.node not in avoided]
        for ask in open_seats[: max(len(seats) - len(self._hires), 0)]:
            self._hire(ask, avoided, peers=len(seats) > 1 or self._config.address is not None)
        self._surveyed = now
        self._mind_the_wait(nodes)

    def _hire(self, ask: Ask, avoided: frozenset[str], *, peers: bool) -> None:
        drafter = self._plan.drafter
        if peers and self._relay is None and isinstance(drafter, SuffixConfig) and drafter.replicate:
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
        self._hires[worker_name(number)] = _Hire(actor, ask, time.monotonic(), avoided)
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
            f"{len(overdue)} of {len(self._hires)} workers, each of which needs {overdue[0].ask}. The cluster has "
            f"{sum(node.cpus for node in nodes):g} CPUs and {sum(node.gpus for node in nodes):g} GPUs in all"
        )
        if now > self._staffed + wait_s and not any(_could_start(hire, nodes, now) for hire in unplaced):
            raise JobError(
                f"After executor.wait_s={wait_s:g} seconds the job still waits for {what}. Add or free resources, "
                "or change engine.device or engine.threads, and run the job again."
            )
        if what != self._said_waiting:
            self._said_waiting = what
            log.warning("Waiting for %s. The job runs on the workers that it can get.", what)


def _could_start(hire: _Hire, nodes: list[Node], now: float) -> bool:
    """Whether its silence may be only the start of its process, for which a short `wait_s` leaves no time."""
    fits = any(node.cpus >= hire.ask.cpus and node.gpus >= hire.ask.gpus for node in nodes)
    return fits and now < hire.since + _SAY_WAITING_S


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
