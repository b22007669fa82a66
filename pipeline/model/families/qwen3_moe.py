"""Qwen3 with routed experts, in the layers that the config does not keep dense. A window applies to every layer."""

from typing import ClassVar

from pipeline.model.families import llama, qwen3
from pipeline.model.layers.layer import FeedForward
from pipeline.model.layers.parameters import Linear
from pipeline.model.layers.routed_experts import RoutedExperts


class Family(qwen3.Family):
    defaults: ClassVar = {
        "max_position_embeddings": 32_768,
        "sliding_window": 4096,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    }
    implements = ("num_experts", "num_local_experts")

    def feed_forward(self, index: int) -> FeedForward:
        listed = index in (self.config.get("mlp_only_layers") or ())
        return self.mlp() if listed or (index + 1) % self.config.size("decoder_sparse_step", 1) else experts(self)

    def layer_type(self, index: int) -> str:
        return llama.SLIDING if self.config.get("use_sliding_window") else llama.FULL


def experts(family: llama.Family) -> RoutedExperts:
    """Qwen's, which its later families share. transformers 5 saves `num_experts` under another name."""
    config = family.config
    count, top_k = config.experts("num_local_experts" if "num_local_experts" in config else "num_experts")
    return RoutedExperts(
        router=Linear(family.width, {"mlp.gate": count}),
        tensors=family.expert_tensors(),
        width=config.size("moe_intermediate_size"),
        top_k=top_k,
        activation=config.activation(family.activation_field),
        normalise=bool(config.get("norm_topk_prob")),
    )
