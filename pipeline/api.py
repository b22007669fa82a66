"""The Python interface: `LLM` for a model that stays loaded, `generate` for one call, and `run_job` for a job."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.data.store.folder import RunFolder
from pipeline.data.store.grades import read_grades
from pipeline.data.store.parts import Record
from pipeline.data.store.reader import open_run
from pipeline.errors import JobError, UsageError
from pipeline.job import launch
from pipeline.job.job_config import dated_folder, flattened
from pipeline.job.keys.overrides import compose_keys
from pipeline.llm.keys import job_keys, keys_that_need_a_job
from pipeline.llm.llm import LLM
from pipeline.llm.loaded_model import LoadedModel
from pipeline.llm.prompts import Prompt, json_lines
from pipeline.llm.scores import Score

__all__ = ["LLM", "JobError", "JobResult", "Record", "Score", "UsageError", "generate", "run_job"]


@dataclass(frozen=True, repr=False)  # the folder's URL may hold credentials
class JobResult:
    folder: str  # the run folder's path or URL
    summary: dict[str, Any]  # what its summary.json holds

    def records(self) -> Iterator[Record]:
        """The completions by row, child and turn, read one part at a time."""
        return open_run(self.folder, finished=True).records()

    @property
    def grades(self) -> dict[str, Any] | None:
        """What the folder's grades.json holds. None if the run is not graded."""
        grades = read_grades(open_run(self.folder, finished=True))
        return None if grades is None else grades.summary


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
    prompts: Iterable[Prompt],
    *,
    model: str | os.PathLike[str] | None = None,
    seed: int | None = 0,
    keys: Mapping[str, Any] | None = None,
    **sampling: Any,
) -> list[Record]:
    """The completions of the prompts, by row, child and turn: those that a job over the same rows would store.

    A prompt is a text, a list of token ids or of messages, or a row as an input file has it. `model` is a preset, a
    hub id or a folder. `sampling` takes the sampling keys, and `keys` any other key of a job. The model is loaded anew
    for each call: an `LLM` keeps it.
    """
    lines = json_lines(prompts, numbers_are_texts=True)
    arguments = flattened({"seed": seed, "sampling": sampling})
    job = job_keys(model, keys) | arguments
    if not lines:
        return []
    config = compose_keys(job)
    if not keys_that_need_a_job(config):
        with closing(LoadedModel(config)) as loaded:
            return loaded.generate(lines, config)
    with tempfile.TemporaryDirectory(prefix="reprise-") as scratch:
        file = Path(scratch, "prompts.jsonl")
        file.write_text("".join(lines), encoding="ascii")
        return list(run_job(job_keys(model, keys, file, Path(scratch, "run")) | arguments).records())
