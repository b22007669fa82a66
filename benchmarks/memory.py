"""The peak memory of jobs whose one shard is large: `python -m benchmarks.memory MODEL`.

Each job runs with `executor=local`, so one process holds the driver and the worker. A tiny model makes their share of
the memory as large as it can be.
"""

from __future__ import annotations

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

_KEYS = ("dataset=file", "executor=local", "tracking=none", "engine.device=cpu", "sampling.ignore_eos=true")
# A child's `ru_maxrss` would include its parent's, so the job reads its own peak from Linux.
_JOB = """
import sys
from pipeline.run import main
code = main(sys.argv[1:])
print(*(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
sys.exit(code)
"""


class Case(NamedTuple):
    rows: int
    cell_bytes: int  # of a column that is not in the prompt
    keys: tuple[str, ...]


def large_cell(megabytes: int, n: int) -> Case:
    return Case(1, megabytes * 10**6, (f"sampling.n={n}", "sampling.max_tokens=8"))


def million_tokens(logprobs: int) -> Case:
    return Case(4000, 0, (f"sampling.logprobs={logprobs}", "sampling.max_tokens=250", "output.shard_rows=4000"))


WARM_UP = Case(1, 0, ("sampling.logprobs=1", "sampling.max_tokens=8"))  # compiling takes memory too
CASES = {
    "A 1 MB cell, n=100": large_cell(1, 100),
    "A 1 MB cell, n=1000": large_cell(1, 1000),
    "A 9 MB cell, n=256": large_cell(9, 256),
    "A million tokens, logprobs=0": million_tokens(0),
    "A million tokens, logprobs=20": million_tokens(20),
}


def peak_megabytes(model: str, case: Case) -> float:
    cell = random.Random(0).randbytes(case.cell_bytes // 2).hex()
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "rows.jsonl")
        rows = ({"prompt": f"Tell story {row}.", "page": cell} for row in range(case.rows))
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        keys = [*_KEYS, *case.keys, f"model.name={model}", f"dataset.path={file}", f"output.dir={scratch}/run"]
        out = subprocess.run([sys.executable, "-c", _JOB, *keys], stdout=subprocess.PIPE, text=True, check=True).stdout
    return int(out.split()[-1]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a folder made by tests.support.tiny.save_tiny")
    model = parser.parse_args().model
    peak_megabytes(model, WARM_UP)
    print("| Job | Peak memory, MB |\n|---|--:|")
    for name, case in CASES.items():
        print(f"| {name} | {peak_megabytes(model, case):,.0f} |", flush=True)


if __name__ == "__main__":
    main()
