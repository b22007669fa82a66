import hashlib
from fractions import Fraction

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from pipeline.errors import UsageError
from pipeline.model.lora.merging import exact_factors
from tests.support.adapters import check_against_peft, edit_config, merged_by_peft, save_adapter, weights_of
from tests.support.families import logits_of, save_family
from tests.support.tiny import VOCABULARY, save_tiny, tiny_tokenizer

ONE = {"target_modules": ["o_proj"]}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj", "mlp.experts.gate_up_proj"]}
CASES = {  # smollm2 is tied and in float32, and llama2 has biases and is in float16
    "rsLoRA with patterns": (
        "llama3",
        {"use_rslora": True, "lora_alpha": 5, "rank_pattern": {"k_proj": 7, "proj": 9, r"1\.mlp\..*": 2}}
        | {"alpha_pattern": {"^model.layers.0.self_attn.q_proj": 3.5, "q_proj": 20}},
    ),
    "some layers": ("llama3", {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]}),
    "DoRA": ("llama3", {"use_dora": True}),
    "embedding and head": ("llama3", {"target_modules": ["embed_tokens", "lm_head"]}),
    "whole modules": ("llama3", ONE | {"modules_to_save": ["lm_head", "norm", "input_layernorm"]}),
    "trained biases": ("llama2", ONE | {"bias": "all", "lora_bias": True}),
    "a tied head, saved": ("smollm2", ONE | {"modules_to_save": ["lm_head"]}),
    "a tied embedding, saved": ("smollm2", ONE | {"modules_to_save": ["embed_tokens"]}),
    "both saved and kept tied": ("smollm2", ONE | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens of a tied embedding": ("smollm2", ONE | {"trainable_token_indices": [17, 3]}),
    "tokens of each": ("llama3", ONE | {"trainable_token_indices": {"embed_tokens": [4], "lm_head": [9, 2]}}),
    "a tower": ("gemma3-vision", {"target_modules": ["q_proj"]}),
    "experts stored one by one, and the router": ("mixtral", {}),
    "interleaved experts": ("gpt-oss", EXPERTS),
    "renamed experts": ("granitemoe", {"target_modules": [], "target_parameters": ["gate_up_proj", "router.weight"]}),
}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return lambda name: root / name if (root / name).exists() else save_family(root / name, name)


@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_those_of_pefts_merged_model(family, tmp_path, case):
    name, options = CASES[case]
    check_against_peft(family(name), save_adapter(family(name), tmp_path / "adapter", **options), tmp_path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama3", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("smollm2", {}),
        ("smollm2", {"modules_to_save": ["embed_tokens"]}),
    ],
)
def test_tokens_that_were_added_in_training_are_kept(family, tmp_path, name, options):
    base, tokenizer = family(name), tiny_tokenizer()
    tokenizer.add_tokens(["<tool>", "</tool>"])
    adapter = save_adapter(base, tmp_path / "adapter", tokens=VOCABULARY + 2, **ONE, **options)
    with pytest.raises(UsageError, match=r"it has 293 tokens, and the model 291. .* save that tokenizer"):
        weights_of(adapter)
    tokenizer.save_pretrained(adapter)
    check_against_peft(base, adapter, tmp_path, tokens=VOCABULARY + 2)


def test_log_probabilities_are_those_of_pefts_merged_model(tiny_model, tmp_path):
    adapter, tokens = save_adapter(tiny_model, tmp_path), list(range(5, 285, 7))
    with torch.no_grad():
        theirs = merged_by_peft(tiny_model, adapter).float()(torch.tensor([tokens])).logits[0].log_softmax(1)
    assert (logits_of(adapter, tokens).log_softmax(1) - theirs).abs().max() < 0.02
    assert (logits_of(tiny_model, tokens).log_softmax(1) - theirs).abs().max() > 1


def test_experts_may_have_lora_one_by_one_as_under_transformers_4(family, tmp_path):
    base, module = family("mixtral"), "model.layers.1.block_sparse_moe.experts.2.w3"
    adapter = edit_config(save_adapter(base, tmp_path, **ONE), target_modules=".*1.*experts.2.w3")
    factors = {"lora_A": torch.full((4, 72), 0.25), "lora_B": torch.full((100, 4), 0.5)}
    tensors = {f"base_model.model.{module}.{name}.weight": factor for name, factor in factors.items()}
    save_file(tensors, adapter / "adapter_model.safetensors")
    expected = weights_of(base)
    expected[f"{module}.weight"] += 1
    assert all(torch.equal(weight, expected[name]) for name, weight in weights_of(adapter).items())


@pytest.mark.parametrize("rank", [1, 2, 32, 33, 512])
def test_the_product_of_the_factors_is_exact_so_has_no_order(rank):
    random = np.random.default_rng(rank)
    left, right = (
        random.normal(size=shape) * 2.0 ** random.integers(-12, 12, shape) for shape in [(4, rank), (rank, 4)]
    )
    left[0], right[:, 0] = 1 - 2.0**-20 * random.random((2, rank))  # the largest sum
    left[1] = 0
    left, right = (torch.from_numpy(factor).float() for factor in (left, right))
    rounded = exact_factors(left, right)
    rows, columns = ([[Fraction(x) for x in line] for line in one.tolist()] for one in (rounded[0], rounded[1].T))
    exact = [[sum(a * b for a, b in zip(row, column, strict=True)) for column in columns] for row in rows]
    assert (rounded[0] @ rounded[1]).tolist() == (rounded[0].flip(1) @ rounded[1].flip(0)).tolist() == exact
    assert ((rounded[0] - left).abs() <= left.abs().amax(1, keepdim=True) * 2.0**-22).all()


@pytest.mark.parametrize(("dora", "known"), [(False, "6382a1583b65b396"), (True, "5d740e734d044351")])
def test_merged_weights_have_known_bits(tmp_path, dora, known):
    """Stored runs depend on them. A base in float32 shows every bit of the arithmetic."""
    base = save_tiny(tmp_path / "base", dtype=torch.float32)
    file = save_adapter(base, tmp_path / "adapter", r=24, use_rslora=True, use_dora=dora) / "adapter_model.safetensors"
    bits = np.random.PCG64(0)
    tensors = {}
    for name, old in sorted(load_file(file).items()):
        integers = (bits.random_raw(old.numel()) % 2**32).astype(np.int64) - 2**31
        tensors[name] = torch.from_numpy(integers / 2**34).float().view(old.shape)
    save_file(tensors, file)
    merged = b"".join(weight.numpy().tobytes() for _, weight in sorted(weights_of(file.parent).items()))
    assert hashlib.sha256(merged).hexdigest()[:16] == known


def test_an_adapter_that_diverged_is_refused(tiny_model, tmp_path):
    file = save_adapter(tiny_model, tmp_path, **ONE) / "adapter_model.safetensors"
    tensors = load_file(file)
    tensors[max(tensors)][3, 1] = torch.inf
    save_file(tensors, file)
    with pytest.raises(UsageError, match=r"layers.1.self_attn.o_proj.lora_B.weight in .* has NaN or infinity"):
        weights_of(tmp_path)
