"""What the driver and a worker tell each other.

Orders and reports each state a whole situation, not a change, so one that is lost, late or repeated does no harm.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pipeline.data.store.stats import ShardStats
from pipeline.generation.task import ShardTask


class Assignment(NamedTuple):
    serial: int
    tasks: tuple[ShardTask, ...]  # all that the worker should hold; it drops any other


class WorkerInfo(NamedTuple):
    """What a worker proves of itself before it is given work."""

    numerics: str
    probe: str
    checkpoint: dict[str, Any] | None  # the fingerprint of its copy of the model, if that may not be the driver's
    description: str
    host: str
    pid: int


@dataclass(frozen=True)
class WorkerReport:
    worker: str
    identity: WorkerInfo | None = None  # None while it loads
    serial: int = 0  # of the latest orders that it has acted on
    wants: int = 0  # completions, to keep its batch full
    done: dict[int, ShardStats | None] = field(default_factory=dict)  # by task, until orders leave the task out
    completions: dict[int, int] = field(default_factory=dict)  # finished so far, by task
    counters: dict[str, int] = field(default_factory=dict)  # the engine's
    kv_use: float = 0.0
    replication: dict[str, float] = field(default_factory=dict)
    logs: list[tuple[int, str]] = field(default_factory=list)  # level and text, since the last report
    failure: Exception | None = None  # a UsageError or a JobError
    crash: str | None = None  # the traceback of any other exception


class WorkerLost(NamedTuple):
    """A worker is gone."""

    worker: str
    cause: str
    with_node: bool = False  # its whole node went, so no row of its can be at fault
