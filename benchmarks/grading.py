"""`python -m benchmarks.grading`: the time and the peak memory of `reprise grade` on made-up runs of several sizes.

Each answer has about 500 characters and ends with a number. The memory is the sum over the command's processes.
"""

from __future__ import annotations

import argparse
import contextlib
import random
import subprocess
import sys
import tempfile
import time
from functools import partial

import psutil

from benchmarks.stored_run import AnsweredRow, write_run
from pipeline.data.store.output_config import default_shard_rows

_KEYS = ("grader=exact", r"grader.extract=The answer is (\d+)")
_SAMPLE_S = 0.5


def answered_row(children: int, number: int) -> AnsweredRow:
    draw = random.Random(number)
    right = draw.randrange(1000)
    row = {"question": f"Problem {number}. " + "How many are left? " * 12, "answer": right, "category": number % 8}
    steps = "".join(
        f"We add {draw.randrange(100)} to the rest, and carry what is left over to step {i}. " for i in range(8)
    )
    return row, [f"{steps}The answer is {right + draw.randrange(2)}." for _ in range(children)]


def measure(folder: str, keys: list[str]) -> tuple[float, float]:
    """Seconds, and megabytes."""
    began, peak = time.monotonic(), 0
    command = psutil.Popen([sys.executable, "-m", "pipeline.grade", folder, *keys], stdout=subprocess.DEVNULL)
    while command.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in [command, *command.children(recursive=True)]))
            command.wait(_SAMPLE_S)
    if command.returncode:
        raise SystemExit(command.returncode)
    return time.monotonic() - began, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--completions", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--n", type=int, default=4, help="completions for each row")
    parser.add_argument("--executors", nargs="+", default=["local", "ray"])
    parser.add_argument("--keys", nargs="+", default=_KEYS, metavar="KEY=VALUE", help="the grader's")
    options = parser.parse_args()
    print("| Completions | Executor | Seconds | Peak memory, MB |\n|--:|---|--:|--:|")
    for completions in options.completions:
        with tempfile.TemporaryDirectory() as folder:
            rows = completions // options.n
            write_run(folder, rows, partial(answered_row, options.n), default_shard_rows(rows, completions))
            for executor in options.executors:
                seconds, megabytes = measure(folder, [*options.keys, f"executor={executor}"])
                print(f"| {completions:,} | {executor} | {seconds:.1f} | {megabytes:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
