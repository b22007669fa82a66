"""Where a workload's time goes on a CPU, by kernel: `python -m benchmarks.breakdown WORKLOAD [--model NAME]`."""

from __future__ import annotations

import argparse

from benchmarks.paired import Contender
from benchmarks.stopwatch import Stopwatch
from benchmarks.workloads import WORKLOADS
from pipeline.model.model_config import ModelConfig


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--model", default=ModelConfig().name)
    parser.add_argument("--drafter", default="suffix", help="a contender, as in benchmarks.paired")
    args = parser.parse_args()

    one = Contender(args.drafter, WORKLOADS[args.workload], args.model)
    watch, steps = Stopwatch(one.engine.decoder), 0
    while not one.engine.idle:
        one.step()
        steps += 1
    tokens = one.engine.counters.output_tokens
    print(f"`{args.workload}`: {tokens} tokens from {watch.rows} rows in {steps} steps, {one.rate:.1f} a second.\n")
    print("| | Seconds | Share |\n|---|--:|--:|")
    for name, seconds in [*watch.seconds.most_common(), ("Python", one.seconds - watch.seconds.total())]:
        print(f"| {name} | {seconds:.2f} | {seconds / one.seconds:.1%} |")


if __name__ == "__main__":
    main()
