"""The cost model against simulated machines. No clock is read."""

import numpy as np
import pytest

from pipeline.engine.speculation.step_cost import _KNOTS, StepCostModel, StepSize


def machine(size):
    """Rows are free up to the eighth, and the output head is a fifth of a row's cost."""
    return 0.01 + 0.001 * max(size.rows - 8, 0) - 0.0002 * (size.rows - size.sampled) + 2e-6 * size.cached


def fitted(slowdown_of_step, steps=800):
    model, random = StepCostModel(), np.random.default_rng(0)
    for step in range(steps):
        rows = int(2 ** random.uniform(0, 8))
        size = StepSize(rows, int(random.integers(1, rows + 1)), int(random.integers(10_000)))
        model.observe(size, machine(size) * random.uniform(0.97, 1.03) * slowdown_of_step(step))
    return model


@pytest.mark.parametrize(
    ("slowdown_of_step", "steps", "slowdown"),
    [
        (lambda step: 1, 800, 1),
        (lambda step: 8 if step % 50 == 49 else 1, 800, 1),
        (lambda step: 2 if step > 200 else 1, 4000, 2),
    ],
    ids=["steady", "pauses are ignored", "a lasting slowdown is learned"],
)
def test_it_finds_the_cost_of_rows_and_of_cached_tokens(slowdown_of_step, steps, slowdown):
    model, rows = fitted(slowdown_of_step, steps), [1, 4, 8, 16, 64, 200]
    expected = [slowdown * machine(StepSize(count, count, 0)) for count in rows]
    assert np.interp(rows, _KNOTS, model.curve) == pytest.approx(expected, rel=0.05)
    assert model.seconds_per_cached_token == pytest.approx(slowdown * 2e-6, rel=0.05)


def test_a_machine_that_slows_while_the_batch_shrinks_does_not_make_rows_look_cheap():
    model, random = StepCostModel(), np.random.default_rng(0)
    for step in range(256):
        rows = 80 - step // 8 + int(random.integers(8))
        size = StepSize(rows, rows, 0)
        model.observe(size, machine(size) * (1 + 0.3 * step / 256))
    small, large = np.interp([50, 80], _KNOTS, model.curve)
    assert large / small == pytest.approx(machine(StepSize(80, 80, 0)) / machine(StepSize(50, 50, 0)), rel=0.08)


@pytest.mark.parametrize("seed", range(10))
def test_any_timings_give_a_curve_that_is_positive_and_never_falls(seed):
    model, random = StepCostModel(), np.random.default_rng(seed)
    for _ in range(100):
        rows = int(2 ** random.uniform(0, 17))
        size = StepSize(rows, int(random.integers(rows + 1)), int(2 ** random.uniform(0, 24)))
        model.observe(size, random.choice([0, 10 ** random.uniform(-6, 3)], p=[0.02, 0.98]))
        assert model.curve[0] > 0
        assert (np.diff(model.curve) >= 0).all()
        assert model.seconds_per_cached_token >= 0
