"""Progress on stderr: a bar on a terminal or in a notebook, and a plain line now and then anywhere else."""

from __future__ import annotations

import logging
import sys
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from pipeline.tracking.observer import Observer, Progress
from pipeline.tracking.time_left import TimeLeft

log = logging.getLogger(__name__)

_FIRST_LINE_S = 5.0
_LINE_S = 30.0


def can_draw_bar() -> bool:
    """A notebook's stderr is no terminal, but draws one."""
    return sys.stderr.isatty() or "ipykernel" in sys.modules


class ProgressDisplay(Observer):
    def __init__(self) -> None:
        self._time_left = TimeLeft()
        self._bar: tqdm[Any] | None = None
        self._line_due = _FIRST_LINE_S

    def update(self, progress: Progress) -> None:
        state = f"{progress.counters.get('output_tokens', 0) / max(progress.seconds, 1e-3):,.0f} tokens/s"
        if (left := self._time_left.estimate(progress)) is not None:
            state += f", {tqdm.format_interval(left)} left"
        if can_draw_bar():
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
