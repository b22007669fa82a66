"""Whole quantised checkpoints, against transformers with the weights that the format's library dequantises."""

import re

import pytest
import torch

from pipeline.errors import UsageError
from pipeline.model.checkpoint import resolve
from pipeline.model.model_config import ModelConfig
from tests.support.dequantized import reference_logprobs, rounded_matrices, save_small
from tests.support.families import logits_of
from tests.support.formats import (
    NVFP4,
    PROJECTIONS,
    awq,
    compress_model,
    compressed,
    fp8,
    gptq,
    load_tensors,
    mxfp4,
    quantize,
    save_like,
)

TOKENS = list(range(5, 285, 7))
INT4, INT8 = compressed(num_bits=4, group_size=32), compressed("int-quantized", strategy="channel", symmetric=False)
FP8 = compressed(type="float", strategy="channel")
STACKED = r"experts\.(gate_up|down)_proj$"
CASES = {
    "a quantised head and embedding": ("qwen2", {f"{PROJECTIONS}|lm_head|embed_tokens": INT8}),
    "parts left in 16 bits": ("qwen2", {r"k_proj|1\.mlp": None, PROJECTIONS: awq()}),
    "fused matrices in act-order": ("phi3", gptq(desc_act=True, sym=False)),
    "gated attention and DeltaNet": ("qwen3_5", compressed(**NVFP4)),
    "fp8 beside 16 bits": ("qwen3_5_moe", fp8((16, 32))),
    "per-layer inputs": ("gemma4-small", {rf"{PROJECTIONS}|per_layer(_\w*(gate|projection))?\.weight": INT4}),
    "one scale, and a tower": ("mistral-small", fp8(None)),
    "separate experts": ("mixtral", gptq(8)),
    "stacked experts": ("granitemoe", FP8),
    "stacked experts in blocks": ("gemma4-experts", {STACKED: fp8((16, 32))}),
    "gpt-oss": ("gpt-oss", {STACKED: mxfp4()}),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_small(tmp_path_factory.mktemp("plain"), "qwen3")


def assert_matches(source, dequantized, folder):
    """Every token's log-probability. What exact-1 rounds to int8, such as the head, is rounded in the reference too."""
    checkpoint = resolve(ModelConfig(str(folder)))
    assert len(checkpoint.quantized) == len(dequantized)
    expected = reference_logprobs(source, dequantized, TOKENS, rounded=rounded_matrices(checkpoint))
    assert len(expected) >= 10, "a router's near tie comes too soon: choose other weights"
    errors = (logits_of(folder, TOKENS).log_softmax(1)[: len(expected)] - expected).abs()
    print(f"largest difference {errors.max():.4f} over {len(errors)} tokens")
    assert errors.max() < 0.05


@pytest.mark.parametrize("case", CASES)
def test_log_probabilities_are_those_of_the_dequantised_model(tmp_path, case):
    family, writers = CASES[case]
    source = save_small(tmp_path / "source", family)
    folder, dequantized = quantize(source, tmp_path / "quantised", writers)
    assert_matches(source, dequantized, folder)


def test_a_checkpoint_that_compressed_tensors_wrote_whole_has_each_groups_scheme(plain, tmp_path):
    dynamic = {"strategy": "token", "dynamic": True}
    groups = {
        "rest": {"targets": ["Linear"], "weights": {"strategy": "channel"}, "input_activations": dynamic},
        "mlp": {"targets": [r"re:.*\.mlp\."], "weights": {"num_bits": 4, "group_size": 32, "symmetric": False}},
        "one": {"targets": ["model.layers.1.mlp.down_proj"], "weights": NVFP4},
        "keys": {"targets": ["re:.*k_proj"], "weights": {"type": "float"}, "input_activations": {"type": "float"}},
    }
    folder, dequantized = compress_model(plain, tmp_path / "written", groups, ["lm_head", "re:.*0.self_attn.o_proj"])
    checkpoint = resolve(ModelConfig(str(folder)))
    kinds = {name.split(".", 2)[2]: matrix.scheme.kind for name, matrix in checkpoint.quantized.items()}
    parts = "0.self_attn.q_proj", "0.self_attn.k_proj", "0.self_attn.o_proj", "0.mlp.down_proj", "1.mlp.down_proj"
    assert [kinds.get(f"{part}.weight") for part in parts] == ["int8", "fp8", None, "int4", "fp4"]
    assert any(name.endswith("input_scale") for name in load_tensors(folder))
    assert_matches(plain, dequantized, folder)


def test_gptqs_dynamic_field_overrides_the_first_modules_that_it_matches(plain, tmp_path):
    dynamic = {r"-:.*\.o_proj": {}, r"+:.*\.1\..*down": {"bits": 8, "sym": False}, r".*\.1\.": {"group_size": 16}}
    writers = {"o_proj": None, r"1\..*down": gptq(8, sym=False), rf"(?=layers\.1){PROJECTIONS}": gptq(4, 16)}
    folder, _ = quantize(
        plain, tmp_path / "mixed", writers | {PROJECTIONS: gptq()}, gptq().config | {"dynamic": dynamic}
    )
    matrices = resolve(ModelConfig(str(folder))).quantized
    schemes = [matrices[f"model.layers.{name}_proj.weight"].scheme for name in ("0.mlp.up", "1.mlp.up", "1.mlp.down")]
    assert [(one.kind, one.width, one.zeros) for one in schemes] == [
        ("int4", 32, False),
        ("int4", 16, False),
        ("int8", 32, True),
    ]


@pytest.mark.parametrize("family", ["gemma4-experts", "mixtral", "granitemoe"])
def test_experts_that_a_quantiser_took_apart_give_the_logits_of_the_stacked_ones(tmp_path, family):
    source = save_small(tmp_path / "source", family, save_original_format=False)
    tensors = load_tensors(source)
    for name in [name for name in tensors if re.search(STACKED, name)]:
        prefix, stacked = name.rsplit(".", 1)
        parts = ["down"] if stacked == "down_proj" else ["gate", "up"]
        for expert, matrix in enumerate(tensors.pop(name)):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                tensors[f"{prefix}.{expert}.{part}_proj.weight"] = rows
    assert any(".0.up_proj" in name for name in tensors)
    apart = save_like(source, tmp_path / "apart", tensors)
    assert torch.equal(logits_of(apart, TOKENS), logits_of(source, TOKENS))


def test_a_quantised_head_is_used_though_the_config_ties_it(plain, tmp_path):
    folder, _ = quantize(plain, tmp_path / "untied", {"lm_head": INT4})
    tied = save_like(folder, tmp_path / "tied", load_tensors(folder), tie_word_embeddings=True)
    assert torch.equal(logits_of(tied, TOKENS), logits_of(folder, TOKENS))


def test_a_bias_of_zeros_is_passed_over_and_any_other_refused(plain, tmp_path):
    folder, _ = quantize(plain, tmp_path / "gptq", gptq())
    name, bias = "model.layers.1.mlp.down_proj.bias", torch.zeros(96)
    resolve(ModelConfig(str(save_like(folder, tmp_path / "zeros", load_tensors(folder) | {name: bias}))))
    bias[-1] = 1
    with pytest.raises(UsageError, match=f"include {name}"):
        resolve(ModelConfig(str(save_like(folder, tmp_path / "other", load_tensors(folder) | {name: bias}))))


@pytest.mark.parametrize(
    ("family", "writers", "config", "message"),
    [
        ("qwen3", {r"1\.mlp\.up": INT4}, None, r"layers\.1\.mlp\.gate_proj and mlp\.up_proj are not quantised alike"),
        ("mixtral", {r"experts\.2\.w2": INT4}, None, r"Expert 2 of model\.layers\.0 is not quantised as the others"),
        ("mixtral", gptq(desc_act=True), gptq().config, r"experts of model\.layers\.0 are in act-order"),
        ("gemma4-small", {"embed_tokens_per_layer": FP8}, None, "per_layer.weight is read in parts, .* within a group"),
        ("qwen3_5_text", {"conv1d": FP8}, None, "conv1d.weight is quantised though it is no matrix"),
        ("qwen3", awq(), {}, r"lack .*q_proj\.weight.* They have .*q_proj\.qweight\. .* needs the quantization_config"),
        ("qwen3", {"no tensor": awq()}, None, "calls for awq int4 weights, but none is stored so"),
        ("qwen3", FP8, awq().config, "q_proj.weight in .* is F8_E4M3"),
    ],
)
def test_weights_that_no_kernel_takes_are_refused_by_name(tmp_path, family, writers, config, message):
    folder, _ = quantize(save_small(tmp_path / "source", family), tmp_path / "quantised", writers, config)
    with pytest.raises(UsageError, match=message):
        logits_of(folder, TOKENS)
