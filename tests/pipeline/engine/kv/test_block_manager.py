import numpy as np
import pytest

from pipeline.engine.engine import Overlap
from pipeline.engine.kv.block_manager import CacheShape
from pipeline.errors import JobError
from pipeline.model.cache_layout import lay_out
from pipeline.model.layers.layer import KVState
from reprise_kernels.interface import Heads
from tests.support.engines import Oracle, generate, request
from tests.support.kv_invariants import check_block_manager
from tests.support.symbolic import continuation, symbolic_engine

PROMPT = list(range(10, 111))
WINDOW = CacheShape(blocks=200, block_size=16, windows=(0, 20), slots=0, step_tokens=256)
ONLY_WINDOW = WINDOW._replace(windows=(20,))
RECURRENT = WINDOW._replace(windows=(0,), slots=24)
ALL = WINDOW._replace(windows=(7, 0, 40), slots=24)
KINDS = {"window": WINDOW, "only-window": ONLY_WINDOW, "recurrent": RECURRENT, "all": ALL}
each_kind = pytest.mark.parametrize("shape", KINDS.values(), ids=KINDS)


def ask(prompt, seed=0, max_tokens=30):
    return request(prompt, seed, max_tokens=max_tokens, ignore_eos=True)


def prefilled(engine, requests):
    """How many prompt tokens it computes for them. Their outputs must be right."""
    before = engine.counters.prefill_tokens
    for one, completion in zip(requests, generate(engine, requests), strict=True):
        assert completion.token_ids == continuation(one.prompt, one.seed, one.params.max_tokens)
    return engine.counters.prefill_tokens - before


def random_chats(random, count):
    """Children, common prefixes, later turns, and later turns that leave out the end of the prompt."""
    requests = []
    for seed in range(count):
        earlier = requests[random.integers(max(seed - 4, 0), seed)] if seed else ask([5])
        prompt, fresh = list(earlier.prompt), random.integers(5, 9, random.integers(1, 50)).tolist()
        answered = prompt + continuation(prompt, earlier.seed, earlier.params.max_tokens)
        choices = [fresh, prompt, prompt[: random.integers(100)] + fresh, answered + fresh[:3], prompt[:-4] + fresh]
        requests.append(ask(choices[random.integers(5)][:130], seed, int(random.integers(1, 90))))
    return requests


def check_random_chats(model, shape, seed, overlap):
    random = np.random.default_rng(seed)
    requests = random_chats(random, 10)
    expected = {one.seed: continuation(one.prompt, one.seed, one.params.max_tokens) for one in requests}
    least = sum(-(-window // 16) + 1 if window else 14 for window in shape.windows)
    shape = shape._replace(
        blocks=int(least * random.choice([1, 1.2, 2, 10])),
        slots=shape.slots and int(random.choice([2, 4, 8, 24])),
        step_tokens=int(random.choice([9, 40, 256])),
    )
    drafter = shape if seed % 3 == 0 else Oracle(expected, random)
    max_draft = int(random.choice([3, 30]))
    engine = symbolic_engine(
        model,
        shape,
        drafter,
        prefix_cache=seed % 4 > 0,
        max_draft=max_draft,
        overlap=overlap,
        reserve_from=1 if seed == 4 else None,
    )
    found = {}
    while requests or not engine.idle:
        for _ in range(min(random.choice([0, 0, 1, 6]), len(requests))):
            engine.submit(requests.pop(0), urgent=random.random() < 0.3)
        found |= {completion.key: completion.token_ids for completion in engine.step()}
        check_block_manager(engine.block_manager)
        if drafter is shape:
            check_block_manager(engine.drafter._model._block_manager)
    assert found == expected
    assert engine.drafter is not None
    return engine.counters


@each_kind
@pytest.mark.parametrize("overlap", [None, Overlap(split_from=2)], ids=["plain", "half-batches"])
def test_every_read_finds_the_right_state_under_random_chats_drafts_and_memory(tiny_model, shape, overlap):
    counters = [check_random_chats(tiny_model, shape, seed, overlap) for seed in range(5)]
    assert any(one.preemptions for one in counters)
    assert sum(0 < one.accepted_tokens < one.draft_tokens for one in counters) >= 4


@each_kind
@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("length", [5, 96, 97, 100])
def test_children_share_one_prefill(tiny_model, shape, prefix_cache, length):
    engine = symbolic_engine(tiny_model, shape, prefix_cache=prefix_cache)
    assert prefilled(engine, [ask(PROMPT[:length], seed, 3) for seed in range(6)]) == length + 5
    assert engine.counters.steps == 4


@each_kind
def test_a_later_turn_goes_on_from_the_end_of_the_earlier_one(tiny_model, shape):
    engine = symbolic_engine(tiny_model, shape, Oracle({0: continuation(PROMPT, 0, 30)}))
    prefilled(engine, [ask(PROMPT)])
    second = [*PROMPT, *continuation(PROMPT, 0, 30), 7, 8, 9]
    assert prefilled(engine, [ask(second, 1)]) == len(second) - (130 if shape.slots else 128)


@each_kind
def test_a_later_turn_whose_template_rewrites_the_end_of_the_prompt_keeps_most_of_it(tiny_model, shape):
    engine = symbolic_engine(tiny_model, shape)
    prefilled(engine, [ask(PROMPT[:98], max_tokens=90)])
    assert prefilled(engine, [ask([*PROMPT[:94], *[7] * 40], 1)]) == 134 - 80


@each_kind
def test_a_common_system_prompt_is_computed_once(tiny_model, shape):
    engine = symbolic_engine(tiny_model, shape)
    for seeds, once in ((range(4), 64), (range(4, 8), 0)):
        assert prefilled(engine, [ask([*PROMPT[:70], *[seed + 200] * 90], seed) for seed in seeds]) == once + 4 * 96


def test_a_recurrence_takes_a_snapshot_where_a_second_prompt_left_the_first(tiny_model):
    engine = symbolic_engine(tiny_model, RECURRENT)
    counts = [prefilled(engine, [ask([*PROMPT[:70], *[seed + 200] * 90], seed)]) for seed in range(3)]
    assert counts == [160, 160, 96]


def test_a_recurrence_runs_as_many_sequences_as_its_slots_allow(tiny_model):
    engine = symbolic_engine(tiny_model, RECURRENT._replace(slots=8), max_sequences=12)
    for seed in range(12):
        engine.submit(ask([5 + seed, 6], seed))
    engine.step()
    assert engine.block_manager.is_running(np.arange(12)).sum() == engine.block_manager.max_running == 7


def test_a_snapshot_may_fall_on_the_token_that_a_draft_follows(tiny_model):
    output = continuation(PROMPT[:31], 0, 30)
    engine = symbolic_engine(tiny_model, RECURRENT, Oracle({0: output}))
    engine.submit(ask(PROMPT[:31]))
    engine.step()
    engine.submit(ask([*PROMPT[:31], output[0], 7], 1))
    done = []
    while not engine.idle:
        done += engine.step()
    assert (done[0].token_ids, engine.counters.prefill_tokens) == (output, 31 + 1)


@each_kind
def test_a_draft_model_is_rewound_to_the_accepted_tokens(tiny_model, shape):
    engine = symbolic_engine(tiny_model, shape, shape, max_draft=30)
    prefilled(engine, [ask(PROMPT, max_tokens=72)])
    assert engine.counters.steps <= 2 + 72 // 7  # it is wrong at every seventh position, and nowhere else


def test_gpt_oss_at_8000_tokens_holds_at_most_55_percent_of_what_full_layers_would(tiny_model):
    heads = Heads(64, 8, 64)
    layout, full = lay_out([KVState(heads, 128), KVState(heads, 0)] * 12), lay_out([KVState(heads, 0)] * 24)
    shape = CacheShape(1000, 16, layout.windows, 0, step_tokens=512)
    engine = symbolic_engine(tiny_model, shape, max_sequences=1, context=8192)
    run, held = engine.decoder.run, []

    def measured(step):
        held.append((shape.blocks - engine.block_manager.pool.free) * 16 * layout.token_bytes)
        return run(step)

    engine.decoder.run = measured
    prefilled(engine, [ask([7] * 7990, max_tokens=10)])
    assert round(max(held) / (8000 * full.token_bytes), 3) == 0.54  # with a chunk of the prefill
    assert round(held[-1] / (8000 * full.token_bytes), 3) == 0.509


def test_what_windows_free_lets_a_longer_sequence_fit_and_the_next_says_by_how_much_it_does_not(tiny_model):
    engine = symbolic_engine(tiny_model, WINDOW._replace(blocks=20))
    prefilled(engine, [ask([7] * 243)])
    with pytest.raises(JobError, match=r"400 tokens .* which holds 272\. Raise engine\.kv_cache_gb by 40% or more"):
        prefilled(engine, [ask([7] * 400)])
