import json

import numpy as np
import pytest

from pipeline.engine.sampling.params import SamplingParams, SamplingParamsError
from tests.support.schedules import random_settings


@pytest.mark.parametrize(
    "values",
    [
        {"top_p": 0},
        {"top_p": 1.1},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "0.7"},
        {"temperature": True},
        {"max_tokens": 0},
        {"max_tokens": 1.5},
        {"min_tokens": 2000},
        {"n": 10**9},
        {"top_k": -2},
        {"stop": [""]},
        {"stop": ["\ud800"]},
        {"stop_token_ids": [-1]},
        {"logit_bias": {"cat": 1}},
        {"logit_bias": [1]},
        {"logprobs": 21},
        {"logprobs": True},
        {"ignore_eos": 1},
        {"repetition_penalty": 0},
        {"json_schema": "{"},
        {"choices": []},
        {"regex": "a", "choices": ["a"]},
        {"beams": 4},
    ],
)
def test_a_bad_value_is_refused_by_its_key(values):
    with pytest.raises(SamplingParamsError, match=rf"^sampling\.{next(iter(values))} "):
        SamplingParams().updated(values)


def test_equal_meanings_give_equal_settings():
    loose = {"top_k": -1, "stop": "x", "max_tokens": 5.0, "logit_bias": {"9": 1, "2": 0.5}, "top_p": None}
    exact = SamplingParams(stop=("x",), max_tokens=5, logit_bias=((2, 0.5), (9, 1.0)))
    assert json.dumps(SamplingParams().updated(loose).as_json()) == json.dumps(exact.as_json())


def test_a_constraint_replaces_one_of_another_kind():
    assert SamplingParams(regex="a").updated({"choices": "b"}) == SamplingParams(choices=("b",))


def test_only_the_result_of_all_layers_has_to_be_consistent():
    layers = {"max_tokens": 16, "regex": "a"}, {"min_tokens": 20}, {"max_tokens": 100, "choices": "b"}
    assert SamplingParams().updated(*layers) == SamplingParams(min_tokens=20, max_tokens=100, choices=("b",))
    with pytest.raises(SamplingParamsError, match="is 20, above max_tokens"):
        SamplingParams().updated(*layers[:2])


def test_settings_survive_json():
    random = np.random.default_rng(0)
    for _ in range(100):
        settings = SamplingParams().updated(random_settings(random, 50))
        assert SamplingParams().updated(json.loads(json.dumps(settings.as_json()))) == settings
