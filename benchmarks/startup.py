"""How long a job of one token takes, with Ray and MLflow: `python -m benchmarks.startup [--cold] [--against TREE]`.

A warm job takes turns with `python -c "import torch, ray"`, which no job can beat. Each time is that of the whole
command. The CPU time, divided by the cores, is the least that any overlap could make of it.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

_ROOT = Path(__file__).parents[1]
_IMPORTS = "import torch, ray"
_JOB = ("-m", "pipeline.run", "dataset.limit=1")
_TIMEOUT_S = 300


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float  # of the whole machine, as Ray does not wait for its workers, and so nobody counts theirs


def _busy_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def time_python(words: Sequence[str], tree: Path, folder: Path, **variables: str) -> Timing:
    """Run Python in `folder`, on the code in `tree`."""
    store = f"sqlite:///{folder / 'mlflow.db'}"
    environment = os.environ | {"PYTHONPATH": f"{tree}{os.pathsep}{tree / 'kernels'}", "MLFLOW_TRACKING_URI": store}
    began, busy = time.perf_counter(), _busy_seconds()
    done = subprocess.run(
        [sys.executable, *words], cwd=folder, env=environment | variables, capture_output=True, timeout=_TIMEOUT_S
    )
    if done.returncode:
        raise SystemExit(done.stderr.decode(errors="replace"))
    return Timing(time.perf_counter() - began, _busy_seconds() - busy)


def time_job(tree: Path, folder: Path, tokens: int, *, cold: bool = False) -> Timing:
    with tempfile.TemporaryDirectory() as scratch:
        cache = {"NUMBA_CACHE_DIR": f"{scratch}/numba"} if cold else {}
        words = [*_JOB, f"sampling.max_tokens={tokens}", f"output.dir={scratch}/run"]
        return time_python(words, tree, folder, **cache)


def measure(trees: dict[str, Path], rounds: int, tokens: int, *, cold: bool) -> dict[str, list[Timing]]:
    timings: dict[str, list[Timing]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for tree in [_ROOT] if cold else trees.values():  # fills the caches, and makes MLflow's store
            time_job(tree, folder, tokens)
        for _ in range(rounds):
            timings[f"`{_IMPORTS}`"].append(time_python(["-c", _IMPORTS], _ROOT, folder))
            for name, tree in trees.items():
                timings[name].append(time_job(tree, folder, tokens, cold=cold))
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cold", action="store_true", help="give each job an empty cache of compiled code")
    parser.add_argument("--against", type=Path, metavar="TREE", help="another checkout, whose job takes turns too")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=1, help="of each answer; from 2 on, the drafter is loaded too")
    options = parser.parse_args()
    trees = {"The job": _ROOT} | (
        {f"The job in {options.against}": options.against.resolve()} if options.against else {}
    )
    timings = measure(trees, options.rounds, options.tokens, cold=options.cold)
    imports = median(timing.seconds for timing in timings[f"`{_IMPORTS}`"])
    print("| | Seconds, median (range) | Times the imports | CPU seconds |\n|---|--:|--:|--:|")
    for name, runs in timings.items():
        seconds, cpu_seconds = zip(*runs, strict=True)
        spread = f"{median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"
        print(f"| {name} | {spread} | {median(seconds) / imports:.2f} | {median(cpu_seconds):.2f} |")


if __name__ == "__main__":
    main()
