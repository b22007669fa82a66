"""Runs Reprise as a user would: through `python -m pipeline.run`, on its defaults."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.engines.runner import Failed, Outputs, Task, Timed, last_lines
from benchmarks.engines.watch import Watch
from pipeline.data.store.reader import open_run

QUANTIZE = {16: "none", 8: "int8"}  # by the weights' bits


class FinishedJob:
    def __init__(self, folder: Path) -> None:
        self.run = open_run(folder, finished=True)
        assert self.run.summary
        self.summary: dict[str, Any] = self.run.summary
        self.ended = max(stats.ended for stats in self.run.stats())  # Unix time of the last token
        self.began = self.ended - self.summary["seconds"]  # and of the first prefill

    def outputs(self) -> Outputs:
        return [row["token_ids"] for row in self.run.completions(["token_ids"])]


class WatchedJob(FinishedJob):
    """Runs the job, and samples its processes' memory and CPU time meanwhile."""

    def __init__(self, folder: Path, keys: Sequence[str]) -> None:
        self.launched = time.time()
        with running_job(folder, keys) as process, Watch(process.pid) as self.watch:
            process.wait()
        super().__init__(folder)


@contextmanager
def running_job(folder: Path, keys: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
    """Leaving waits for its end. Its MLflow store lies beside the run folder, apart from the user's own."""
    command = [sys.executable, "-m", "pipeline.run", f"output.dir={folder}", *keys]
    environment = os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{folder.parent / 'mlflow.db'}"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with subprocess.Popen(command, stdout=log, stderr=log, env=environment, cwd=folder.parent) as process:
            try:
                yield process
                process.wait()
            finally:
                process.terminate()
        if process.returncode:
            log.seek(0)
            raise Failed(f"`{' '.join(command)}` ended with {process.returncode}:\n{last_lines(log.read())}")


def workload_keys(task: Task, rows: Path) -> list[str]:
    """The keys of the job that does a task. Its chats are written to `rows`."""
    rows.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in task.chats))
    keys = {
        "dataset": "file",
        "dataset.path": rows,
        "model.name": task.model,
        "model.quantize": QUANTIZE[task.bits],
        "sampling.n": task.samples,
        "sampling.temperature": task.temperature,
        "sampling.max_tokens": task.max_tokens,
        "sampling.ignore_eos": str(task.ignore_eos).lower(),
        "engine.max_sequences": task.in_flight,
    }
    return [f"{key}={value}" for key, value in keys.items()]


class Reprise:
    def __init__(self, scratch: Path, keys: Sequence[str]) -> None:
        """In `keys`, FIRST stands for the folder of the first job under `scratch`."""
        self._scratch, self._keys = scratch, keys

    def job(self, keys: Sequence[str]) -> WatchedJob:
        folder = self._scratch / f"job-{len(list(self._scratch.glob('job-*')))}"
        return WatchedJob(folder, [*keys, *(key.replace("FIRST", str(self._scratch / "job-0")) for key in self._keys)])

    def run(self, task: Task) -> Timed:
        keys = workload_keys(task, self._scratch / "rows.jsonl")
        # Left to choose, the budget would hardly draft in a batch, and the comparison would show nothing.
        drafter = [] if task.drafts is None else ["drafter.adaptive=false" if task.drafts else "drafter=none"]
        job = self.job([*keys, *drafter, *(["sampling.logprobs=0"] if task.logprobs else [])])
        setting = " ".join([_commit(), *drafter, *self._keys])
        logprobs = [row["logprobs"] for row in job.run.completions(["logprobs"])] if task.logprobs else None
        aside = job.watch.aside(job.began, job.ended)
        return Timed(job.outputs(), job.summary["seconds"], job.watch.peak, setting, aside, logprobs)

    def close(self) -> None:
        """No job outlives its task."""


def _commit() -> str:
    try:
        command = ["git", "describe", "--always", "--dirty"]
        return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent).stdout.strip()
    except FileNotFoundError:
        return ""
