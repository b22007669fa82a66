"""The memory and CPU time of a process and its descendants, sampled from a thread."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Self

import psutil

_SAMPLE_S = 0.5
_SURVEY_S = 10.0


class Watch:
    """Memory is the sum of proportional set sizes (PSS), so a page that the processes share counts once.

    Reading a PSS walks the process's page tables, which would slow it. So that is done every _SURVEY_S, and in between
    the PSS is taken to grow as the resident size does. Where the system has no PSS, the resident size counts.
    """

    def __init__(self, pid: int) -> None:
        self.peak = 0
        self._root = psutil.Process(pid)
        self._shared: dict[psutil.Process, int] = {}  # resident size less PSS, at the last survey
        self._cpu: list[tuple[float, dict[int, float]]] = []
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._thread.join()
        self._survey()
        self._sample()

    def aside(self, began: float, ended: float) -> float | None:
        """CPU seconds between two Unix times, of all the processes but the busiest. None if that is too short."""
        samples = [(when, used) for when, used in self._cpu if began <= when <= ended]
        if len(samples) < 2:
            return None
        (first, before), (last, after) = samples[0], samples[-1]
        spent = sorted(after[pid] - before.get(pid, 0.0) for pid in after)
        return sum(spent[:-1]) * (ended - began) / (last - first)

    def _watch(self) -> None:
        surveyed = -_SURVEY_S
        while not self._over.wait(_SAMPLE_S):
            if time.monotonic() > surveyed + _SURVEY_S or not set(self._family()) <= set(self._shared):
                surveyed = time.monotonic()
                self._survey()
            self._sample()

    def _family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return [self._root, *self._root.children(recursive=True)]
        return []

    def _survey(self) -> None:
        self._shared = dict.fromkeys(self._family(), 0)
        for process in self._shared:
            with contextlib.suppress(psutil.Error):
                sizes = process.memory_full_info()
                self._shared[process] = sizes.rss - getattr(sizes, "pss", sizes.rss)

    def _sample(self) -> None:
        memory, used = 0, {}
        for process, shared in self._shared.items():
            with contextlib.suppress(psutil.Error):
                memory += max(process.memory_info().rss - shared, 0)
                used[process.pid] = sum(process.cpu_times()[:2])
        self.peak = max(self.peak, memory)
        self._cpu.append((time.time(), used))
