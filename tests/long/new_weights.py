"""Replaced weights and adapters: every family, the Triton kernels, the default model, and Ray's workers."""

import pytest
import torch

from pipeline.model.checkpoint import resolve
from pipeline.model.model_config import ModelConfig
from reprise_kernels.devices import standing_in
from tests.support.adapters import check_against_peft, merged_by_peft, save_adapter
from tests.support.families import FAMILIES, logits_of, save_family
from tests.support.jobs import Jobs, questions
from tests.support.new_weights import answer, check_updates, in_transformers, save_beside, start, train


@pytest.fixture(scope="module")
def default_model():
    return resolve(ModelConfig()).folder


@pytest.mark.parametrize("quantize", ["none", "int8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_takes_new_weights(tmp_path, family, quantize):
    check_updates(save_family(tmp_path / "model", family), tmp_path, quantize=quantize)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_takes_an_adapter(tmp_path, family):
    base = save_family(tmp_path / "model", family)
    check_against_peft(base, save_adapter(base, tmp_path / "adapter"), tmp_path)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4-experts"])
def test_recorded_graphs_read_the_new_weights(tmp_path, family):
    """On the GPU where there is one, and otherwise in the interpreter. Gemma's graphs hold a weight by value."""
    pytest.importorskip("triton")
    from reprise_kernels.gpu.device import open_gpu
    from tests.support.interpreter import InterpretedGpu

    folder, real = save_family(tmp_path / "model", family), torch.cuda.is_available()
    with standing_in(open_gpu() if real else InterpretedGpu()):
        (engine, updater), model = start(folder, "cuda"), in_transformers(folder)
        before = answer(engine)
        updater.load({name: tensor.cuda() if real else tensor for name, tensor in train(model, 0).items()})
        fresh, _ = start(save_beside(model, folder, tmp_path / "saved"), "cuda")
        assert before != answer(engine) == answer(fresh)


def test_the_default_model_takes_new_weights(default_model, tmp_path):
    check_updates(default_model, tmp_path)


def test_the_default_model_takes_an_adapter(default_model, tmp_path):
    adapter, tokens = save_adapter(default_model, tmp_path / "adapter", r=16, lora_alpha=2), list(range(1000, 1400, 7))
    share = check_against_peft(default_model, adapter, tmp_path)
    with torch.no_grad():
        theirs = merged_by_peft(default_model, adapter).float()(torch.tensor([tokens])).logits[0].log_softmax(1)
    errors = (logits_of(adapter, tokens).log_softmax(1) - theirs).gather(1, theirs.argmax(1, keepdim=True)).abs()
    print(f"{share:.1e} of the weights differ; the best tokens' log-probabilities by at most {errors.max():.4f}")
    assert errors.max() < 0.02


def test_rays_workers_apply_the_adapter(tiny_model, tmp_path, monkeypatch):
    jobs, job = Jobs(tiny_model, tmp_path), (questions(6), "output.shard_rows=2", "sampling.temperature=2")
    save_adapter(tiny_model, tmp_path / "adapter")
    monkeypatch.chdir(tmp_path)
    on_ray = jobs.run(*job, "model.name=adapter", "executor=ray", "executor.workers=2")
    assert on_ray.parts == jobs.run(*job, "model.adapter=adapter").parts != jobs.run(*job).parts
