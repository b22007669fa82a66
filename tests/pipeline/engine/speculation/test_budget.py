"""The budget against simulated machines and drafters. No clock is read."""

import numpy as np
import pytest

from drafters.protocol import Drafts
from pipeline.engine.speculation.budget import DraftBudget
from pipeline.engine.speculation.step_cost import StepSize
from pipeline.engine.speculation.verification import AcceptedTokens

DEPTH = 8


def cpu(rows):
    return 0.0016 * max(rows, 7)


def gpu(rows):
    return 0.006 + 0.00002 * max(rows - 300, 0)


def simulate(machine, sequences, real, stated, drafter_seconds, steps=1200, prefills=0):
    """Tokens a second over those of plain decoding, and the share of steps that called the drafter."""
    budget, random = DraftBudget(), np.random.default_rng(0)
    size, depths = StepSize(sequences, sequences, 100 * sequences), np.arange(DEPTH, dtype=np.int32)
    for _ in range(prefills):
        budget.observe(StepSize(512, 1, 0), None, np.zeros(1, np.int32), None, machine(512))
    tokens = seconds = calls = 0
    for _ in range(steps):
        drafts, min_prob = Drafts.empty(sequences, DEPTH), budget.min_prob(size)
        verified = drafts.counts
        if min_prob is not None:
            drafts.tokens[:], drafts.parents[:], drafts.probs[:] = 1, depths - 1, stated ** (depths + 1)
            drafts.counts[:] = (drafts.probs >= min_prob).sum(1)
            calls, seconds = calls + 1, seconds + drafter_seconds
            verified = budget.choose(size, drafts, 2000, drafter_seconds)
        right = (random.random((sequences, DEPTH + 1)) < real).cumprod(1).astype(np.int32)
        counts = (np.minimum(right.sum(1), verified) + 1).astype(np.int32)
        nodes = np.tile(np.arange(DEPTH + 1, dtype=np.int32), (sequences, 1))
        rows = sequences + int(verified.sum())
        took = machine(rows) * random.uniform(0.95, 1.05) * (20 if random.random() < 0.005 else 1)
        accepted = AcceptedTokens(counts, counts * 0, right, nodes, nodes)
        budget.observe(size, None if min_prob is None else drafts, verified, accepted, took)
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


def test_after_many_prefills_of_one_size_rows_are_not_taken_to_be_free():
    speedup, _ = simulate(cpu, 32, 0.5, 0.5, 2e-5, steps=128, prefills=48)
    assert speedup > 0.99


def test_a_drafter_that_cannot_pay_is_hardly_called():
    speedup, calls = simulate(cpu, 1, 0.2, 0.9, cpu(1))
    assert speedup > 0.98
    assert calls < 0.05


def test_a_slow_drafter_that_pays_is_always_called():
    speedup, calls = simulate(cpu, 1, 0.8, 0.8, cpu(1) / 2)
    assert speedup > 2.3
    assert calls > 0.99


def test_a_drafter_in_debt_is_tried_again_when_the_batch_has_halved():
    budget, nothing = DraftBudget(), np.zeros(8, np.int32)
    for rows in (4, 8):
        budget.observe(StepSize(rows, rows, 0), None, nothing, None, cpu(rows))
    assert budget.min_prob(StepSize(8, 8, 0)) is not None
    budget.choose(StepSize(8, 8, 0), Drafts.empty(8, DEPTH), 100, drafter_seconds=1000 * cpu(8))
    called = [budget.min_prob(StepSize(batch, batch, 0)) is not None for batch in (8, 6, 5, 4)]
    assert called == [False, False, False, True]


def test_the_likeliest_tokens_of_the_whole_batch_get_the_rows():
    budget, size, drafts = DraftBudget(), StepSize(3, 3, 0), Drafts.empty(3, 3)
    budget.observe(size, None, drafts.counts, None, gpu(3))
    drafts.counts[:], drafts.probs[:] = 3, [[0.5, 0.2, 0.1], [0.9, 0.8, 0.7], [0.6, 0.4, 0.3]]
    budget.min_prob(size)
    assert budget.choose(size, drafts, 6, 0.0).tolist() == [1, 3, 2]
    assert drafts.counts.tolist() == [3, 3, 3]


@pytest.mark.parametrize(("max_rows", "crowded"), [(12, False), (3, True)])
def test_the_drafter_is_not_asked_for_tokens_that_would_find_no_row(max_rows, crowded):
    budget, size, drafts = DraftBudget(), StepSize(3, 3, 0), Drafts.empty(3, 4)
    for rows in [3, 15] * 20:
        budget.observe(StepSize(rows, rows, 0), None, drafts.counts, None, gpu(rows))
    drafts.counts[:], drafts.probs[:] = 4, [0.9, 0.6, 0.3, 0.2]
    for _ in range(50):
        min_prob = budget.min_prob(size)
        budget.choose(size, drafts, max_rows, 0.0)
    assert 0.3 < min_prob < 0.6 if crowded else min_prob < 0.2
