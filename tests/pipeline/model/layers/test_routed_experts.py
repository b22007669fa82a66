"""The expert families in each layout of their tensors."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipeline.errors import UsageError
from pipeline.model.architecture import read_architecture
from pipeline.model.checkpoint import resolve
from pipeline.model.model_config import ModelConfig
from tests.support.families import FAMILIES, logits_of, save_family
from tests.support.near_ties import RouterMargins
from tests.support.tiny import SHAPE, save_tiny

TOKENS = list(range(5, 285, 4))
PUBLISHED = {
    "granitemoe": "model.layers.1.block_sparse_moe.input_linear.weight",
    "mixtral": "model.layers.1.block_sparse_moe.experts.3.w3.weight",
    "qwen3_moe": "model.layers.1.mlp.experts.17.up_proj.weight",
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_published_layout_and_transformers_own_give_the_same_bits(tmp_path, name):
    folder = save_family(tmp_path, name)
    assert PUBLISHED[name] in load_file(folder / "model.safetensors")
    expected = logits_of(folder, TOKENS)
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(tmp_path / "own", save_original_format=False)
    AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path / "own")
    assert PUBLISHED[name] not in load_file(tmp_path / "own/model.safetensors")
    assert torch.equal(logits_of(tmp_path / "own", TOKENS), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"norm_topk_prob": False, "use_sliding_window": True, "sliding_window": 9, "attention_bias": True},
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ],
)
def test_qwens_other_options_match_transformers(tmp_path, options):
    folder = save_tiny(tmp_path, "qwen3_moe", **FAMILIES["qwen3_moe"][1] | options)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad(), RouterMargins() as routers:
        expected = model(torch.tensor([TOKENS])).logits[0].log_softmax(1)
    differences = (logits_of(folder, TOKENS).log_softmax(1) - expected)[: routers.first_tie()]
    assert len(differences) > 20
    assert differences.abs().max() < 0.02


def test_a_missing_expert_is_refused_by_its_stored_name(tmp_path):
    file = save_family(tmp_path, "mixtral") / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(file).items() if name != PUBLISHED["mixtral"]}, file)
    with pytest.raises(UsageError, match=f"lack {PUBLISHED['mixtral']}"):
        resolve(ModelConfig(str(tmp_path)))


def test_more_experts_for_a_token_than_there_are_is_refused():
    with pytest.raises(UsageError, match=r"num_experts_per_tok \(5\) is more than num_local_experts \(4\)"):
        read_architecture(SHAPE | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 5})
