"""The Python interface: `generate` for a list of prompts, and `run_job` for a whole job."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.data.store.folder import RunFolder
from pipeline.data.store.parts import Record
from pipeline.data.store.reader import open_run
from pipeline.errors import JobError, UsageError
from pipeline.job import launch
from pipeline.job.job_config import dated_folder, flattened, presets
from pipeline.job.keys.overrides import compose_keys

__all__ = ["JobError", "JobResult", "Record", "UsageError", "generate", "run_job"]


@dataclass(frozen=True, repr=False)  # the folder's URL may hold credentials
class JobResult:
    folder: str  # the run folder's path or URL
    summary: dict[str, Any]  # what its summary.json holds

    def records(self) -> Iterator[Record]:
        """The completions by row, child and turn, read one part at a time."""
        return open_run(self.folder, finished=True).records()


def run_job(keys: Mapping[str, Any]) -> JobResult:
    """Run or resume the job that the command line's keys describe, such as `{"job": "a.yaml", "sampling.n": 4}`.

    Raises UsageError where the command exits with 2, and JobError where it exits with 1. Rows with errors raise
    nothing: `summary["errors"]` counts them.
    """
    config = compose_keys(keys)
    if config.dry_run:
        raise UsageError("dry_run gives no result. Use it with the `run` command.")
    address = config.output.dir or dated_folder()
    result, _ = launch.run_job(config, RunFolder.at(address))
    return JobResult(address if "://" in address else os.path.abspath(os.path.expanduser(address)), result.summary)


def generate(
    prompts: Iterable[str | Sequence[Mapping[str, Any]] | Mapping[str, Any]],
    *,
    model: str | os.PathLike[str] | None = None,
    seed: int | None = 0,
    keys: Mapping[str, Any] | None = None,
    **sampling: Any,
) -> list[Record]:
    """The completions of the prompts, by row, child and turn: those that a job over the same rows would store.

    A prompt is a text, a list of messages, or a row as an input file has it. `model` is a preset, a hub id or a
    folder. `sampling` takes the sampling keys, and `keys` any other key of a job. The model is loaded in this process,
    anew for each call, and nothing is kept.
    """
    if isinstance(prompts, str | Mapping):
        raise UsageError("generate takes a list of prompts. Put a single one in brackets.")
    others = flattened(keys or {})
    if taken := sorted(others.keys() & {"dataset", "dataset.path", "seed"}):
        raise UsageError(f"keys cannot hold {taken[0]}: generate's own arguments set the input and the seed.")
    with tempfile.TemporaryDirectory(prefix="reprise-") as scratch:
        file = Path(scratch, "prompts.jsonl")
        with file.open("w", encoding="ascii") as lines:
            lines.writelines(_line(place, prompt) for place, prompt in enumerate(prompts))
        if not file.stat().st_size:
            return []
        job = {"executor": "local", "tracking": "none", "output.dir": Path(scratch, "run"), "seed": seed}
        job |= others | flattened({"sampling": sampling}) | {"dataset": "file", "dataset.path": file}
        if model is not None:
            job["model" if model in presets("model") else "model.name"] = model
        return list(run_job(job).records())


def _line(place: int, prompt: Any) -> str:
    try:
        return json.dumps(dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}) + "\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(
            f"Prompt {place} must be a text, a list of messages or a row of JSON values: {error}"
        ) from None
