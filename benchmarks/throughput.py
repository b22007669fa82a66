"""Output tokens a second on a workload, for several contenders, one after the other.

    python -m benchmarks.throughput chat --ours '' --ours drafter=none --llama-cpp 'llama-server -m m.gguf -kvu'

Rounds go through all the contenders in turn, so that a machine's drift falls on each alike.
"""

from __future__ import annotations

import argparse
import shlex
import statistics
import tempfile
from pathlib import Path

from benchmarks import llama_cpp, reprise
from benchmarks.workloads import WORKLOADS, Measure
from pipeline.model.config import ModelConfig


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS, nargs="?", default="chat")
    parser.add_argument("--model", default=ModelConfig().name)
    parser.add_argument(
        "--ours",
        action="append",
        metavar="KEYS",
        help="a contender: Reprise with these keys, in which FIRST is the folder of the first run",
    )
    parser.add_argument("--llama-cpp", action="append", default=[], metavar="COMMAND", help="a contender: this server")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()

    workload, ours = WORKLOADS[args.workload], args.ours or [""]
    names = [f"Reprise {keys}".strip() for keys in ours] + args.llama_cpp
    results: list[list[Measure]] = [[] for _ in names]
    with tempfile.TemporaryDirectory() as scratch:
        for turn in range(args.rounds):
            for index, name in enumerate(names):
                if index < len(ours):
                    keys = [key.replace("FIRST", f"{scratch}/0-0") for key in shlex.split(ours[index])]
                    found = reprise.measure(workload, args.model, Path(scratch, f"{turn}-{index}"), keys)
                else:
                    found = llama_cpp.measure(workload, args.model, shlex.split(name))
                results[index].append(found)
                print(f"{name}: {found.output_tokens} tokens in {found.seconds:.1f} s. {found.detail}", flush=True)

    medians = [statistics.median(found.rate for found in measures) for measures in results]
    print(f"\n| `{args.workload}` | Tokens a second | Against the first | Each run |\n|---|---|---|---|")
    for name, median, measures in zip(names, medians, results, strict=True):
        each = ", ".join(f"{found.rate:.1f}" for found in measures)
        print(f"| {name} | {median:.1f} | {median / medians[0]:.2f} | {each} |")


if __name__ == "__main__":
    main()
