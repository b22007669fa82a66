"""Times each kind of kernel inside a CPU's recorded pass."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pipeline.model.decoder import Decoder
from reprise_kernels.cpu.program import Count, Program, kernel
from reprise_kernels.cpu.simd import F32, I64, call
from reprise_kernels.interface import SamplerOutput, Step

_MONOTONIC = time.CLOCK_MONOTONIC
PRODUCTS = "Matrix products"
DELTA_NET = "Gated DeltaNet"
_NAMES = {"product": PRODUCTS, "delta_net": DELTA_NET, "attend": "Attention", "sample": "The sampler"}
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
    """Records the pass of a decoder that has run once again, with a reading of the clock around each kernel."""

    def __init__(self, decoder: Decoder) -> None:
        self.seconds: Counter[str] = Counter()
        self.rows = 0
        self._run, self._program = decoder.kernels.run, Program()
        programs = decoder.kernels._programs  # type: ignore[attr-defined]
        ((forward, plain),) = programs.items()
        self._names = [_NAMES.get(function.__name__, _OTHERS) for function, *_ in plain.recorded]
        self._stamps = np.zeros((len(self._names) + 1, 2), np.int64)
        for stamp, recorded in zip(self._stamps, [*plain.recorded, None], strict=True):
            self._program.add(_stamp, _Stamp(stamp), Count.TOKENS, 1 << 40)
            if recorded:
                self._program.add(*recorded)
        programs[forward] = self._program
        decoder.kernels.run = self._timed  # type: ignore[method-assign]

    def _timed(self, step: Step, forward: Callable[[], None]) -> SamplerOutput:
        sampler_output = self._run(step, forward)
        self.rows += len(step.tokens)
        for name, seconds in zip(self._names, (np.diff(self._stamps, axis=0) @ [1, 1e-9]).tolist(), strict=True):
            self.seconds[name] += seconds
        return sampler_output
