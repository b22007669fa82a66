"""What the driver and a worker tell each other.

An assignment or a report states a whole situation, not a change, so one that is lost, late or repeated does no harm.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pipeline.data.store.stats import ShardStats
from pipeline.engine.output_lengths import OutputLengths
from pipeline.generation.task import ShardTask


class Assignment(NamedTuple):
    version: int  # counts the assignments of one worker
    tasks: tuple[ShardTask, ...]  # all that the worker should have; it drops any other


class WorkerInfo(NamedTuple):
    """What the driver checks of a worker before it gives it work."""

    numerics: str
    probe: str
    checkpoint: dict[str, Any] | None  # the fingerprint of its copy of the model, if that may not be the driver's
    description: str
    host: str
    pid: int


@dataclass(frozen=True)
class WorkerReport:
    """A worker's heartbeat."""

    worker: str
    info: WorkerInfo | None = None  # None while it loads
    version: int = 0  # of the latest assignment that it has acted on
    demand: int = 0  # how many more completions it needs to keep its batch full
    done: dict[int, ShardStats | None] = field(default_factory=dict)  # by task, until an assignment leaves it out
    completions: dict[int, int] = field(default_factory=dict)  # finished so far, by task
    advanced: frozenset[int] = frozenset()  # the open tasks that have saved a completion of their own
    answered: bool = False  # one of its shards has held a completion without an error
    counters: dict[str, int] = field(default_factory=dict)  # its `EngineStats`
    kv_use: float = 0.0
    lengths: OutputLengths | None = None
    replication: dict[str, float] = field(default_factory=dict)  # its `ReplicaStats`
    logs: list[tuple[int, str]] = field(default_factory=list)  # level and text, since the last report
    failure: Exception | None = None  # a UsageError or a JobError
    crash: str | None = None  # the traceback of any other exception


class WorkerLost(NamedTuple):
    worker: str
    cause: str
    with_node: bool = False  # its whole node went, so no row of its can be at fault
