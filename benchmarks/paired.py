"""Small differences between settings, on a machine whose speed drifts by more than they do.

    python -m benchmarks.paired chat none suffix 'none {"top_k": 50, "top_p": 0.9}'

A contender is a drafter, and may have a JSON object of its keys, sampling keys and `quantize`. Each has its own
engine in this process. They take single steps in turn, the least advanced first, so that all meet the same drift.
A stall still falls on one of them, so a difference of 1% takes several `--rounds`. The figures are their medians.
"""

from __future__ import annotations

import argparse
import gc
import json
import time
from collections.abc import Sequence
from dataclasses import fields
from statistics import median
from typing import Any, NamedTuple

from benchmarks.measuring import open_model
from benchmarks.workloads import WORKLOADS, Workload
from pipeline.engine.build import load_engine
from pipeline.engine.engine_config import EngineConfig
from pipeline.engine.request import Completion, EngineStats, Request
from pipeline.engine.sampling.params import SamplingParams
from pipeline.engine.speculation.drafter_config import DRAFTERS
from pipeline.model.model_config import ModelConfig


class Contender:
    def __init__(self, name: str, workload: Workload, model: str, seeds: Sequence[int] = ()) -> None:
        choice, _, given = name.partition(" ")
        keys: dict[str, Any] = json.loads(given or "{}")
        checkpoint, tokenizer = open_model(model, keys.pop("quantize", "none"))
        own = {key.name: keys.pop(key.name) for key in fields(DRAFTERS[choice]) if key.name in keys}
        params = SamplingParams().updated(workload.sampling(), keys)
        config = EngineConfig(max_sequences=workload.in_flight)
        self.seconds = 0.0
        self.engine = load_engine(checkpoint, tokenizer, config, DRAFTERS[choice](**own))
        self.done: list[Completion] = []
        for key, prompt in enumerate(workload.prompts(tokenizer)):
            self.engine.submit(Request(key, prompt, seeds[key] if seeds else key, params))

    def step(self) -> None:
        began = time.perf_counter()
        self.done += self.engine.step()
        self.seconds += time.perf_counter() - began

    @property
    def progress(self) -> int:
        return self.engine.counters.output_tokens + self.engine.counters.prefill_tokens

    @property
    def outputs(self) -> dict[Any, list[int]]:
        return {completion.key: completion.token_ids for completion in self.done}

    @property
    def rate(self) -> float:
        return self.engine.counters.output_tokens / self.seconds


class Outcome(NamedTuple):
    """Of one contender in one round."""

    rate: float
    counters: EngineStats
    outputs: dict[Any, list[int]]


def run_round(names: Sequence[str], workload: Workload, model: str) -> list[Outcome]:
    field = [Contender(name, workload, model) for name in names]
    while running := [one for one in field if not one.engine.idle]:
        min(running, key=lambda one: one.progress).step()
    return [Outcome(one.rate, one.engine.counters, one.outputs) for one in field]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("contenders", nargs="+")
    parser.add_argument("--model", default=ModelConfig().name)
    parser.add_argument("--rounds", type=int, default=1, help="with new engines; every other is in reverse order")
    args = parser.parse_args()

    rounds = []
    for number in range(args.rounds):
        direction = -1 if number % 2 else 1
        rounds.append(run_round(args.contenders[::direction], WORKLOADS[args.workload], args.model)[::direction])
        gc.collect()  # the round's engines

    print(f"| `{args.workload}` | Tokens | Tokens a second | Against the first | Tokens per step | Same outputs |")
    print("|---" * 6 + "|")
    for index, name in enumerate(args.contenders):
        own = [outcomes[index] for outcomes in rounds]
        ratios = [outcomes[index].rate / outcomes[0].rate for outcomes in rounds]
        cells = [
            f"`{name}`",
            f"{own[0].counters.output_tokens}",
            f"{median(one.rate for one in own):.1f}",
            f"{median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})",
            f"{median(one.counters.output_tokens / one.counters.passes for one in own):.2f}",
            "yes" if all(one.outputs == rounds[0][0].outputs for one in own) else "no",
        ]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
