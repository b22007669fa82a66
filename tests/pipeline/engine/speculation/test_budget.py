"""The scheduler against simulated machines and drafters. No clock is read."""

import numpy as np
import pytest

from drafters.protocol import Drafts
from pipeline.engine.speculation.budget import DraftBudget, StepSize
from pipeline.engine.speculation.verification import AcceptedTokens

DEPTH = 8


def cpu(rows):
    return 0.0016 * max(rows, 7)


def gpu(rows):
    return 0.006 + 0.00002 * max(rows - 300, 0)


def simulate(machine, sequences, real, stated, drafter_seconds, steps=1200):
    """Tokens a second over those of plain decoding, and the share of steps that called the drafter."""
    budget, random = DraftBudget(), np.random.default_rng(0)
    load, depths = StepSize(sequences, sequences, 100 * sequences), np.arange(DEPTH, dtype=np.int32)
    tokens = seconds = calls = 0
    for _ in range(steps):
        drafts, floor = Drafts.empty(sequences, DEPTH), budget.floor(load)
        if floor is not None:
            drafts.tokens[:], drafts.parents[:], drafts.chances[:] = 1, depths - 1, stated ** (depths + 1)
            drafts.counts[:] = (drafts.chances >= floor).sum(1)
            offered, calls, seconds = drafts.counts.copy(), calls + 1, seconds + drafter_seconds
            budget.choose(load, drafts, 2000, drafter_seconds)
        right = (random.random((sequences, DEPTH + 1)) < real).cumprod(1).astype(np.int32)
        counts = (np.minimum(right.sum(1), drafts.counts) + 1).astype(np.int32)
        nodes = np.tile(np.arange(DEPTH + 1, dtype=np.int32), (sequences, 1))
        rows = sequences + int(drafts.counts.sum())
        took = machine(rows) * random.uniform(0.95, 1.05) * (20 if random.random() < 0.005 else 1)
        budget.costs.observe(rows, 0, load.cached, took)
        if floor is not None:
            budget.settle(offered, drafts, AcceptedTokens(counts, counts * 0, right, nodes, nodes))
        tokens, seconds = tokens + counts.sum(), seconds + machine(rows)
    return tokens / seconds / (sequences / machine(sequences)), calls / steps


def best_fixed_depth(machine, sequences, real, drafter_seconds):
    gains = np.cumsum(real ** np.arange(DEPTH + 1))
    costs = [machine(sequences * (1 + depth)) + drafter_seconds * (depth > 0) for depth in range(DEPTH + 1)]
    return (gains / costs).max() * machine(sequences)


@pytest.mark.parametrize(("machine", "sequences"), [(cpu, 1), (cpu, 3), (cpu, 80), (gpu, 1), (gpu, 32), (gpu, 256)])
@pytest.mark.parametrize(("real", "stated"), [(0.5, 0.5), (0.1, 0.95), (0.9, 0.6)])
def test_it_comes_near_the_best_depth_even_if_the_drafter_misjudges_itself(machine, sequences, real, stated):
    speedup, _ = simulate(machine, sequences, real, stated, 2e-5)
    assert speedup > max(0.98, 0.93 * best_fixed_depth(machine, sequences, real, 2e-5))


def test_a_drafter_that_cannot_pay_is_hardly_called():
    speedup, calls = simulate(cpu, 1, 0.2, 0.9, cpu(1))
    assert speedup > 0.98
    assert calls < 0.05


def test_a_slow_drafter_that_pays_is_always_called():
    speedup, calls = simulate(cpu, 1, 0.8, 0.8, cpu(1) / 2)
    assert speedup > 2.3
    assert calls > 0.99
