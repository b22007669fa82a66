"""A job's whole configuration. Each group's keys are a dataclass beside the code that they configure."""

from __future__ import annotations

import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from pipeline.cluster.executor_config import EXECUTORS, ExecutorConfig, RayConfig
from pipeline.data.dataset_config import DATASETS, DatasetConfig, MtBenchConfig
from pipeline.data.limits import MAX_NESTING
from pipeline.data.row import is_too_deep
from pipeline.data.store.credentials import redact
from pipeline.data.store.output_config import GRADED_FORMATS, OutputConfig
from pipeline.engine.engine_config import EngineConfig
from pipeline.engine.speculation.drafter_config import DRAFTERS, DrafterConfig, SuffixConfig
from pipeline.errors import UsageError
from pipeline.grading.grader_config import GRADERS, AnswerConfig, NoGrader
from pipeline.job.sampling_config import SamplingConfig
from pipeline.model.model_config import ModelConfig
from pipeline.tracking.tracking_config import TRACKERS, MlflowConfig, TrackingConfig

CONF = Path(__file__).parents[2] / "conf"  # by path, as a user's own project may have a package of that name
PRIMARY_CONFIG = "config"
COMMAND_LINE_ONLY = ("job", "date")
PATH_KEYS = (
    *("dataset.path", "dataset.name", "dataset.template_file"),
    *("output.dir", "output.reuse", "drafter.warm_from", "grader.run"),
)
_URL_KEYS = (*PATH_KEYS, "job", "tracking.uri", "executor.address")  # which may hold credentials


# The groups whose keys differ by choice. The `kind` in a choice's config file names one of these classes.
KINDS: dict[str, Mapping[str, type]] = {
    "dataset": DATASETS,
    "drafter": DRAFTERS,
    "executor": EXECUTORS,
    "tracking": TRACKERS,
    "grader": GRADERS,
}
PLAIN_GROUPS: dict[str, type] = {
    "model": ModelConfig,
    "sampling": SamplingConfig,
    "engine": EngineConfig,
    "output": OutputConfig,
}
GROUPS = (*KINDS, *PLAIN_GROUPS)


@dataclass
class JobConfig:
    seed: int | None = 0  # the run seed; null draws one from the OS and records it
    job: str | None = None  # a YAML file of these keys, which the command line overrides
    date: str | None = None  # what {date} stands for in that file's paths; unset: today
    dry_run: bool = False  # check the whole input, and show the first prompts and the counts, without generating
    dataset: DatasetConfig = field(default_factory=MtBenchConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    drafter: DrafterConfig = field(default_factory=SuffixConfig)
    engine: EngineConfig = field(default_factory=EngineConfig)
    executor: ExecutorConfig = field(default_factory=RayConfig)
    tracking: TrackingConfig = field(default_factory=MlflowConfig)
    output: OutputConfig = field(default_factory=OutputConfig)
    grader: NoGrader = field(default_factory=NoGrader)

    def __post_init__(self) -> None:
        if self.seed is not None and self.seed < 0:
            raise UsageError(f"seed must be 0 or more, not {self.seed}. To draw one at random, use seed=null.")
        if is_too_deep(self.model.template_args):
            raise UsageError(f"model.template_args may nest up to {MAX_NESTING} levels. Flatten it.")
        refuse_grading_scores(self.grader, getattr(self.dataset, "continuations", None))
        if self.output.parse:
            if getattr(self.dataset, "continuations", None):
                raise UsageError("A job with dataset.continuations writes no answers to parse. Drop output.parse.")
            if self.sampling.constrain_after_reasoning is None:
                self.sampling = replace(self.sampling, constrain_after_reasoning=True)
        ranked = [format for format in self.output.export if format in GRADED_FORMATS]
        if ranked and type(self.grader) is NoGrader:
            raise UsageError(
                f"output.export={ranked[0]} ranks answers by their scores. Add a grader, such as grader=math."
            )

    def flat(self) -> dict[str, Any]:
        """Every key by its dotted name, and each group's kind. Credentials are still in it."""
        keys: dict[str, Any] = {}
        for name, value in vars(self).items():
            if name in KINDS:
                keys[name] = next(kind for kind, config_class in KINDS[name].items() if config_class is type(value))
            if name in GROUPS:
                keys |= {f"{name}.{key}": item for key, item in vars(value).items()}
            else:
                keys[name] = value
        return keys

    def redacted(self) -> dict[str, Any]:
        """The same keys as JSON values, without the credentials in URLs."""
        keys: dict[str, Any] = json.loads(json.dumps(self.flat()))
        for key in keys.keys() & _URL_KEYS:
            if value := keys[key]:
                keys[key] = list(map(redact, value)) if isinstance(value, list) else redact(value)
        return keys


def refuse_grading_scores(grader: NoGrader, continuations: str | None) -> None:
    if continuations and isinstance(grader, AnswerConfig):
        raise UsageError("A job with dataset.continuations writes no answers to compare. Use grader=python, or none.")


def flattened(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Keys by their dotted names, also those that stand in a mapping under their group."""
    flat: dict[str, Any] = {}
    for name, value in keys.items():
        nested = name in GROUPS and isinstance(value, Mapping)
        flat |= {f"{name}.{key}": item for key, item in value.items()} if nested else {name: value}
    return flat


def presets(group: str) -> list[str]:
    """The choices that conf/ has for a group."""
    return sorted(file.stem for file in (CONF / group).glob("*.yaml"))


def dated_folder() -> str:
    """The folder of a job without output.dir. Its last part tells apart two jobs that start in the same second."""
    return str(Path("outputs", f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(2)}"))
