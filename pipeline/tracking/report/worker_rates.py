"""Each worker's tokens a second over the run, with its attempts laid end to end."""

from __future__ import annotations

from collections import defaultdict
from itertools import accumulate

import numpy as np

from pipeline.data.store.folder import RunFolder

_MAX_BINS = 120
_SHORTEST_BIN_S = 2.0  # workers report once a second, so shorter bins would show the reports and not the work


class WorkerRates:
    """It counts all that the workers generated, also what was lost with one or made twice."""

    def __init__(self, folder: RunFolder) -> None:
        spans = [attempt["timeline"][-1]["seconds"] if attempt["timeline"] else 0 for attempt in folder.read_attempts()]
        *starts, seconds = accumulate(spans, initial=0.0)
        self.resumes = sorted(set(starts) - {0})
        self.lost_workers = 0
        self.hosts: dict[str, str] = {}  # by worker, in its last attempt
        bins = min(max(int(seconds / _SHORTEST_BIN_S), 1), _MAX_BINS)
        self.edges = edges = np.linspace(0, max(seconds, 1e-3), bins + 1)  # of the bins, in seconds
        self.rates: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(bins))  # by worker
        for start, attempt in zip(starts, folder.read_attempts(), strict=False):  # a running job adds to them
            self.lost_workers += attempt["lost_workers"]
            self.hosts |= {worker: about["host"] for worker, about in attempt["workers"].items()}
            totals: dict[str, list[tuple[float, int]]] = {}  # by worker: each time, with its tokens until then
            previous = 0.0
            for point in attempt["timeline"]:
                for worker, tokens in point["output_tokens"].items():
                    totals.setdefault(worker, [(previous, 0)]).append((point["seconds"], tokens))
                previous = point["seconds"]
            for worker, points in totals.items():
                times, tokens = np.array(points).T
                self.rates[worker] += np.diff(np.interp(edges - start, times, tokens, left=0)) / np.diff(edges)
