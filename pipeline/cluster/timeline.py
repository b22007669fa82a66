"""How an attempt went: the workers' reports, summed for observers and sampled for `attempts/`."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pipeline.cluster.worker_messages import WorkerReport
from pipeline.tracking.observer import Progress

_MAX_POINTS = 256  # past this every other one is dropped, so a long job's timeline is as small as a short one's


class Timeline:
    def __init__(self, earlier: int, total: int) -> None:
        """`earlier` is how many of the `total` completions earlier attempts have made."""
        self._earlier, self._total = earlier, total
        self._began = self._began_unix = 0.0
        self._reports: Mapping[str, WorkerReport] = {}
        self._lost_workers = 0
        self._points: list[dict[str, Any]] = []
        self._spacing_s = 1.0

    @property
    def begun(self) -> bool:
        return bool(self._began_unix)

    def begin(self) -> None:
        self._began, self._began_unix = time.monotonic(), time.time()

    def record(
        self, done: int, reports: Mapping[str, WorkerReport], active: Sequence[str], lost_workers: int
    ) -> Progress:
        self._reports, self._lost_workers = reports, lost_workers
        progress = Progress(
            seconds=time.monotonic() - self._began,
            completions=done,
            earlier=self._earlier,
            total=self._total,
            counters=_sum(report.counters for report in reports.values()),
            workers={worker: reports[worker].counters for worker in active},
            kv_use=sum(reports[worker].kv_use for worker in active) / max(len(active), 1),
            replication=self.replication(),
            lengths=[lengths for worker in active if (lengths := reports[worker].lengths)],
        )
        if not self._points or progress.seconds >= self._points[-1]["seconds"] + self._spacing_s or done == self._total:
            tokens = {worker: counters.get("output_tokens", 0) for worker, counters in progress.workers.items()}
            self._points.append({"seconds": round(progress.seconds, 3), "completions": done, "output_tokens": tokens})
        if len(self._points) > _MAX_POINTS:
            self._points = self._points[::2]
            self._spacing_s *= 2
        return progress

    def replication(self) -> dict[str, float]:
        """Tokens that all workers sent, received and dropped, and the mean age of a packet when it was taken in."""
        counts = _sum(report.replication for report in self._reports.values())
        if not counts:
            return {}
        lag_s, packets = counts.pop("lag_s"), counts.pop("packets")
        return {**counts, "mean_lag_s": lag_s / max(packets, 1)}

    def as_json(self) -> dict[str, Any]:
        workers = {
            worker: {"host": report.info.host, "kernels": report.info.description, **report.counters}
            for worker, report in self._reports.items()
            if report.info
        }
        return {
            "started": self._began_unix,
            "workers": workers,
            "lost_workers": self._lost_workers,
            "replication": self.replication(),
            "timeline": self._points,
        }


def _sum(counts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    total: Counter[str] = Counter()
    for entry in counts:
        total.update(entry)
    return dict(total)
