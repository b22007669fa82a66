from dataclasses import replace

import numpy as np
import pytest

from pipeline.checking.teacher_forcing import TeacherForcer
from pipeline.engine.sampling.compiled_params import ParamsCompiler
from tests.support.engines import content, make_engine, opened, plainly, request
from tests.support.kv_invariants import check_block_manager
from tests.support.schedules import random_requests
from tests.support.tiny import END, VOCABULARY


def force(model, requests, scripts, **engine):
    checkpoint, tokenizer = opened(model)
    forcer = TeacherForcer(make_engine(model, **engine), ParamsCompiler(checkpoint, tokenizer), tokenizer)
    for one, tokens in zip(requests, scripts, strict=True):
        forcer.submit(one, tokens)
    done = {}
    while not forcer.engine.idle:
        done |= {one.completion.key: one for one in forcer.step()}
        check_block_manager(forcer.engine.block_manager)
    assert forcer.engine.drafter is not None
    return [done[one.key] for one in requests], forcer.engine.counters


@pytest.mark.parametrize("engine", [{}, {"kv_blocks": 14, "max_step_tokens": 23}], ids=["roomy", "cramped"])
def test_under_any_settings_true_tokens_give_the_plain_completion_and_a_changed_one_is_the_first_mismatch(
    tiny_model, engine
):
    random = np.random.default_rng(len(engine))
    requests = random_requests(random, 80, 90, 60)
    plain = plainly(tiny_model, requests)
    forced, _ = force(tiny_model, requests, [one.token_ids for one in plain], **engine)
    assert content(one.completion for one in forced) == plain
    assert not any(one.mismatches for one in forced)

    requests, plain = zip(*(pair for pair in zip(requests, plain, strict=True) if pair[1].token_ids), strict=True)
    places, scripts = [int(random.integers(len(one.token_ids))) for one in plain], [[*one.token_ids] for one in plain]
    for place, script in zip(places, scripts, strict=True):
        script[place] = (script[place] + int(random.integers(1, VOCABULARY))) % VOCABULARY
    forced, _ = force(tiny_model, requests, scripts, **engine)
    assert [one.mismatches[0][:2] for one in forced] == [
        (place, one.token_ids[place]) for place, one in zip(places, plain, strict=True)
    ]
    assert all(one.mismatches[0].margin > 0 for one in forced)


def test_given_tokens_cost_a_few_steps_and_not_one_each(tiny_model):
    requests = [request([7, 8], 1, max_tokens=300, ignore_eos=True)]
    _, counters = force(tiny_model, requests, [plainly(tiny_model, requests)[0].token_ids])
    assert (counters.output_tokens, counters.steps) == (300, 6)


def test_after_a_mismatch_it_goes_on_from_the_given_token_and_scores_that_one(tiny_model):
    greedy = request([7, 8, 9], temperature=0, max_tokens=1, logprobs=5, logit_bias={END: -100})
    (best, best_logprob), _, (third, third_logprob), *_ = plainly(tiny_model, [greedy])[0].top_logprobs[0]
    rest = plainly(tiny_model, [request([7, 8, 9, third], temperature=0, max_tokens=9, ignore_eos=True)])[0].token_ids
    longer = replace(greedy, params=greedy.params.updated({"max_tokens": 10}))
    ((completion, mismatches),), _ = force(tiny_model, [longer], [[third, *rest]])
    assert mismatches == [(0, best, pytest.approx(best_logprob - third_logprob, abs=1e-5))]
    assert (completion.token_ids, completion.logprobs[0]) == ([third, *rest], pytest.approx(third_logprob, abs=1e-5))


@pytest.mark.parametrize("tail", [[], [VOCABULARY, 5], [-3], [2**31 - 1]])
def test_it_generates_where_the_given_tokens_end_or_are_not_the_models(tiny_model, tail):
    requests = [request([7, 8], 1, ignore_eos=True)]
    plain = plainly(tiny_model, requests)
    ((completion, mismatches),), _ = force(tiny_model, requests, [plain[0].token_ids[:5] + tail])
    assert (content([completion]), mismatches) == (plain, [])
