"""Mixtral: Mistral with routed experts, and with no window unless the config has one."""

from typing import ClassVar

from pipeline.model.families import llama, mistral
from pipeline.model.layers.expert_tensors import SeparateExperts
from pipeline.model.layers.parameters import Linear
from pipeline.model.layers.routed_experts import RoutedExperts

_PUBLISHED = SeparateExperts("block_sparse_moe.experts", gate="w1", up="w3", down="w2")


class Family(mistral.Family):
    defaults: ClassVar = {
        **mistral.Family.defaults,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    implements = ("num_experts", "num_local_experts")
    renamed: ClassVar = {".block_sparse_moe.": ".mlp."}

    def feed_forward(self, index: int) -> RoutedExperts:
        count, top_k = self.config.experts("num_experts" if "num_experts" in self.config else "num_local_experts")
        published = self.stores("block_sparse_moe.gate.weight")
        return RoutedExperts(
            router=Linear(self.width, {"block_sparse_moe.gate" if published else "mlp.gate": count}),
            tensors=_PUBLISHED if published else self.expert_tensors(),
            width=self.config.size("intermediate_size"),
            top_k=top_k,
            activation=self.config.activation(self.activation_field),
        )

    def layer_type(self, index: int) -> str:
        """transformers gives every layer the window, if there is one, whatever `layer_types` says."""
        return llama.SLIDING
