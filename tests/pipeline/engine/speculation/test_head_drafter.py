from dataclasses import replace

import numpy as np
import pytest
import torch

from pipeline.engine.weight_updater import WeightUpdater
from pipeline.model.heads.head_decoder import HeadDecoder
from tests.support import schedules
from tests.support.contract import HALF_BATCHES, TREE, Chats, Contract, ShapedDrafter, run_out_of_blocks
from tests.support.engines import content, generate, make_engine, opened, plainly, request
from tests.support.heads import KINDS, WithHead, fitted, watch_drafts, worst_error
from tests.support.scoring import to_score
from tests.support.tiny import VOCABULARY

PROMPT = np.random.default_rng(0).integers(5, VOCABULARY, 37).tolist()


@pytest.fixture(params=KINDS)
def pair(request):
    return fitted(request.param)


def children(count, prompt=PROMPT, **settings):
    settings = {"temperature": 1, "max_tokens": 12, "ignore_eos": True} | settings
    return [request(prompt, seed, **settings) for seed in range(count)]


def acceptance(engine, requests):
    generate(engine, requests)
    assert engine.drafter is not None
    return engine.counters.accepted_tokens / engine.counters.draft_tokens


@pytest.mark.parametrize(("kind", "family"), KINDS.items())
@pytest.mark.long
def test_a_fitted_head_is_right_far_more_often_than_a_random_one(tmp_path, kind, family):
    requests = children(16, [200, 201], temperature=0.7, max_tokens=22)
    of_random = acceptance(WithHead(tmp_path, kind, family).engine(max_draft=1), requests)
    of_fitted = acceptance(fitted(kind).engine(max_draft=1), requests)
    assert of_random < 0.05 < 0.18 < of_fitted


def test_it_samples_with_the_targets_noise_and_edits():
    """The logits count for nothing at this temperature, so the head is right only if all else is as the target's."""
    edits = {"logit_bias": dict.fromkeys(range(5, 150), -100), "bad_words": ["ZY"], "min_tokens": 20, "max_tokens": 30}
    hot = [request(PROMPT, seed, temperature=1e6, **edits) for seed in range(3)]
    assert acceptance(fitted("mtp").engine(), hot) == 1
    # The head lacks a sixth of the vocabulary, and is right whenever the target draws one of the rest.
    pair = fitted("eagle3")
    engine, known = pair.engine(max_draft=1), set(pair.head.token_ids.tolist())
    for output in generate(engine, children(3, temperature=1e6, max_tokens=30)):
        position, accepted = 1, 0
        while position < 29:
            is_right = output.token_ids[position] in known
            position, accepted = position + 1 + is_right, accepted + is_right
        assert len(output.spec_stats.drafted) == accepted > 0


def test_a_bias_reaches_the_heads_choice(pair):
    favourite = int(pair.head.token_ids[50])
    assert acceptance(pair.engine(), children(2, logit_bias={favourite: 100})) == 1


def test_the_contract_holds_in_each_way_of_running(pair):
    chats = Chats(temperature=2)
    contract = Contract(pair.model, chats)
    for drafter, engine in [
        ({}, {"max_sequences": 2, "threads": 2}),
        ({"adaptive": True}, {"prefix_cache": False, "max_step_tokens": 7}),
        ({"suffix": True}, {"preempt_every": 5, "max_step_tokens": 19}),
        ({"suffix": True, "max_draft": 8}, HALF_BATCHES),
    ]:
        counters = contract.holds(pair.config(**drafter), **engine)
        assert 0 < counters.accepted_tokens < counters.draft_tokens or drafter.get("adaptive")
    cramped = pair.engine(kv_blocks=chats.blocks)
    assert chats.run(cramped)[1] == contract.expected


@pytest.mark.parametrize(("kind", "seed"), [("mtp", 3), ("eagle3", 2)])
def test_the_contract_holds_under_a_random_schedule_beside_a_drafter_that_lies(monkeypatch, kind, seed):
    pair = fitted(kind)
    monkeypatch.setattr(schedules, "make_engine", lambda _, oracle, **engine: pair.engine(oracle, **engine))
    schedules.check_random_schedule(pair.model, seed, count=12)


@pytest.mark.parametrize("preempted", [False, True], ids=["children", "preempted"])
def test_the_heads_keys_and_values_stay_right_through_trees_and_a_later_turn(pair, preempted):
    """A preempted child would resume from its sibling's prefix, whose last entry has that sibling's next token."""
    first = children(3)
    if preempted:
        first = [replace(one, prompt=[9 + one.seed, *PROMPT[1:]]) for one in first]
    answers = plainly(pair.model, first)
    later = request([*first[0].prompt, *answers[0].token_ids, 7, 8], 9, temperature=1, max_tokens=6, ignore_eos=True)
    answers += plainly(pair.model, [later])
    engine = pair.engine(ShapedDrafter({one.key: one.token_ids for one in answers}, TREE), max_draft=7)
    if preempted:
        run_out_of_blocks(engine, 2)
    seen = watch_drafts(engine)
    assert content(generate(engine, first) + generate(engine, [later])) == answers
    assert bool(engine.counters.preemptions) == preempted
    assert engine.counters.prefill_tokens < (4 if preempted else 2) * len(PROMPT)
    assert worst_error(pair.head, [row for row in seen if len(row[1]) < 2]) < 0.01


def test_scoring_keeps_its_scores_and_leaves_a_prefix_that_the_head_can_use(pair):
    scoring = [to_score(PROMPT[:5], PROMPT[5:], "scored")]
    engine = pair.engine(max_step_tokens=16)
    mixed = scoring + children(2, [8, 9], logprobs=2)
    assert content(generate(engine, mixed)) == plainly(pair.model, mixed)
    seen, computed = watch_drafts(engine), engine.counters.prefill_tokens
    generate(engine, children(1, max_tokens=4))
    assert engine.counters.prefill_tokens - computed < 16
    assert worst_error(pair.head, seen) < 0.02


def test_under_int8_the_head_is_rounded_too_and_changes_no_output(pair):
    requests, engine = children(3), pair.engine(quantize="int8")
    seen = watch_drafts(engine)
    assert content(generate(engine, requests)) == plainly(pair.model, requests, quantize="int8")
    assert engine.counters.accepted_tokens
    assert 0.02 < worst_error(pair.head, seen[:6]) < 0.5


def test_after_new_weights_the_head_drafts_on_and_outputs_are_the_new_models(pair):
    checkpoint, requests = opened(pair.model)[0], children(2, temperature=3)
    shapes, random = checkpoint.architecture.shapes(), torch.Generator().manual_seed(0)
    names = ["model.embed_tokens.weight", "model.layers.1.self_attn.k_proj.weight"]
    new = {name: torch.randn(shapes[name], generator=random) / 4 for name in names}
    outputs = []
    for engine in (make_engine(pair.model), pair.engine()):
        before = content(generate(engine, requests))
        WeightUpdater(engine, checkpoint).load(new)
        accepted = engine.counters.accepted_tokens
        outputs.append(content(generate(engine, requests)))
    assert outputs[0] == outputs[1] != before
    assert engine.counters.accepted_tokens > accepted


@pytest.mark.parametrize("failing", ["head_inputs", "store", "draft"])
def test_a_head_that_fails_while_copies_are_pending_changes_no_output(failing, caplog):
    pair, requests = fitted("eagle3"), children(3)
    expected = plainly(pair.model, requests)
    engine = pair.engine(ShapedDrafter({one.key: one.token_ids for one in expected}, TREE), max_draft=7)
    decoder = engine.decoder if failing == "head_inputs" else engine._spec_decoder._head.decoder
    working = getattr(decoder, failing)

    def fail_in_the_third_step(*arguments):
        if engine.counters.steps >= 3:
            raise MemoryError
        return working(*arguments)

    setattr(decoder, failing, fail_in_the_third_step)
    assert content(generate(engine, requests)) == expected
    assert engine.counters.accepted_tokens
    assert "The drafter failed" in caplog.text


def test_a_head_that_cannot_run_at_all_costs_one_warning(monkeypatch, caplog):
    def fail(*arguments):
        raise MemoryError

    pair, requests = fitted("mtp"), children(1)
    monkeypatch.setattr(HeadDecoder, "store", fail)
    assert content(generate(pair.engine(), requests)) == plainly(pair.model, requests)
    assert caplog.text.count("The drafter failed") == 1
