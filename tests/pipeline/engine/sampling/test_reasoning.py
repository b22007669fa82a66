import json
from dataclasses import replace

import numpy as np
import pytest

from pipeline.checking.teacher_forcing import TeacherForcer
from pipeline.engine.sampling.compiled_params import ParamsCompiler
from pipeline.engine.speculation.drafter_config import DraftModelConfig
from tests.support.engines import Oracle, content, generate, make_engine, plainly, request
from tests.support.responses import family_model, tool

SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": False}
CALL = {"tools": [tool("f", a={"enum": ["x", "y"]})]}
# Each family's opening, as the model writes it, and its closing token.
TAGS = {
    "qwen3": ("<think>", "</think>"),
    "qwen3_5_think": ("", "</think>"),
    "gemma4_v10": ("<|channel>thought\n", "<channel|>"),
    "gptoss": ("<|channel|>analysis<|message|>", "<|end|>"),
}


@pytest.fixture
def model(tmp_path_factory, name):
    return family_model(tmp_path_factory, name)


def cursor_for(model, variables=(), **settings):
    compiled = ParamsCompiler(model.checkpoint, model.tokenizer).compile(request([0], **settings).params)
    return compiled.cursor(model.prompt(**dict(variables)).tokens)


def allowed_after(model, text, variables=(), **settings):
    """The names of the tokens that may follow, or None if there is no mask."""
    cursor, output = cursor_for(model, variables, **settings), model.encode(text)
    cursor.seek(output)
    if (mask := cursor.mask(output)) is None:
        return None
    tokens = np.unpackbits(mask.view(np.uint8), bitorder="little")[: len(model.tokenizer)].nonzero()[0]
    return {model.tokenizer.decode([token]) for token in tokens}


@pytest.mark.parametrize("name", TAGS)
@pytest.mark.parametrize("budget", [0, 3])
def test_the_closing_token_is_forced_after_exactly_the_budget(model, name, budget):
    opening, closing = TAGS[name]
    for spent in range(budget):
        ends_line = spent == budget - 1 and name != "gptoss"
        assert allowed_after(model, opening + "x" * spent, thinking_budget=budget) == ({"\n"} if ends_line else None)
    assert allowed_after(model, opening + "x" * budget, thinking_budget=budget) == {closing}


@pytest.mark.parametrize("name", ["qwen3"])
def test_a_budget_leaves_an_answer_alone_but_bars_a_second_reasoning_once_it_is_spent(model):
    for text in ("xxxxx", "<think>x</think>xxxxx", "x<think>xxxxx"):
        assert allowed_after(model, text, thinking_budget=2) is None
    assert allowed_after(model, "<think>xxxxx", {"enable_thinking": False}, thinking_budget=2) is None
    later = allowed_after(model, "<think>xx</think>x", thinking_budget=2)
    assert {"x", "<|im_end|>"} <= later
    assert "<think>" not in later


@pytest.mark.parametrize("name", ["gptoss"])
def test_harmonys_messages_share_one_budget(model):
    first = "<|channel|>analysis<|message|>xx<|end|><|start|>assistant<|channel|>"
    assert allowed_after(model, first + "analysis<|message|>x", thinking_budget=3) == {"<|end|>"}
    channels = allowed_after(model, first, thinking_budget=2)
    assert "final" in channels
    assert "analysis" not in channels


@pytest.mark.parametrize("name", ["smollm3"])  # its system message has both tags
def test_a_constraint_waits_only_if_it_is_asked_to_and_the_model_may_reason(model):
    waiting = {"choices": ["1", "2"], "constrain_after_reasoning": True}
    assert allowed_after(model, "", choices=["1", "2"]) == {"1", "2"}
    assert allowed_after(model, "", {"enable_thinking": False}, **waiting) == {"1", "2"}
    assert allowed_after(model, "", **waiting) == {"1", "2", "<think>"}
    reasoning = allowed_after(model, "<think>x", **waiting)
    assert {"x", "</think>"} <= reasoning
    assert "<|im_end|>" not in reasoning
    assert allowed_after(model, "<think>x</think>", **waiting) == {"1", "2", "\n", "\n\n"}
    assert allowed_after(model, "<think>x</think>\n", **waiting) == {"1", "2"}
    assert allowed_after(model, "<think>x</think>1", **waiting) == {"<|im_end|>"}


@pytest.mark.parametrize("name", ["qwen3"])
def test_min_tokens_counts_the_reasoning(model):
    settings = {"regex": "1+", "thinking_budget": 9, "min_tokens": 5}
    assert allowed_after(model, "<think>x</think>1", **settings) == {"1"}
    assert allowed_after(model, "<think>xx</think>1", **settings) == {"1", "<|im_end|>"}


def reasoning_requests(model, name):
    """A random model needs a push to begin reasoning, and to end it by itself."""
    opening, closing = TAGS[name]
    prompt = model.prompt().tokens[-12:]
    likes = {model.encode(opening or "x")[0]: 12, model.token(closing): 9}
    kinds = [
        {"thinking_budget": 4, "max_tokens": 12},
        {"thinking_budget": 5, "json_schema": SCHEMA, "logprobs": 1},
        {"constrain_after_reasoning": True, "choices": ["yes", "no"], "min_tokens": 4},
        {"thinking_budget": 2, "required_call": CALL, "keep_special_tokens": True},
    ]
    return [
        request(prompt, seed, **{"temperature": 3, "max_tokens": 120, "logit_bias": likes} | kinds[seed % 4])
        for seed in range(12)
    ]


@pytest.mark.parametrize("name", TAGS)
def test_budgets_and_waiting_constraints_hold_under_every_kind_of_draft(model, name):
    requests = reasoning_requests(model, name)
    expected = plainly(model.folder, requests)
    parsed = [model.parse(done.token_ids, **one.params.as_json()) for one, done in zip(requests, expected, strict=True)]
    assert all(json.loads(one.answer) in ({"a": True}, {"a": False}) for one in parsed[1::4])
    for one, done in zip(parsed[2::4], expected[2::4], strict=True):  # with no budget, it may reason to the end
        assert one.answer in (("yes", "no") if done.finish_reason == "stop" else ("",))
    assert all(len(one.tool_calls) == 1 for one in parsed[3::4])
    assert any(one.reasoning and (one.answer or one.tool_calls) for one in parsed)

    truth = {one.key: one.token_ids for one in expected}
    trees = make_engine(model.folder, Oracle(truth, np.random.default_rng(0)), overlap=True, split_from=2)
    itself = make_engine(model.folder, DraftModelConfig(name=str(model.folder), adaptive=False, max_draft=4))
    for engine in (trees, itself):
        assert content(generate(engine, requests)) == expected
        assert engine.drafter is not None
        assert engine.counters.accepted_tokens


@pytest.mark.parametrize("name", ["qwen3_5_think"])
def test_teacher_forcing_finds_reasoning_that_passes_its_budget(model):
    within = request(model.prompt().tokens, thinking_budget=3, max_tokens=8)
    longer = replace(within, key="longer", params=replace(within.params, thinking_budget=5))
    forcer = TeacherForcer(
        make_engine(model.folder), ParamsCompiler(model.checkpoint, model.tokenizer), model.tokenizer
    )
    for done in plainly(model.folder, [within, longer]):
        forcer.submit(replace(within, key=done.key), done.token_ids)
    found = {}
    while not forcer.engine.idle:
        found |= {one.completion.key: one.mismatches[:1] for one in forcer.step()}
    assert found == {within.key: [], "longer": [(2, model.token("\n"), np.inf)]}


def test_a_budget_is_refused_for_a_model_that_has_no_tags(tiny_model):
    [refused] = generate(make_engine(tiny_model), [request([5], thinking_budget=1)])
    assert refused.error.startswith("bad_setting: sampling.thinking_budget needs a model that marks its reasoning")
