"""A job's whole configuration. Each group's keys are a dataclass beside the code that they configure."""

from __future__ import annotations

import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from pipeline.cluster.executor_config import EXECUTORS, ExecutorConfig, RayConfig
from pipeline.data.dataset_config import DATASETS, DatasetConfig, MtBenchConfig
from pipeline.data.limits import MAX_NESTING
from pipeline.data.row import is_too_deep
from pipeline.data.store.credentials import redact
from pipeline.data.store.output_config import OutputConfig
from pipeline.engine.engine_config import EngineConfig
from pipeline.engine.sampling.params import SamplingParams, SamplingParamsError
from pipeline.engine.speculation.drafter_config import DRAFTERS, DrafterConfig, SuffixConfig
from pipeline.errors import UsageError
from pipeline.model.model_config import ModelConfig
from pipeline.tracking.tracking_config import TRACKERS, MlflowConfig, TrackingConfig

CONF = Path(__file__).parents[2] / "conf"  # by path, as a user's own project may have a package of that name
PRIMARY_CONFIG = "config"
COMMAND_LINE_ONLY = ("job", "date")
PATH_KEYS = ("dataset.path", "dataset.name", "output.dir", "output.reuse", "drafter.warm_from")
_URL_KEYS = (*PATH_KEYS, "job", "tracking.uri", "executor.address")  # which may hold credentials


@dataclass
class SamplingConfig:
    """Each key is unset unless it is given, so that a dataset's protocol can fill it in before the default does."""

    n: int | None = None  # completions of each row; default 1
    temperature: float | None = None  # 0 is greedy; default 1
    top_k: int | None = None  # keep the k likeliest tokens; default 0, which is off
    top_p: float | None = None  # keep the likeliest tokens up to this mass; default 1
    min_p: float | None = None  # drop tokens under this share of the best one's probability; default 0
    max_tokens: int | None = None  # the most new tokens; default 1,024
    min_tokens: int | None = None  # no end before this many; default 0
    stop: list[str] | None = None  # strings that end a completion
    stop_token_ids: list[int] | None = None  # tokens that end it, beside the model's own
    ignore_eos: bool | None = None  # go on past the model's end tokens; default false
    bad_words: list[str] | None = None  # words that are never generated
    logit_bias: dict[str, Any] | None = None  # token id: a number from -100 to 100 to add to its logit
    presence_penalty: float | None = None  # for tokens already in the output; default 0
    frequency_penalty: float | None = None  # for each time that a token is in the output; default 0
    repetition_penalty: float | None = None  # for tokens in the prompt or the output; default 1
    logprobs: int | None = None  # store log-probabilities, with this many alternatives (0 to 20)
    json_schema: dict[str, Any] | None = None  # the output follows this JSON schema
    regex: str | None = None  # the output matches this expression
    choices: list[str] | None = None  # the output is one of these

    def __post_init__(self) -> None:
        self.params()

    def params(self) -> SamplingParams:
        """The keys that were given, over the defaults."""
        try:
            return SamplingParams().updated(vars(self))
        except SamplingParamsError as error:
            raise UsageError(str(error)) from None

    def given(self) -> dict[str, Any]:
        """The keys that were given, in their canonical JSON form."""
        return {key: value for key, value in self.params().as_json().items() if getattr(self, key) is not None}


# The groups whose keys differ by choice. The `kind` in a choice's config file names one of these classes.
KINDS: dict[str, Mapping[str, type]] = {
    "dataset": DATASETS,
    "drafter": DRAFTERS,
    "executor": EXECUTORS,
    "tracking": TRACKERS,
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

    def __post_init__(self) -> None:
        if self.seed is not None and self.seed < 0:
            raise UsageError(f"seed must be 0 or more, not {self.seed}. To draw one at random, use seed=null.")
        if is_too_deep(self.model.template_args):
            raise UsageError(f"model.template_args may nest up to {MAX_NESTING} levels. Flatten it.")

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
