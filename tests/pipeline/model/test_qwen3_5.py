"""What Qwen3.5's configs and checkpoints may hold, beyond the tiny ones of `FAMILIES`."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from pipeline.errors import UsageError
from pipeline.model.architecture import read_architecture
from tests.support.families import QWEN3_5, QWEN3_5_MOE, logits_of, save_family
from tests.support.tiny import SHAPE

TOKENS = list(range(5, 45))
DENSE = SHAPE | QWEN3_5 | {"model_type": "qwen3_5_text"}
SPARSE = SHAPE | QWEN3_5_MOE | {"model_type": "qwen3_5_moe_text"}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (DENSE | {"attn_output_gate": False}, "attn_output_gate=False"),
        (DENSE | {"output_gate_type": "sigmoid"}, "output_gate_type='sigmoid'"),
        (DENSE | {"hidden_act": "gelu_new"}, "hidden_act='gelu_new'"),
        (DENSE | {"mamba_ssm_dtype": "bfloat16"}, "mamba_ssm_dtype='bfloat16'"),
        (DENSE | {"layer_types": ["sliding_attention"] * 3}, "layer_types lists 'sliding_attention'"),
        (DENSE | {"linear_num_value_heads": 3}, r"linear_num_value_heads \(3\) is no multiple"),
        (DENSE | {"num_experts": 4}, "num_experts=4"),
        (SPARSE | {"norm_topk_prob": False}, "norm_topk_prob=False"),
        (SPARSE | {"mlp_only_layers": [1]}, r"mlp_only_layers=\[1\]"),
        (DENSE | {"model_type": "qwen3"}, "layer_types lists 'linear_attention'"),
    ],
)
def test_what_we_would_compute_otherwise_is_refused_by_name(config, named):
    with pytest.raises(UsageError, match=named):
        read_architecture(config)


def test_without_layer_types_the_interval_places_the_attention_layers():
    assert read_architecture(DENSE | {"layer_types": None, "full_attention_interval": 2}) == read_architecture(DENSE)


def test_the_text_config_alone_runs_a_published_checkpoint_and_its_prediction_head_is_passed_over(tmp_path):
    folder = save_family(tmp_path, "qwen3_5")
    expected, tensors = logits_of(folder, TOKENS), load_file(folder / "model.safetensors")
    assert "model.language_model.layers.0.linear_attn.A_log" in tensors
    text = {name: tensor for name, tensor in tensors.items() if "visual" not in name}
    save_file(text | {"mtp.fc.weight": torch.zeros(2, 2)}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())["text_config"] | {"tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    assert torch.equal(logits_of(folder, TOKENS), expected)


def test_stacked_experts_load_beside_a_prediction_head_with_separate_ones(tmp_path):
    """As Qwen3.5-35B-A3B has them."""
    folder, stacked = save_family(tmp_path, "qwen3_5_moe"), tmp_path / "stacked"
    assert "model.language_model.layers.0.mlp.experts.0.up_proj.weight" in load_file(folder / "model.safetensors")
    AutoModelForImageTextToText.from_pretrained(folder).save_pretrained(stacked, save_original_format=False)
    expected, tensors = logits_of(folder, TOKENS), load_file(stacked / "model.safetensors")
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors
    save_file(tensors | {"mtp.layers.0.mlp.experts.0.up_proj.weight": torch.zeros(2, 2)}, folder / "model.safetensors")
    assert torch.equal(logits_of(folder, TOKENS), expected)
