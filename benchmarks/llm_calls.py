"""`python -m benchmarks.llm_calls time|memory`: what an `LLM`'s calls cost, and whether its memory grows."""

from __future__ import annotations

import argparse
import random
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import psutil
import torch
from transformers import AutoModelForCausalLM

from pipeline.api import LLM
from pipeline.engine.model_runner import ModelRunner
from pipeline.model.model_config import ModelConfig

_TIMED_CALLS = 50
_TIMED_LOADS = 3
_CALLS_PER_LOAD = 100
_READINGS = 5


def _seconds(call: Callable[..., Any], *arguments: Any, **keywords: Any) -> float:
    began = time.perf_counter()
    call(*arguments, **keywords)
    return time.perf_counter() - began


def time_calls(name: str) -> None:
    real_wait, passes = ModelRunner.wait, []

    def wait(runner: ModelRunner, submitted: Any) -> Any:  # on a CPU the model's pass runs in it
        began = time.perf_counter()
        output = real_wait(runner, submitted)
        passes.append(time.perf_counter() - began)
        return output

    with LLM(name, keys={"engine.device": "cpu"}) as llm:
        beyond = []
        with patch.object(ModelRunner, "wait", wait):
            for number in range(_TIMED_CALLS):
                call_s = _seconds(llm.generate, [f"What comes after {number}?"], seed=number, max_tokens=1)
                beyond.append(call_s - passes[number])
        print("| A call for one token | ms |\n|---|--:|")
        print(f"| The model's step, median | {1000 * statistics.median(passes):.1f} |")
        print(f"| Beyond it: the first call | {1000 * beyond[0]:.1f} |")
        print(f"| The second | {1000 * beyond[1]:.1f} |")
        print(
            f"| Later ones: median, most | {1000 * statistics.median(beyond[2:]):.1f}, {1000 * max(beyond[2:]):.1f} |"
        )
        print("\n| `load_weights` from | Seconds, each time |\n|---|--:|")
        for dtype in (torch.float32, torch.bfloat16):
            weights = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).state_dict()
            loads = [_seconds(llm.load_weights, weights.items()) for _ in range(_TIMED_LOADS)]
            print(f"| {dtype} | {', '.join(f'{seconds:.2f}' for seconds in loads)} |")


def resident_bytes_by_call(llm: LLM, weights: dict[str, torch.Tensor], calls: int) -> list[int]:
    """After each of so many calls, all different, which take turns at generating and scoring."""
    draw, process, readings = random.Random(0), psutil.Process(), []
    for number in range(calls):
        prompt = f"{draw.getrandbits(32)} is"
        if number % 2:
            llm.score([(prompt, " odd"), (prompt, " even")])
        else:
            llm.generate([prompt], seed=number, max_tokens=2, temperature=draw.random(), logprobs=1)
        if number % _CALLS_PER_LOAD == _CALLS_PER_LOAD // 2:
            llm.load_weights(weights.items())
        readings.append(process.memory_info().rss)
    return readings


def watch_memory(name: str, calls: int) -> None:
    weights = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).state_dict()
    process = psutil.Process()
    before = process.memory_info().rss
    with LLM(name, keys={"engine.device": "cpu"}, progress=False) as llm:
        readings = resident_bytes_by_call(llm, weights, calls)
    stages = {"Before `LLM`": before}
    for done in range(calls // _READINGS, calls + 1, calls // _READINGS):
        stages[f"After {done:,} calls"] = readings[done - 1]
    stages["After `close`"] = process.memory_info().rss
    print("| | Resident, MiB |\n|---|--:|")
    for stage, size in stages.items():
        print(f"| {stage} | {size / 2**20:,.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["time", "memory"])
    parser.add_argument("--model", default=ModelConfig().name)
    parser.add_argument("--calls", type=int, default=1000, help="for memory")
    options = parser.parse_args()
    if options.measure == "time":
        time_calls(options.model)
    else:
        watch_memory(options.model, options.calls)


if __name__ == "__main__":
    main()
