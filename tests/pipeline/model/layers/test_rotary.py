import numpy as np
import pytest
from transformers import Qwen2Config
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from pipeline.model.architecture import read_architecture
from pipeline.model.layers.rotary import read_rotary, rotary_table


def test_the_table_is_exact_to_float32_at_far_positions():
    table = rotary_table(read_rotary({"rope_theta": 1e6}, 16, 131_072), 131_072)
    angles = np.arange(131_072)[:, None] * 1e6 ** (-np.arange(8) / 8)
    np.testing.assert_allclose(table, np.stack([np.cos(angles), np.sin(angles)], 1), atol=4e-8, rtol=0)


QWEN = {"model_type": "qwen2", "hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
QWEN |= {"intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8, "max_position_embeddings": 32_768}


@pytest.mark.parametrize(
    ("options", "context"),
    [
        ({"factor": 4.0, "original_max_position_embeddings": 32_768}, 131_072),
        ({"factor": 4.0}, 32_768),
        ({"factor": None, "original_max_position_embeddings": 4096}, 32_768),
        ({"factor": 8.0, "original_max_position_embeddings": 4096, "truncate": False, "beta_fast": 16}, 32_768),
        ({"factor": 2.0, "mscale": 1.0, "mscale_all_dim": 0.5, "beta_slow": 2}, 32_768),
        ({"factor": 2.0, "attention_factor": 0.8, "partial_rotary_factor": 0.5}, 32_768),
    ],
)
def test_yarn_has_the_frequencies_and_the_scale_of_transformers(options, context):
    config = QWEN | {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", **options}}
    model = read_architecture(config)
    frequencies, scale = ROPE_INIT_FUNCTIONS["yarn"](Qwen2Config(**config))
    rotary = model.layers[0].mixer.rotary
    np.testing.assert_allclose(2 * np.pi * np.array(rotary.turns), frequencies, rtol=2e-6)
    assert (rotary.scale, model.max_context) == (pytest.approx(scale), context)


@pytest.mark.parametrize("model_type", ["gpt_oss", "ministral3", "gemma4_text"])
def test_null_rope_parameters_are_the_familys_own_as_in_transformers(model_type):
    config = QWEN | {"model_type": model_type}
    assert read_architecture(config | {"rope_parameters": None}) == read_architecture(config)
