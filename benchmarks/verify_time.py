"""`python -m benchmarks.verify_time`: generate the `single` workload, verify its folder, and compare the two times."""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.engines.reprise_job import WatchedJob, workload_keys
from benchmarks.measuring import task_of
from benchmarks.workloads import WORKLOADS
from pipeline.model.model_config import ModelConfig
from reprise_kernels.system import usable_cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE", help="for the job")
    options, task = parser.parse_args(), task_of(WORKLOADS["single"], ModelConfig().name, usable_cores())
    print("| Tokens | Generating, s | Verifying, s | Ratio | Whole commands, s | Ratio |\n|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        keys = [*workload_keys(task, Path(scratch, "rows.jsonl")), *options.keys]
        for number in range(options.rounds):
            folder = Path(scratch, f"run-{number}")
            job = WatchedJob(folder, keys)
            between = time.time()
            said = subprocess.check_output([sys.executable, "-m", "pipeline.verify", folder], text=True)
            ran, checked = between - job.launched, time.time() - between
            generating, verifying = job.summary["seconds"], float(re.findall(r"tokens in ([\d.]+) s", said)[0])
            clocks = f"{generating:.1f} | {verifying:.1f} | {generating / verifying:.1f}"
            commands = f"{ran:.1f} and {checked:.1f} | {ran / checked:.1f}"
            print(f"| {job.summary['output_tokens']:,} | {clocks} | {commands} |", flush=True)


if __name__ == "__main__":
    main()
