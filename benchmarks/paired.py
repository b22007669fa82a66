"""Small differences between settings, on a machine whose speed drifts by more than they do.

    python -m benchmarks.paired chat none suffix 'none {"top_k": 50, "top_p": 0.9}'

A contender is a drafter, and may have a JSON object of its keys, sampling keys and `quantize`. Each has its own
engine in this process. They take single steps in turn, the least advanced first, so that all meet the same drift.
"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from benchmarks.measuring import open_model
from benchmarks.workloads import WORKLOADS, Workload
from pipeline.engine.build import load_engine
from pipeline.engine.engine_config import EngineConfig
from pipeline.engine.request import Completion, Request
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
        self.name, self.seconds = name, 0.0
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("contenders", nargs="+")
    parser.add_argument("--model", default=ModelConfig().name)
    args = parser.parse_args()

    field = [Contender(name, WORKLOADS[args.workload], args.model) for name in args.contenders]
    while running := [one for one in field if not one.engine.idle]:
        min(running, key=lambda one: one.progress).step()

    print(f"| `{args.workload}` | Tokens | Tokens a second | Against the first | Tokens per step | Same outputs |")
    print("|---" * 6 + "|")
    for one in field:
        counters, same = one.engine.counters, "yes" if one.outputs == field[0].outputs else "no"
        figures = f"{one.rate:.1f} | {one.rate / field[0].rate:.3f} | {counters.output_tokens / counters.passes:.2f}"
        print(f"| `{one.name}` | {counters.output_tokens} | {figures} | {same} |")


if __name__ == "__main__":
    main()
