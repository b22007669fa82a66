"""What the shard routine is given: the job, and a task for each shard."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pipeline.data.store.folder import RunFolder
from pipeline.engine.engine_config import EngineConfig
from pipeline.engine.speculation.drafter_config import DrafterConfig
from pipeline.model.model_config import ModelConfig
from pipeline.rules import CURRENT_RULES, Rules


@dataclass(frozen=True)
class JobSpec:
    """All that a worker knows of the job."""

    folder: RunFolder
    seed: int
    sampling: dict[str, Any]  # the keys that the job gave
    model: ModelConfig  # with its revision resolved
    engine: EngineConfig = field(default_factory=EngineConfig)
    drafter: DrafterConfig = field(default_factory=DrafterConfig)
    attempt: int = 0
    rules: Rules = CURRENT_RULES
    run_id: str = ""  # the manifest's
    parse: bool = False


@dataclass(frozen=True)
class ShardTask:
    number: int  # unique in an attempt
    shard: int
    crashed: frozenset[int] = frozenset()  # rows that are not run, and are stored as `crashed`
    trial_rows: range | None = None  # run only these and write no part, to see whether the worker survives them
    isolated: bool = False  # its worker runs nothing else
