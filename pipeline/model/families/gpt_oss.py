"""gpt-oss: attention sinks, a short window in every other layer, YaRN, and experts with biases and a clamped gate."""

from dataclasses import replace
from typing import ClassVar

from pipeline.model.families import llama
from pipeline.model.layers.expert_tensors import InterleavedExperts
from pipeline.model.layers.parameters import Linear, Vector
from pipeline.model.layers.routed_experts import RoutedExperts
from pipeline.model.layers.self_attention import SelfAttention
from reprise_kernels.interface import ClampedGate


class Family(llama.Family):
    defaults: ClassVar = {
        "attention_bias": True,
        "head_dim": 64,
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
        "sliding_window": 128,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    }
    implements = ("num_experts", "num_local_experts")

    def attention(self, index: int) -> SelfAttention:
        return replace(super().attention(index), sinks=Vector("self_attn.sinks", self.heads.query))

    def slides(self, index: int) -> bool:
        return index % 2 == 0

    def feed_forward(self, index: int) -> RoutedExperts:
        count, top_k = self.config.experts("num_experts" if "num_experts" in self.config else "num_local_experts")
        return RoutedExperts(
            router=Linear(self.width, {"mlp.router": count}, bias=True),
            tensors=InterleavedExperts(),
            width=self.config.size("intermediate_size"),
            top_k=top_k,
            activation=ClampedGate(self.config.factor("swiglu_alpha"), self.config.factor("swiglu_limit")),
        )
