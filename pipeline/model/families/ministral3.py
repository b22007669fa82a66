"""Ministral 3 and Devstral 2: Mistral with YaRN, and with queries that grow at far positions."""

from dataclasses import replace
from typing import ClassVar

from pipeline.model.config_json import ConfigJson
from pipeline.model.families import llama, mistral
from pipeline.model.layers.rotary import QueryScale
from pipeline.model.layers.self_attention import SelfAttention


class Family(mistral.Family):
    defaults: ClassVar = {
        "head_dim": 128,
        "max_position_embeddings": 262_144,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16_384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    }

    def attention(self, index: int) -> SelfAttention:
        parameters = ConfigJson(self.rotary_parameters(llama.FULL))
        period = parameters.size("original_max_position_embeddings")
        scale = QueryScale(float(parameters["llama_4_scaling_beta"]), period)
        return replace(super().attention(index), query_scale=scale)

    def layer_type(self, index: int) -> str:
        """transformers gives every layer the window, if there is one, whatever `layer_types` says."""
        return llama.SLIDING
