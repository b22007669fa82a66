"""The step's stages, and faults of one row and of the engine's set-up."""

import copy
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from pipeline.engine.model_runner import ModelRunner
from pipeline.engine.output_processor import OutputProcessor
from pipeline.engine.speculation.drafter_config import DraftModelConfig
from pipeline.engine.speculation.drafter_factory import check_drafter
from pipeline.errors import UsageError
from reprise_kernels.cpu.backend import CpuKernels
from tests.support.engines import content, generate, make_engine, opened, plainly, request
from tests.support.schedules import check_random_schedule
from tests.support.tiny import END, VOCABULARY, save_tiny

GOOD = [request([5, 6, 7 + seed], seed) for seed in range(1, 4)]


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (request([]), "empty_prompt: "),
        (request([5] * 512), "prompt_too_long: the prompt has 512 tokens"),
        (request([VOCABULARY]), "unknown_token: "),
        (request([5], stop_token_ids=[VOCABULARY]), "bad_setting: sampling.stop_token_ids has the token 291"),
        (request([5], logit_bias={999: 1}), "bad_setting: sampling.logit_bias has the token 999"),
        (request([5], regex="(a"), "bad_setting: sampling.regex cannot be compiled"),
        (request([5], json_schema={"type": "cat"}), "bad_setting: sampling.json_schema cannot be compiled"),
        (request([5], choices=["a"], ignore_eos=True), "bad_setting: sampling.choices"),
        (request([5], choices=["x"], bad_words=["x"]), "no_token_allowed: "),
    ],
)
def test_a_bad_request_is_its_own_error(tiny_model, bad, error):
    found, *others = generate(make_engine(tiny_model), [bad, *GOOD])
    assert (found.finish_reason, found.token_ids, found.text) == ("error", [], "")
    assert found.error.startswith(error)
    assert content(others) == plainly(tiny_model, GOOD)


@pytest.mark.parametrize(("stage", "method"), [(ModelRunner, "run"), (OutputProcessor, "cut_at_stop_strings")])
def test_a_stage_leaves_the_records_that_it_is_given_as_they_are(tiny_model, monkeypatch, stage, method):
    original = getattr(stage, method)

    def checked(self, *records):
        before = copy.deepcopy(records)
        result = original(self, *records)
        np.testing.assert_equal(records, before)
        return result

    monkeypatch.setattr(stage, method, checked)
    assert check_random_schedule(tiny_model, 0, count=40).accepted_tokens > 0


def test_a_prompt_one_short_of_the_context_gets_one_token(tiny_model):
    [found] = generate(make_engine(tiny_model), [request([5] * 511, logit_bias={END: -100})])
    assert (len(found.token_ids), found.finish_reason) == (1, "length")


def test_logits_that_are_not_finite_harm_no_other_row(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    weights = load_file(tiny_model / "model.safetensors")
    weights["model.embed_tokens.weight"][2] = torch.nan
    save_file(weights, model / "model.safetensors")
    good = [request([5, 6], seed, logit_bias={2: -100}) for seed in range(1, 7)]
    found, *others = generate(make_engine(model, max_sequences=3, kv_blocks=6), [request([5, 6, *[2] * 20]), *good])
    assert found.error.startswith("logits_not_finite: ")
    assert content(others) == plainly(tiny_model, good)


def test_a_model_that_does_not_fit_is_refused_with_the_sizes(tiny_model, monkeypatch):
    monkeypatch.setattr(CpuKernels, "cache_budget", lambda self, weight_bytes: 1000)
    with pytest.raises(UsageError, match=r"for its weights and at least .* cpu device has .* GiB too little"):
        make_engine(tiny_model)


@pytest.mark.parametrize("size", [1e-9, 1e6])
def test_a_kv_cache_of_an_impossible_size_is_refused(tiny_model, size):
    with pytest.raises(UsageError, match=r"Change engine\.kv_cache_gb"):
        make_engine(tiny_model, kv_cache_gb=size)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_is_refused(tiny_model):
    with pytest.raises(UsageError, match=r"engine\.device=cpu"):
        make_engine(tiny_model, device="cuda")


def test_a_draft_model_with_another_vocabulary_is_refused(tiny_model, tmp_path):
    file = save_tiny(tmp_path) / "tokenizer.json"
    file.write_text(file.read_text().replace("<|system|>", "<|other|>"))
    with pytest.raises(UsageError, match=r"another vocabulary.*Token 2 \('<\|system\|>'\)"):
        check_drafter(opened(tiny_model)[0], DraftModelConfig(name=str(tmp_path)))
