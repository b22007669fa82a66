import numpy as np
import pytest

from pipeline.tracking.observer import Progress
from pipeline.tracking.progress import EtaEstimator


@pytest.mark.parametrize(("total", "batch"), [(160, 80), (1000, 128), (60, 1)])
def test_the_time_left_is_never_far_too_high_though_few_completions_finish_early(total, batch):
    """A second for each token."""
    waiting = np.random.default_rng(0).lognormal(5.6, 0.6, total).clip(8, 256).astype(int).tolist()
    clock, running, counters, done, whole, ratios = EtaEstimator(), [], {"steps": 0, "passes": 0}, 0, sum(waiting), []
    while counters["passes"] < 0.7 * whole:
        running += [waiting.pop() for _ in range(min(batch - len(running), len(waiting)))]
        counters = {"steps": counters["steps"] + 1, "passes": counters["passes"] + len(running)}
        done, running = done + running.count(1), [left - 1 for left in running if left > 1]
        left = clock.left(Progress(counters["passes"], 7 + done, 7, 7 + total, counters, {"a": counters}, 0, {}))
        ratios += [] if left is None else [left / (whole - counters["passes"])]
    assert 0.4 < min(ratios) <= max(ratios) < 1.5
