"""Our back end against lm-eval's own `hf`, in float32, on tasks that download nothing."""

import importlib
import tomllib
from importlib.metadata import EntryPoint

import pytest
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM

from benchmarks.lm_eval_tasks import answers, make_task
from pipeline.errors import UsageError
from pipeline.llm.lm_eval_keys import llm_keys
from pipeline.llm.lm_eval_model import RepriseLM
from tests.support.jobs import ROOT
from tests.support.sources import user

CONTEXT = 96  # some of the requests are longer
QUESTIONS = [(f"Tell me {'more and ' * 4 * number}more.", f"And then {number}?") for number in range(6)]


@pytest.fixture(scope="module")
def ours(tiny_model):
    return RepriseLM.create_from_arg_string(f"pretrained={tiny_model},max_length={CONTEXT}", {"batch_size": "64"})


@pytest.fixture(scope="module")
def ours_one_at_a_time(tiny_model):
    arguments = f"pretrained={tiny_model},max_length={CONTEXT},drafter=none,engine.prefix_cache=False"
    return RepriseLM.create_from_arg_string(arguments, {"batch_size": 1, "device": "cpu"})


@pytest.fixture(scope="module")
def hf(tiny_model):
    return HFLM(str(tiny_model), dtype="float32", device="cpu", max_length=CONTEXT)


def request(*arguments, doc_id=0):
    return Instance("generate_until", {}, arguments, 0, ("task", doc_id, 1))


@pytest.mark.parametrize(
    ("name", "config", "chat"),
    [
        ("choice", {}, False),
        ("choice", {"num_fewshot": 1, "fewshot_split": "test"}, True),
        ("choice", {"gen_prefix": "It is"}, True),
        ("choice", {"doc_to_text": ""}, False),
        ("letter", {}, False),
        ("perplexity", {}, False),
        ("generation", {}, False),
        ("generation", {"generation_kwargs": {"until": ["e", "<|user|>"], "max_new_tokens": 30, "num_beams": 1}}, True),
    ],
)
def test_results_are_those_of_hf_and_bit_equal_at_any_batch_size(ours, ours_one_at_a_time, hf, name, config, chat):
    def run(model):
        task = make_task(name, QUESTIONS, **config)
        return answers(model, task, apply_chat_template=chat, fewshot_as_multiturn=chat)

    found = run(ours)
    assert run(ours_one_at_a_time) == found
    for (arguments, answer), (hf_arguments, expected) in zip(found, run(hf), strict=True):
        assert arguments == hf_arguments
        if name == "generation":
            assert answer == expected
        elif name == "perplexity":
            assert answer == pytest.approx(expected, abs=0.02 * len(hf.tok_encode(arguments[0])))
        else:
            tokens = hf.tok_encode(arguments[1], add_special_tokens=False)
            assert answer == (pytest.approx(expected[0], abs=0.02 * len(tokens)), expected[1])


def test_a_greedy_continuation_is_known_as_one(ours, hf):
    (record,) = ours.llm.generate([[0, 70, 80]], temperature=0, max_tokens=3, ignore_eos=True)
    requests = [(("", ""), [0, 70, 80], tokens) for tokens in (record.token_ids, [*record.token_ids[:2], 9])]
    for model in (ours, hf):
        assert [greedy for _, greedy in model._loglikelihood_tokens(requests)] == [True, False]


def test_repeats_of_a_sampled_request_differ_and_other_documents_do_not_change_them(ours):
    settings = {"do_sample": True, "temperature": 5, "top_k": 50, "max_gen_toks": 8}
    first, second = (request("Hi", settings, doc_id=number) for number in range(2))
    texts = ours.generate_until([first, first, second, second])
    assert len(set(texts)) == 4
    assert ours.generate_until([second, second]) == texts[2:]
    assert RepriseLM(ours.llm, seed=1).generate_until([second, second]) != texts[2:]


@pytest.mark.parametrize("as_id", [False, True])
def test_stop_strings_count_only_after_the_reasoning(ours, as_id):
    think_end = ours.tok_encode("|", add_special_tokens=False)[0] if as_id else "|"
    asked = request("Hi", {"until": ["."], "max_gen_toks": 30, "regex": r"So\. Hm\| Yes\. No"})
    assert ours.generate_until([asked]) == ["So"]
    assert RepriseLM(ours.llm, think_end_token=think_end).generate_until([asked]) == ["Yes"]


def test_an_evaluation_that_is_stopped_keeps_what_it_has_in_lm_evals_cache(ours, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.llm.lm_eval_model._REQUESTS_PER_SAVE", 2)
    good = [request("Hi", " a"), request("Hi", " b")]
    cached = CachingLM(RepriseLM(ours.llm), str(tmp_path / "cache.db"))
    with pytest.raises(UsageError, match=r"context ends in '.*Hi'\. empty_continuation"):
        cached.loglikelihood([*good, request("Hi", "")])
    expected = ours.loglikelihood(good)
    monkeypatch.delattr(cached.lm, "llm")
    assert cached.loglikelihood(good) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"num_beams": 4}, "of task: sampling.num_beams"), ({"n": 2}, "repeats"), ({"max_gen_toks": 96}, "below the")],
)
def test_generation_that_it_cannot_do_is_refused(ours, settings, message):
    with pytest.raises(UsageError, match=message):
        ours.generate_until([request("Hi", settings)])


def test_the_results_record_the_template_and_the_model(ours, hf):
    assert ours.chat_template(True) == hf.chat_template(True)
    assert ours.apply_chat_template([user("Hi")]) == hf.apply_chat_template([user("Hi")])
    info = ours.get_model_info()
    assert (info["numerics"], info["model_fingerprint"]["weights"]) == (
        ours.llm._loaded.numerics,
        ours.llm.weights_hash,
    )


def test_lm_evals_arguments_become_keys():
    arguments = {"peft": "lora", "enable_thinking": False, "model.quantize": None, "trust_remote_code": True}
    assert llm_keys(arguments | {"device": "cuda:0", "batch_size": "auto:4", "max_batch_size": 32}) == {
        "engine.device": "auto",
        "engine.max_sequences": 32,
        "model.adapter": "lora",
        "model.template_args.enable_thinking": False,
        "model.quantize": "none",
    }
    assert llm_keys({"batch_size": "8"})["engine.max_sequences"] == 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"parallelize": True}, "no argument parallelize"),
        ({"device": "cuda:1"}, "CUDA_VISIBLE"),
        ({"batch_size": "x"}, "auto"),
    ],
)
def test_an_argument_that_it_cannot_honour_is_refused(arguments, message, ours):
    with pytest.raises(UsageError, match=message):
        RepriseLM("no/model", **arguments)
    with pytest.raises(UsageError, match="loaded already"):
        RepriseLM(ours.llm, **arguments)


def test_the_entry_point_and_the_import_each_give_the_back_end():
    group = "lm_eval.models"
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][group]
    assert EntryPoint("reprise", points["reprise"], group).load() is RepriseLM
    importlib.import_module("reprise.lm_eval")
    assert get_model("reprise") is RepriseLM
