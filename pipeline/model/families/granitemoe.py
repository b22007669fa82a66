"""Granite with routed experts."""

from typing import ClassVar

from pipeline.model.families import granite, llama
from pipeline.model.layers.expert_tensors import StackedExperts
from pipeline.model.layers.parameters import Linear
from pipeline.model.layers.routed_experts import RoutedExperts

_PUBLISHED = StackedExperts("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight")


class Family(granite.Family):
    defaults: ClassVar = {**granite.Family.defaults, "num_local_experts": 8, "num_experts_per_tok": 2}
    implements = ("num_local_experts",)
    layer_types = (llama.FULL,)
    renamed: ClassVar = {
        ".input_linear.weight": ".experts.gate_up_proj",
        ".output_linear.weight": ".experts.down_proj",
        ".router.layer.": ".router.",
    }

    def feed_forward(self, index: int) -> RoutedExperts:
        count, top_k = self.config.experts("num_local_experts")
        published = self.stores(_PUBLISHED.gate_up)
        router = "block_sparse_moe.router.layer" if published else "block_sparse_moe.router"
        return RoutedExperts(
            router=Linear(self.width, {router: count}),
            tensors=_PUBLISHED if published else self.expert_tensors("block_sparse_moe.experts"),
            width=self.config.size("intermediate_size"),
            top_k=top_k,
            activation=self.config.activation(self.activation_field),
        )
