"""The keys of an `LLM`, and those of one of its calls."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from pipeline.cluster.executor_config import ExecutorConfig
from pipeline.data.dataset_config import FileConfig
from pipeline.data.store.output_config import OutputConfig
from pipeline.engine.sampling.params import CONSTRAINTS
from pipeline.errors import UsageError
from pipeline.job.job_config import KINDS, JobConfig, flattened, presets
from pipeline.job.keys.schema import Schema
from pipeline.job.keys.setting import PythonKey
from pipeline.tracking.tracking_config import TrackingConfig

_NO_FILE = "<memory>"  # stands in for the input file and the run folder, as an LLM has neither
_PLAIN_JOB = JobConfig(
    dataset=FileConfig(path=_NO_FILE),
    executor=ExecutorConfig(),
    tracking=TrackingConfig(),
    output=OutputConfig(dir=_NO_FILE),
)
# What an LLM honours, as whole groups and single keys. Any other key needs a job.
_HONOURED = ("seed", "model", "sampling", "drafter", "engine", "dataset", "output.parse")
_EXCEPT = ("drafter.warm_from", "dataset.format", "dataset.encoding", "dataset.continuations")


def job_keys(
    model: str | os.PathLike[str] | None,
    keys: Mapping[str, Any] | None,
    input_file: str | os.PathLike[str] = _NO_FILE,
    folder: str | os.PathLike[str] = _NO_FILE,
) -> dict[str, Any]:
    """The caller's keys, over those of a local and untracked job."""
    given = flattened(keys or {})
    if taken := sorted(given.keys() & {"dataset", "dataset.path", "seed"}):
        raise UsageError(f"keys cannot hold {taken[0]}: generate's own arguments set the input and the seed.")
    job = {"executor": "local", "tracking": "none", "output.dir": folder} | given
    job |= {"dataset": "file", "dataset.path": input_file}
    if model is not None:
        job["model" if model in presets("model") else "model.name"] = model
    return job


def keys_that_need_a_job(config: JobConfig) -> list[str]:
    """Those that are set, and that an LLM cannot honour. `config` is composed from `job_keys` with no files."""
    plain = _PLAIN_JOB.flat()
    changed = [key for key, value in config.flat().items() if value != plain.get(key) and not _is_honoured(key)]
    # Another choice, such as executor=ray, stands for all the keys that it brings.
    return [key for key in changed if "." not in key or key.partition(".")[0] not in changed]


def _is_honoured(key: str) -> bool:
    return (key in _HONOURED or key.partition(".")[0] in _HONOURED) and key not in _EXCEPT


def call_config(config: JobConfig, seed: Any, sampling: Mapping[str, Any]) -> JobConfig:
    """The config with one call's arguments, checked as a job's keys are. Hydra would take longer than a short call."""
    given = {name: _checked(f"sampling.{name}", value) for name, value in sampling.items()}
    if any(given.get(name) is not None for name in CONSTRAINTS):  # it replaces one of any kind
        given = dict.fromkeys(CONSTRAINTS) | given
    return replace(config, seed=_checked("seed", seed), sampling=replace(config.sampling, **given))


def _checked(key: str, value: Any) -> Any:
    schema = _schema()
    if key not in schema.types:
        raise schema.unknown_key(key)
    return PythonKey(key, value).read(schema.types[key])


@cache
def _schema() -> Schema:
    plain = _PLAIN_JOB.flat()
    return Schema({group: plain[group] for group in KINDS})
