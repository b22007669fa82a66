import json
import re

import jsonschema
import numpy as np
import pytest

from pipeline.engine.sampling import grammar
from pipeline.engine.sampling.compiled_params import ParamsCompiler
from pipeline.engine.sampling.params import SamplingParams
from pipeline.engine.speculation.drafter_config import NgramConfig
from tests.support.engines import Oracle, content, generate, make_engine, opened, plainly, request
from tests.support.tiny import VOCABULARY, save_tiny, tiny_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "grün"]}, "size": {"type": "integer", "minimum": 3, "maximum": 99}},
    "required": ["colour", "size"],
    "additionalProperties": False,
}
CHOICES = ["a.b", 'say "hi"\\', "naïve 😀\n", "a.b|c*", "/x/ <|end|"]


@pytest.mark.parametrize(
    ("constraint", "holds"),
    [
        ({"json_schema": SCHEMA}, lambda text: jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))),
        ({"regex": r"id-[0-9]{2,4}/(left|right)"}, lambda text: re.fullmatch(r"id-[0-9]{2,4}/(left|right)", text)),
        ({"choices": CHOICES}, CHOICES.__contains__),
    ],
)
def test_outputs_keep_their_constraint_and_forced_tokens_are_drafted(tiny_model, constraint, holds):
    requests = [request([5, 6], seed, temperature=50, max_tokens=80, **constraint) for seed in range(60)]
    engine = make_engine(tiny_model, NgramConfig())
    found = generate(engine, requests)
    assert content(found) == plainly(tiny_model, requests)
    assert all(one.finish_reason == "stop" and holds(one.text) for one in found)
    assert len({one.text for one in found}) >= 5
    assert engine.counters.accepted_tokens > 0.4 * engine.counters.output_tokens


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("thinker"), tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", '"}'])
    tokenizer.save_pretrained(save_tiny(folder, vocab_size=VOCABULARY + 3))
    return folder


def under_every_drafter(model, requests):
    expected = plainly(model, requests)
    oracle = Oracle({one.key: one.token_ids for one in expected}, np.random.default_rng(0))
    for drafter in (NgramConfig(), oracle):
        assert content(generate(make_engine(model, drafter), requests)) == expected
    return expected


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": "<think>[a-z ]{1,20}</think>(yes|no)"}, "<think>[a-z ]{1,20}</think>(yes|no)"),
        ({"choices": ["<think>a", "<think>b<|end|>"]}, r"<think>(a|b<\|end\|>)"),
        ({"json_schema": {"const": "<think><|user|>"}}, r'"<think><\|user\|>"'),
    ],
)
def test_a_constraint_may_hold_added_and_special_tokens(thinker, constraint, pattern):
    found = under_every_drafter(
        thinker, [request([5], i, temperature=50, max_tokens=60, **constraint) for i in range(8)]
    )
    assert all(one.finish_reason == "stop" and re.fullmatch(pattern, one.text) for one in found)
    assert any(VOCABULARY in one.token_ids for one in found)


@pytest.mark.parametrize("regex", ["(.{0,400}e){300}", r"(\w{1,300}\s?){1,3000}"])
def test_a_grammar_past_the_librarys_work_limits_has_one_outcome(tiny_model, monkeypatch, regex):
    monkeypatch.setattr(grammar, "_RENEW_AFTER_S", 0.1)
    likely = dict.fromkeys(opened(tiny_model)[1].encode("e", add_special_tokens=False), 12)
    requests = [request([5], i, regex=regex, logit_bias=likely, min_tokens=24) for i in range(2)]
    assert [one.finish_reason for one in under_every_drafter(tiny_model, requests)] == ["length"] * 2


def test_a_mask_does_not_depend_on_the_draft_before_it(thinker):
    def record(*names):
        properties = {name: {"type": "string"} for name in names}
        return {"type": "object", "properties": properties, "required": list(names), "additionalProperties": False}

    checkpoint, tokenizer = opened(thinker)
    schema = {"anyOf": [record("a"), record("b", "c")]}
    compiled = ParamsCompiler(checkpoint, tokenizer).compile(SamplingParams().updated({"json_schema": schema}))

    def last_mask(*texts):
        cursor, no_draft = grammar.GrammarCursor(compiled.grammar, 0, compiled.end_tokens), np.empty(0, int)
        for text in texts:
            masks, _ = cursor.draft_masks(tokenizer.encode(text, add_special_tokens=False), no_draft, no_draft)
        return masks[-1].tolist()

    assert last_mask('{"a": "x', '{"b": "x') == last_mask('{"b": "x') != last_mask('{"a": "x')


@pytest.mark.parametrize(
    ("constraint", "texts"), [({"choices": ["yes", "no"]}, {"yes", "no"}), ({"regex": "7{1,4}"}, {"7777"})]
)
def test_min_tokens_lengthens_an_answer_only_as_far_as_its_constraint_allows(tiny_model, constraint, texts):
    found = under_every_drafter(
        tiny_model, [request([5], i, temperature=50, min_tokens=6, **constraint) for i in range(12)]
    )
    assert {(one.text, one.finish_reason) for one in found} == {(text, "stop") for text in texts}
