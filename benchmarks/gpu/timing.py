"""Timing work on the device, and reporting it against a target."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from reprise_kernels.gpu.device import Gpu

Call = Callable[[], Any]


def seconds_per_call(gpu: Gpu, calls: Sequence[Call], repeats: int) -> float:
    """The median over `repeats` timings. The calls are replayed as a graph, so that no launch is paid for."""
    rounds = -(-repeats // len(calls))
    replays = max(repeats // 2, 1)

    def launches() -> None:
        for call in [*calls] * rounds:
            call()

    replay, times = gpu.capture(launches), []
    for _ in range(repeats):
        began = time.perf_counter()
        for _ in range(replays):
            replay()
        gpu.wait()
        times.append(time.perf_counter() - began)
    return statistics.median(times) / (replays * rounds * len(calls))


def print_target(what: str, found: float, wanted: float, form: str) -> None:
    print(f"{what}: {found:{form}} against a target of {wanted:{form}}, {'met' if found >= wanted else 'MISSED'}")
