"""Gemma 3: local and global layers, scaled embeddings, and a norm after each part of a layer as well as before it."""

import math
from dataclasses import replace
from typing import Any, ClassVar

from pipeline.model.architecture import Architecture
from pipeline.model.families import llama
from pipeline.model.layers.layer import Layer
from pipeline.model.layers.parameters import RMSNorm


class Family(llama.Family):
    defaults: ClassVar = {
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }
    activation_field = "hidden_activation"
    has_head_norms = True

    def architecture(self) -> Architecture:
        return replace(super().architecture(), embedding_scale=math.sqrt(self.width))

    def layer(self, index: int) -> Layer:
        return replace(
            super().layer(index),
            post_mixer_norm=self.norm("post_attention_layernorm", self.width),
            feed_forward_norm=self.norm("pre_feedforward_layernorm", self.width),
            post_feed_forward_norm=self.norm("post_feedforward_layernorm", self.width),
        )

    def norm(self, name: str, width: int) -> RMSNorm:
        return RMSNorm(name, width, offset=1.0)

    def attention_scale(self) -> float:
        return 1 / math.sqrt(self.config.factor("query_pre_attn_scalar"))

    def slides(self, index: int) -> bool:
        return (index + 1) % self.config.get("sliding_window_pattern", 6) != 0

    def rotary_parameters(self, layer_type: str) -> dict[str, Any]:
        """Local layers have a base of their own, and `rope_scaling` does not apply to them."""
        if layer_type == llama.FULL:
            return super().rotary_parameters(layer_type)
        parameters = self.config.get("rope_parameters") or {}
        return {"rope_theta": self.config["rope_local_base_freq"], **parameters.get(layer_type, {})}
