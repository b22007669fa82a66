import pytest

from pipeline.errors import JobError
from tests.support.engines import content, generate, make_engine, plainly, request
from tests.support.kv_invariants import check_block_manager

PROMPT = list(range(10, 51))


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("prompt", [PROMPT, PROMPT[:5], PROMPT[:33]])
def test_children_share_one_prefill(tiny_model, prompt, prefix_cache):
    requests = [request(prompt, seed, temperature=3, ignore_eos=True) for seed in range(8)]
    engine = make_engine(tiny_model, prefix_cache=prefix_cache)
    assert content(generate(engine, requests)) == plainly(tiny_model, requests)
    assert engine.counters.prefill_tokens == len(prompt) + 7  # each child brings the last token itself
    assert engine.counters.steps == 25


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_children_of_one_token_do_not_run_one_at_a_time(tiny_model, prefix_cache):
    engine = make_engine(tiny_model, prefix_cache=prefix_cache)
    generate(engine, [request(PROMPT[:25], seed, max_tokens=1) for seed in range(16)])
    assert engine.counters.steps == 2


@pytest.mark.parametrize(("prefix_cache", "reused"), [(True, 64), (False, 0)])
def test_a_later_turn_reuses_the_full_blocks_of_the_earlier_one(tiny_model, prefix_cache, reused):
    engine = make_engine(tiny_model, prefix_cache=prefix_cache)
    [first] = generate(engine, [request(PROMPT, max_tokens=30, ignore_eos=True)])
    second = request([*PROMPT, *first.token_ids, 7, 8, 9], 1)
    assert content(generate(engine, [second])) == plainly(tiny_model, [second])
    assert engine.counters.prefill_tokens == len(PROMPT) + len(second.prompt) - reused


def test_a_common_system_prompt_is_computed_once(tiny_model):
    engine = make_engine(tiny_model)
    generate(engine, [request([*PROMPT, 100 + seed, 7], seed, ignore_eos=True) for seed in range(6)])
    assert engine.counters.prefill_tokens == len(PROMPT) + 6 * 2


def test_children_take_turns_in_a_cache_too_small_for_all(tiny_model):
    requests = [request(PROMPT, seed, temperature=3, max_tokens=60, ignore_eos=True, logprobs=1) for seed in range(6)]
    engine = make_engine(tiny_model, kv_blocks=10)
    assert content(generate(engine, requests)) == plainly(tiny_model, requests)
    assert engine.counters.preemptions > 0


@pytest.mark.parametrize("blocks", [2, 3])
def test_a_sequence_that_outgrows_the_cache_stops_the_job(tiny_model, blocks):
    with pytest.raises(JobError, match=rf"holds {16 * blocks}\. Raise engine\.kv_cache_gb"):
        generate(make_engine(tiny_model, kv_blocks=blocks), [request(PROMPT, ignore_eos=True)])


def test_cancelling_frees_running_preempted_and_waiting_requests(tiny_model):
    requests = [request(PROMPT[seed:], seed, max_tokens=60, ignore_eos=True) for seed in range(6)]
    engine = make_engine(tiny_model, kv_blocks=12, max_sequences=4)
    for one in requests:
        engine.submit(one)
    while not engine.counters.preemptions:
        assert not engine.step()
    engine.cancel({0, 2, 3, 5})
    done = []
    while not engine.idle:
        done += engine.step()
        check_block_manager(engine.block_manager)
    assert content(done) == plainly(tiny_model, [requests[1], requests[4]])
    assert (engine.kv_use, engine.room) == (0, 4)
