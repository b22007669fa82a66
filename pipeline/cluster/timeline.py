"""How an attempt went: the workers' reports, summed for observers and sampled for `attempts/`."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pipeline.cluster.worker_messages import WorkerReport
from pipeline.tracking.observer import Progress

_MOST_POINTS = 256  # past this every other one is dropped, so a long job's history is as small as a short one's


class Timeline:
    def __init__(self, earlier: int, total: int) -> None:
        self._earlier, self._total = earlier, total
        self._began = self._began_unix = 0.0
        self._reports: Mapping[str, WorkerReport] = {}
        self._losses = 0
        self._points: list[dict[str, Any]] = []
        self._spacing_s = 1.0

    @property
    def begun(self) -> bool:
        return bool(self._began_unix)

    def begin(self) -> None:
        self._began, self._began_unix = time.monotonic(), time.time()

    def record(self, done: int, reports: Mapping[str, WorkerReport], working: Sequence[str], losses: int) -> Progress:
        self._reports, self._losses = reports, losses
        progress = Progress(
            seconds=time.monotonic() - self._began,
            completions=done,
            earlier=self._earlier,
            total=self._total,
            counters=_sum(report.counters for report in reports.values()),
            workers={worker: reports[worker].counters for worker in working},
            kv_use=sum(reports[worker].kv_use for worker in working) / max(len(working), 1),
            replication=self.replication(),
        )
        if not self._points or progress.seconds >= self._points[-1]["seconds"] + self._spacing_s or done == self._total:
            tokens = {worker: counters.get("output_tokens", 0) for worker, counters in progress.workers.items()}
            self._points.append({"seconds": round(progress.seconds, 3), "completions": done, "output_tokens": tokens})
        if len(self._points) > _MOST_POINTS:
            self._points = self._points[::2]
            self._spacing_s *= 2
        return progress

    def replication(self) -> dict[str, float]:
        """Tokens that all workers sent, received and dropped, and the mean age of a packet when it was taken in."""
        counts = _sum(report.replication for report in self._reports.values())
        if not counts:
            return {}
        tokens = {f"{name}_tokens": int(counts[name]) for name in ("sent", "received", "dropped", "snapshot")}
        return {**tokens, "mean_lag_s": counts["lag_s"] / max(counts["packets"], 1)}

    def as_json(self) -> dict[str, Any]:
        workers = {
            worker: {"host": report.identity.host, "kernels": report.identity.description, **report.counters}
            for worker, report in self._reports.items()
            if report.identity
        }
        return {
            "started": self._began_unix,
            "workers": workers,
            "lost_workers": self._losses,
            "replication": self.replication(),
            "timeline": self._points,
        }


def _sum(figures: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    total: Counter[str] = Counter()
    for entry in figures:
        total.update(entry)
    return dict(total)
