"""How many workers a Ray cluster should have, and what each asks for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.cluster.executor_config import RayConfig
from pipeline.engine.engine_config import EngineConfig

_MAX_BACKOFF_S = 600


class Node(NamedTuple):
    id: str
    cpus: float
    gpus: float


class ResourceRequest(NamedTuple):
    """The resources of one worker."""

    cpus: float = 0
    gpus: int = 0
    node: str | None = None  # None: any

    def __str__(self) -> str:
        return "a GPU" if self.gpus else f"{self.cpus:g} free CPU{'' if self.cpus == 1 else 's'} on one node"


def plan_workers(config: RayConfig, engine: EngineConfig, nodes: Sequence[Node], shards: int) -> list[ResourceRequest]:
    """The workers to have. There is always one to wait for, and never more than there are shards."""
    gpus = int(sum(node.gpus for node in nodes))
    if engine.device == "cuda" or (engine.device == "auto" and gpus):
        workers_on_gpus = [ResourceRequest(gpus=1)] * (config.workers or max(gpus, 1))
        cpu_nodes = [node for node in nodes if config.use_cpu_nodes and node.cpus and not node.gpus]
        return (workers_on_gpus + _one_on_each(cpu_nodes, engine))[:shards]
    nodes = [node for node in nodes if node.cpus]
    if not nodes:
        return [ResourceRequest(cpus=engine.threads or 1)]
    if config.workers is None:
        return _one_on_each(nodes[:shards], engine)
    workers = min(config.workers, shards)
    if config.address is None:  # no node will ever be added, so all must fit
        return [ResourceRequest(cpus=_round_cpus(nodes[0].cpus / workers))] * workers
    return [ResourceRequest(cpus=engine.threads or _most_cpus_each(nodes, workers))] * workers


def _one_on_each(nodes: Sequence[Node], engine: EngineConfig) -> list[ResourceRequest]:
    return [ResourceRequest(cpus=min(engine.threads or node.cpus, node.cpus), node=node.id) for node in nodes]


def _round_cpus(cpus: float) -> float:
    """Down to a whole number, as Ray demands above 1; or to thousandths of a core; or to the least that Ray takes."""
    return int(cpus) if cpus >= 1 else max(int(cpus * 1000) / 1000, 0.0001)


def _most_cpus_each(nodes: Sequence[Node], workers: int) -> int:
    """With which all the workers fit on the nodes; 1 if they do not fit at all."""
    for cpus in range(int(max(node.cpus for node in nodes)), 1, -1):
        if sum(node.cpus // cpus for node in nodes) >= workers:
            return cpus
    return 1


class NodeBackoff:
    """Exponential backoff for nodes on which workers fail to start: 0 s after the first failure, then 2, 6, 14, ..."""

    def __init__(self) -> None:
        self._failures: dict[str, tuple[int, float]] = {}  # by node: how many in a row, and until when it is excluded

    def failed_start(self, node: str, now: float) -> None:
        failures = self._failures.get(node, (0, 0.0))[0] + 1
        self._failures[node] = failures, now + min(2**failures - 2, _MAX_BACKOFF_S)

    def clear(self, node: str) -> None:
        self._failures.pop(node, None)

    def excluded(self, now: float) -> frozenset[str]:
        return frozenset(node for node, (_, until) in self._failures.items() if until > now)
