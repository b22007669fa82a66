"""One call's progress, shown as a job's is."""

from __future__ import annotations

import time
from dataclasses import asdict
from typing import TYPE_CHECKING

from pipeline.tracking.observer import Progress
from pipeline.tracking.progress import ProgressDisplay

if TYPE_CHECKING:
    from pipeline.engine.engine import Engine

_UPDATE_S = 0.5  # a call that is shorter shows nothing


class CallProgress:
    """It is given the engine each time and keeps none, as a traceback may keep it past `LLM.close`."""

    def __init__(self, engine: Engine, total: int) -> None:
        self._total = total
        self._display = ProgressDisplay()
        self._began = time.monotonic()
        self._updated_s = 0.0  # since it began
        self._earlier_counters = asdict(engine.counters)

    def update(self, engine: Engine, completions: int) -> None:
        seconds = time.monotonic() - self._began
        fills_the_bar = completions == self._total and self._updated_s > 0
        if seconds < self._updated_s + _UPDATE_S and not fills_the_bar:
            return
        self._updated_s = seconds
        counters = {name: count - self._earlier_counters[name] for name, count in asdict(engine.counters).items()}
        progress = Progress(
            seconds=seconds,
            completions=completions,
            earlier=0,
            total=self._total,
            counters=counters,
            workers={"local": counters},
            kv_use=engine.kv_use,
            replication={},
            lengths=[engine.output_lengths],
        )
        self._display.update(progress)

    def close(self) -> None:
        self._display.abort(stopped=False)
