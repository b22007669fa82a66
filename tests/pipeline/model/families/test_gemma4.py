"""What sets Gemma 4's published checkpoints apart from those that transformers saves today."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from pipeline.errors import UsageError
from pipeline.model.architecture import read_architecture
from tests.pipeline.model.test_decoder import assert_matches
from tests.support.families import FAMILIES, YARN, logits_of, save_family
from tests.support.tiny import SHAPE, save_tiny

SMALL = SHAPE | FAMILIES["gemma4-small"][1] | {"model_type": "gemma4_text"}


def test_the_global_layers_fields_mean_what_per_layer_config_does():
    published = SMALL | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    own = {"head_dim": 32, "num_key_value_heads": 1}
    saved = SMALL | {"attention_k_eq_v": True, "global_head_dim": 512, "per_layer_config": {"01": own, "03": own}}
    assert read_architecture(published) == read_architecture(saved)
    assert read_architecture(published | {"attention_k_eq_v": False}) == read_architecture(SMALL)


def test_a_layer_that_shares_keys_may_store_matrices_for_them_all_the_same(tmp_path):
    folder, tokens = save_family(tmp_path, "gemma4-small"), list(range(5, 25))
    assert "per_layer_config" in json.loads((folder / "config.json").read_text())
    expected, weights = logits_of(folder, tokens), load_file(folder / "model.safetensors")
    spare = {f"model.layers.2.self_attn.{name}.weight": torch.ones(2) for name in ("k_proj", "v_proj", "k_norm")}
    (folder / "model.safetensors").unlink()  # `weights` maps it
    save_file(weights | spare, folder / "model.safetensors")
    assert torch.equal(logits_of(folder, tokens), expected)


def test_yarn_in_the_local_layers_matches_transformers(tmp_path):
    rotary = {"sliding_attention": YARN, "full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    config = FAMILIES["gemma4-small"][1] | {"rope_parameters": rotary}
    assert_matches(save_tiny(tmp_path, "gemma4_text", **config), list(range(5, 45)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention='all' is not implemented"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50.0 is not implemented"),
        ({"per_layer_config": {"1": {"sliding_window": 3}}}, "sliding_window in per_layer_config is not implemented"),
        ({"num_kv_shared_layers": 3}, "num_kv_shared_layers leaves no full_attention layer"),
        ({"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input=100"),
        ({"final_logit_softcapping": -1}, "final_logit_softcapping must be a positive number"),
        ({"rope_scaling": YARN}, "rope_scaling is not implemented for Gemma 4"),
        ({"rope_parameters": YARN}, "rope_parameters has no entry for full_attention"),
        ({"enable_moe_block": True}, "num_experts must be a positive integer"),
    ],
)
def test_what_is_not_implemented_or_does_not_add_up_is_refused_by_name(changes, message):
    with pytest.raises(UsageError, match=message):
        read_architecture(SMALL | changes)
