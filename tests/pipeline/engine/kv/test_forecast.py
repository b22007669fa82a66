"""Admission by the KV blocks that sequences will need, on a symbolic model."""

import numpy as np
import pytest

from pipeline.engine.kv.block_manager import CacheShape
from tests.support.engines import content, generate, request
from tests.support.symbolic import symbolic_engine

FULL = CacheShape(blocks=100, block_size=16, windows=(0,), slots=0, step_tokens=256)


def run(model, requests, *, reserve_from, shape=FULL):
    engine = symbolic_engine(model, shape, max_sequences=16, context=2048, reserve_from=reserve_from)
    return content(generate(engine, requests)), engine.counters


def prompt(seed, length=20):
    return np.random.default_rng(seed).integers(5, 200, length).tolist()


def test_answers_of_a_known_length_are_never_computed_again(tiny_model):
    requests = [request(prompt(seed), seed, max_tokens=250, ignore_eos=True) for seed in range(12)]
    expected, eager = run(tiny_model, requests, reserve_from=None)
    found, reserving = run(tiny_model, requests, reserve_from=1)
    assert found == expected
    assert eager.prefill_tokens > 4 * 12 * 20
    assert (reserving.preemptions, reserving.prefill_tokens) == (0, 12 * 20)
    assert reserving.steps == 3 * 250  # five fit at once


def test_a_small_batch_reserves_nothing(tiny_model):
    requests = [request(prompt(seed), seed, max_tokens=250, ignore_eos=True) for seed in range(12)]
    assert run(tiny_model, requests, reserve_from=12) == run(tiny_model, requests, reserve_from=None)


def test_answers_that_end_by_chance_are_computed_again_less(tiny_model):
    requests = [request(prompt(seed), seed, max_tokens=900, stop_token_ids=[7], ignore_eos=True) for seed in range(40)]
    expected, eager = run(tiny_model, requests, reserve_from=None)
    found, reserving = run(tiny_model, requests, reserve_from=1)
    assert found == expected
    assert reserving.prefill_tokens - 40 * 20 < (eager.prefill_tokens - 40 * 20) / 3
    assert reserving.steps < 1.4 * eager.steps


def test_outputs_with_a_low_limit_do_not_make_the_others_look_short(tiny_model):
    def preemptions(limits):
        never = {"stop": ["never written"], "ignore_eos": True}
        requests = [request(prompt(seed), seed, max_tokens=limit, **never) for seed, limit in enumerate(limits)]
        return run(tiny_model, requests, reserve_from=1)[1].preemptions

    assert preemptions([250] + [8] * 200 + [250] * 12) <= preemptions([250] * 13)


def test_a_generous_limit_does_not_keep_short_answers_waiting(tiny_model):
    stops = list(range(5, 25))
    requests = [request(prompt(seed), seed, max_tokens=1500, stop_token_ids=stops) for seed in range(160)]
    shape = FULL._replace(blocks=300)  # for three answers of that limit
    steps = [run(tiny_model, requests, reserve_from=choice, shape=shape)[1].steps for choice in (1, None)]
    assert steps[0] < 1.1 * steps[1]


@pytest.mark.parametrize(
    ("shape", "prompts", "max_tokens"),
    [
        pytest.param(FULL, [prompt(0, 800)] * 8, 60, id="a shared prompt"),
        pytest.param(FULL._replace(windows=(40,)), [prompt(seed) for seed in range(8)], 300, id="a window"),
    ],
)
def test_blocks_that_are_shared_or_leave_a_window_are_not_reserved(tiny_model, shape, prompts, max_tokens):
    requests = [request(one, seed, max_tokens=max_tokens, ignore_eos=True) for seed, one in enumerate(prompts)]
    steps = [run(tiny_model, requests, reserve_from=choice, shape=shape)[1].steps for choice in (1, None)]
    assert steps[0] == steps[1]
