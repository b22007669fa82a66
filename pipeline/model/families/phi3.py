"""Phi-3 and Phi-4: Mistral's layers, with queries, keys and values in one tensor, and gate and up in another."""

from dataclasses import replace
from typing import Any, ClassVar

from pipeline.model.families import mistral
from pipeline.model.layers.gated_mlp import GatedMLP
from pipeline.model.layers.parameters import Linear
from pipeline.model.layers.self_attention import SelfAttention


class Family(mistral.Family):
    defaults: ClassVar = {
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
    }

    def attention(self, index: int) -> SelfAttention:
        attention = super().attention(index)
        return replace(attention, qkv=Linear(self.width, {"self_attn.qkv_proj": attention.qkv.outputs}))

    def mlp(self, widening: int = 1) -> GatedMLP:
        mlp = super().mlp(widening)
        return replace(mlp, gate_up=Linear(self.width, {"mlp.gate_up_proj": mlp.gate_up.outputs}))

    def rotary_parameters(self, layer_type: str) -> dict[str, Any]:
        """transformers lets Phi's own field overrule the one among the rotary parameters."""
        name = "original_max_position_embeddings"
        parameters = super().rotary_parameters(layer_type) | {name: self.config[name]}
        if "yarn" in (parameters.get("rope_type"), parameters.get("type")):  # Phi's early name for LongRoPE
            parameters["rope_type"] = "longrope"
        return parameters
