"""Progress on stderr: a bar on a terminal, and a plain line now and then anywhere else."""

from __future__ import annotations

import logging
import sys
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from pipeline.tracking.observer import Observer, Progress

log = logging.getLogger(__name__)

_FIRST_LINE_S = 5.0
_LINE_S = 30.0


class EtaEstimator:
    """Estimates the time left, with each completion in flight counted as half done."""

    def __init__(self) -> None:
        self._steps = self._passes = 0
        self._in_flight = 0.0

    def left(self, progress: Progress) -> float | None:
        """None until half a batch has finished: the first to finish are the shortest, and say little of the rest."""
        steps, passes = progress.counters.get("steps", 0), progress.counters.get("passes", 0)
        if steps > self._steps:
            self._in_flight = (passes - self._passes) / (steps - self._steps) * len(progress.workers)
            self._steps, self._passes = steps, passes
        finished, waiting = progress.completions - progress.earlier, progress.total - progress.completions
        begun = min(self._in_flight, waiting) / 2
        if not finished or finished < begun:
            return None
        return progress.seconds * (waiting - begun) / (finished + begun)


class ProgressDisplay(Observer):
    def __init__(self) -> None:
        self._eta = EtaEstimator()
        self._bar: tqdm[Any] | None = None
        self._line_due = _FIRST_LINE_S

    def update(self, progress: Progress) -> None:
        state = f"{progress.counters.get('output_tokens', 0) / max(progress.seconds, 1e-3):,.0f} tokens/s"
        if (left := self._eta.left(progress)) is not None:
            state += f", {tqdm.format_interval(left)} left"
        if sys.stderr.isatty():
            if self._bar is None:
                self._bar = tqdm(total=progress.total, bar_format="{percentage:3.0f}%|{bar}| {n:,}/{total:,}{postfix}")
            self._bar.n = progress.completions
            self._bar.set_postfix_str(state)
        elif progress.seconds >= self._line_due:
            self._line_due = progress.seconds + _LINE_S
            log.info("%s of %s completions, %s", f"{progress.completions:,}", f"{progress.total:,}", state)

    def finish(self, fingerprint: str, summary: Mapping[str, Any]) -> None:
        self.abort(stopped=False)

    def abort(self, *, stopped: bool) -> None:
        if self._bar is not None:
            self._bar.close()
