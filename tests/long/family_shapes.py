"""Log-probabilities against transformers', and published configs at their real heads and windows."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save_file

from pipeline.model.architecture import read_architecture
from pipeline.model.decoder import Decoder
from reprise_kernels.devices import standing_in
from reprise_kernels.gpu import invariance
from reprise_kernels.gpu.backend import GpuKernels
from tests.kernels.gpu.test_compiled import LIMITS, compile_each
from tests.pipeline.model.test_decoder import expected_logits
from tests.support.compiler import A100, H100, NotingGpu
from tests.support.families import logits_of, save_family
from tests.support.interpreter import InterpretedGpu
from tests.support.near_ties import RouterMargins
from tests.support.tiny import VOCABULARY, save_tiny

NAMES = ["gemma4-e2b", "gemma4-26b-a4b", "gemma4-31b", "gpt-oss-20b", "devstral-small-2"]
QWEN3_5 = ["qwen3.5-0.8b", "qwen3.5-35b-a3b"]
OTHERS = ["granite-3.1-1b-a400m", "mixtral-8x7b", "qwen3-30b-a3b", "medgemma-27b"]
TINY = ["gemma3-vision", "gemma4-small", "gemma4-experts", "gpt-oss", "mistral-small", "ministral3"]
TINY += ["granitemoe", "mixtral", "qwen3_moe", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"]


def shortened(name):
    """A published text model with one layer of each kind."""
    config = json.loads((Path(__file__).parents[1] / "fixtures/published" / f"{name}.json").read_text())["config"]
    config = config.get("text_config", config)
    config = {field: value for field, value in config.items() if field not in ("quantization_config", "dtype")}
    shares = bool(config.get("num_kv_shared_layers"))
    config["num_hidden_layers"] = 4 if shares else 2
    if "layer_types" in config:
        config["layer_types"] = [config["layer_types"][0], "full_attention"] * (2 if shares else 1)
    return config | ({"num_kv_shared_layers": 2} if shares else {})


def save_narrow(folder, name, **changes):
    """With every option and the size of every head as published, and all else small."""
    config = shortened(name)
    small = {"hidden_size": 64, "intermediate_size": 48, "moe_intermediate_size": 24, "num_attention_heads": 4}
    small |= {"num_key_value_heads": 2, "num_global_key_value_heads": 1, "num_experts": 10, "num_local_experts": 6}
    small |= {"vocab_size": VOCABULARY, "vocab_size_per_layer_input": VOCABULARY, "eos_token_id": 1}
    small |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "bos_token_id": 2}
    config |= {field: value for field, value in small.items() if config.get(field)}
    return with_usual_spread(save_tiny(folder, config.pop("model_type"), **config | changes))


def with_usual_spread(folder):
    """The error of a 16-bit KV cache grows with the scores and the logits, and random weights make both extreme.

    So the logits are halved, and Gemma 4's scores, which only its norms scale, get the usual 1 / sqrt(head size).
    """
    is_gemma4 = "gemma4" in (folder / "config.json").read_text()
    for file in folder.glob("*.safetensors"):
        weights = load(file.read_bytes())
        for name, weight in weights.items():
            if name.endswith("model.norm.weight"):
                weight /= 2
            elif is_gemma4 and name.endswith("k_norm.weight"):
                weight /= len(weight) ** 0.5
        save_file(weights, file, {"format": "pt"})
    return folder


def largest_error(folder, tokens, **settings):
    """In log-probabilities, and the number of tokens compared: those before a router's first near tie."""
    with RouterMargins() as routers:
        expected = expected_logits(folder, tokens).log_softmax(1)
    errors = (logits_of(folder, tokens, **settings).log_softmax(1) - expected).abs()
    errors = errors[: routers.first_tie()]
    print(f"{folder.name}: {errors.max():.4f} over {len(errors)} tokens")
    return errors.max(), len(errors)


@pytest.mark.parametrize("name", TINY)
def test_a_tiny_checkpoint_is_within_two_hundredths_of_transformers(tmp_path, name):
    error, compared = largest_error(with_usual_spread(save_family(tmp_path / name, name)), list(range(5, 285, 4)))
    assert compared > (19 if name == "mixtral" else 13)  # past the window of those with a router
    assert error < 0.02


@pytest.mark.parametrize("name", QWEN3_5 + OTHERS)
def test_the_other_published_options_are_within_two_hundredths_of_transformers(tmp_path, name):
    changes = {"sliding_window": 20} if name == "medgemma-27b" else {}
    changes |= {"num_local_experts": 10} if name.startswith("granite") else {}  # a token takes eight
    error, compared = largest_error(save_narrow(tmp_path / name, name, **changes), list(range(5, 285, 2)))
    assert compared > 20
    assert error < 0.02


@pytest.mark.parametrize("name", NAMES)
def test_the_cpu_is_within_two_hundredths_of_transformers_beyond_the_window(tmp_path, name):
    window = {"sliding_window": 20} if name in ("gemma4-26b-a4b", "gpt-oss-20b") else {}  # routers tie sooner
    folder = save_narrow(tmp_path / name, name, **window)
    error, compared = largest_error(folder, [5 + i * i % 281 for i in range(1100)], max_context=2048)
    assert compared > (window.get("sliding_window") or 1024)
    assert error < 0.02


@pytest.mark.parametrize("name", NAMES)
def test_the_interpreter_is_close_to_transformers(tmp_path, name):
    """Its activations have 16 bits."""
    folder = save_narrow(tmp_path / name, name, sliding_window=5, dtype=torch.float16)
    with standing_in(InterpretedGpu()):
        error, compared = largest_error(folder, list(range(6, 18)), device="cuda", max_context=64)
    assert compared > 5
    assert error < 0.1


@pytest.mark.parametrize("chip", [A100, H100], ids=["sm_80", "sm_90"])
def test_a_steps_kernels_compile_at_the_real_shapes(monkeypatch, chip):
    for proof in ("prove_matmul", "prove_experts", "prove_attention"):
        monkeypatch.setattr(invariance, proof, lambda *_: None)

    def weights(name, shape):
        return torch.ones(shape, device="cpu" if name.endswith("layer_scalar") else "meta")

    gpu = NotingGpu(chip)
    for name in NAMES + QWEN3_5:
        kernels = GpuKernels(gpu, "bfloat16", LIMITS)
        decoder = Decoder(read_architecture(shortened(name), 4096), weights, "bfloat16", kernels)
        decoder.allocate_cache(2**15)
        kernels._launch(decoder._forward, (256, 256))
    # The sampler is the same for every family.
    launches = [launch for launch in gpu.launches if launch.name != "sample_kernel"]
    compiled = [launch for launch, _ in compile_each(gpu, launches)]
    assert {launch.options["SIZE"] for launch in compiled if launch.name == "attend_kernel"} == {64, 128, 256, 512}
    assert {"soft_cap_kernel", "gate_kernel", "recur_kernel"} <= {launch.name for launch in compiled}
