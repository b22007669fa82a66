"""Where a workload's time goes on a CPU, by kernel: `python -m benchmarks.breakdown WORKLOAD [--model NAME]`."""

from __future__ import annotations

import argparse
import time
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from benchmarks.paired import Contender
from benchmarks.workloads import WORKLOADS
from pipeline.model.checkpoint import resolve
from pipeline.model.config import ModelConfig
from pipeline.model.decoder import Decoder
from pipeline.model.tokenizer import load_tokenizer
from reprise_kernels.cpu.program import Count, Program, kernel
from reprise_kernels.cpu.simd import F32, I64, call
from reprise_kernels.interface import Picks, Step

_MONOTONIC = time.CLOCK_MONOTONIC
_NAMES = {"product": "Matrix products", "attend": "Attention", "sample": "The sampler"}
_OTHERS = "Norms, rotation, KV writes"


class _Stamp(NamedTuple):
    time: I64  # seconds and nanoseconds


@intrinsic
def _read_clock(typing: Any, out: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return call(builder, "clock_gettime", ir.IntType(32), ir.IntType(32)(_MONOTONIC), values[0])

    return types.int32(out), lower


@kernel(_Stamp)
def _stamp(arguments: Any, view: Any, task: int, scratch: F32) -> None:
    _read_clock(arguments[0].time)


class Stopwatch:
    """Records a decoder's pass again, with a reading of the clock before each kernel and after the last."""

    def __init__(self, decoder: Decoder) -> None:
        self.seconds: Counter[str] = Counter()
        self.rows = 0
        self._run, self._program = decoder.run, Program()
        programs = decoder.kernels._programs  # type: ignore[attr-defined]
        ((forward, plain),) = programs.items()
        self._names = [_NAMES.get(function.__name__, _OTHERS) for function, *_ in plain.recorded]
        self._stamps = np.zeros((len(self._names) + 1, 2), np.int64)
        for stamp, recorded in zip(self._stamps, [*plain.recorded, None], strict=True):
            self._program.add(_stamp, _Stamp(stamp), Count.TOKENS, 1 << 40)
            if recorded:
                self._program.add(*recorded)
        programs[forward] = self._program
        decoder.run = self._timed  # type: ignore[method-assign]

    def _timed(self, step: Step) -> Picks:
        picks = self._run(step)
        self.rows += len(step.tokens)
        for name, seconds in zip(self._names, (np.diff(self._stamps, axis=0) @ [1, 1e-9]).tolist(), strict=True):
            self.seconds[name] += seconds
        return picks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--model", default=ModelConfig().name)
    parser.add_argument("--drafter", default="suffix")
    args = parser.parse_args()

    checkpoint = resolve(ModelConfig(args.model))
    one = Contender(args.drafter, WORKLOADS[args.workload], checkpoint, load_tokenizer(checkpoint.folder))
    watch, steps = Stopwatch(one.engine._runner.decoder), 0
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
