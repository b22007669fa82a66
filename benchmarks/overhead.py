"""What Ray, MLflow and Parquet add to `chat`: `python -m benchmarks.overhead [--rounds N]`.

Whole runs drift by more than that. So a job and the bare engine take turns at the same work, half a second each, and
all of the job's processes are stopped in between. Their timers run on meanwhile, which if anything overstates the cost.
"""

from __future__ import annotations

import argparse
import contextlib
import signal
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.engines.reprise_job import FinishedJob, running_job, workload_keys
from benchmarks.engines.serve_bare import job_seed
from benchmarks.measuring import task_of
from benchmarks.paired import Contender
from benchmarks.workloads import WORKLOADS
from pipeline.model.model_config import ModelConfig
from reprise_kernels.system import usable_cores

_TURN_S = 0.5
_START_UP_S = 4.5  # about a job's, so that both generate in the same minute


def _signal(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _process_tree(pid: int) -> list[psutil.Process]:
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def unpaused_seconds(began: float, ended: float, pauses: list[tuple[float, float]]) -> float:
    paused = sum(max(min(stop, ended) - max(start, began), 0) for start, stop in pauses)
    return ended - began - paused


def _round(scratch: Path) -> tuple[float, float]:
    """The seconds of the job and of the bare engine."""
    workload, model, folder = WORKLOADS["chat"], ModelConfig().name, scratch / "job"
    task = task_of(workload, model, usable_cores())
    seeds = [job_seed(row, 0) for row in range(len(task.prompts))]
    bare, pauses = Contender("suffix", workload, model, seeds), []
    with running_job(folder, workload_keys(task, scratch / "rows.jsonl")) as job:
        time.sleep(_START_UP_S)
        while not bare.engine.idle:
            family = _process_tree(job.pid) if job.poll() is None else []
            stopped = time.time()
            try:
                _signal(family, signal.SIGSTOP)
                while not bare.engine.idle and time.time() < stopped + _TURN_S:
                    bare.step()
            finally:
                _signal(family, signal.SIGCONT)
            pauses.append((stopped, time.time()))
            time.sleep(pauses[-1][1] - stopped)
    finished = FinishedJob(folder)
    if finished.outputs() != [tokens for _, tokens in sorted(bare.outputs.items())]:
        raise SystemExit("The job and the bare engine gave different outputs.")
    return unpaused_seconds(finished.began, finished.ended, pauses), bare.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print("| The job, s | The bare engine, s | Added |\n|--:|--:|--:|")
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as scratch:
            job, bare = _round(Path(scratch))
        print(f"| {job:.2f} | {bare:.2f} | {job / bare - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
