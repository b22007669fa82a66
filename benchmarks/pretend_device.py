"""A stand-in for a decoder on a GPU, so that the host's side of the engine can be measured without one."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np

from reprise_kernels.interface import SamplerOutput, Step

_SLEEP_MARGIN_S = 0.0003  # a sleep overshoots, so the last of a wait is a spin


class PretendDevice:
    """Runs its steps one after the other, each for `step_seconds(rows)`, while the host goes on.

    It strings together phrases from a small stock, so that a drafter has something to find.
    """

    def __init__(
        self, random: np.random.Generator, texts: int, length: int, step_seconds: Callable[[int], float], *, spin: bool
    ) -> None:
        """A wait that does not `spin` leaves the GIL to other threads, as a wait for CUDA does."""
        phrases = random.integers(100, 40_000, (3000, 4), np.int32)
        self._texts = phrases[random.zipf(1.3, (texts, length)) % len(phrases)].reshape(texts, -1)
        self._step_seconds, self._spin = step_seconds, spin
        self.first_began = self.free_at = 0.0
        self.busy_seconds = 0.0
        self.waited_seconds = 0.0  # by the host

    def submit(self, step: Step) -> Callable[[], SamplerOutput]:
        began, seconds = max(time.perf_counter(), self.free_at), self._step_seconds(len(step.tokens))
        self.first_began = self.first_began or began
        self.busy_seconds += seconds
        self.free_at = ends = began + seconds
        return lambda: self._wait(step, ends)

    def _wait(self, step: Step, ends: float) -> SamplerOutput:
        began = time.perf_counter()
        tokens = self._texts[step.sampling.seeds % len(self._texts), step.sampling.indices]
        unused = np.empty(0, np.float32)
        if not self._spin:
            time.sleep(max(ends - time.perf_counter() - _SLEEP_MARGIN_S, 0))
        while time.perf_counter() < ends:
            pass
        self.waited_seconds += time.perf_counter() - began
        return SamplerOutput(tokens, unused, tokens, unused)
