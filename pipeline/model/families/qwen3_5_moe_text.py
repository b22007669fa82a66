"""The text model of Qwen3.5 and 3.6 with routed experts, and one shared expert, in every layer."""

from dataclasses import replace
from typing import ClassVar

from pipeline.model.families import qwen3_5_text, qwen3_moe
from pipeline.model.layers.gated_mlp import GatedMLP
from pipeline.model.layers.layer import FeedForward
from pipeline.model.layers.parameters import Linear
from pipeline.model.layers.routed_experts import SharedExpert


class Family(qwen3_5_text.Family):
    defaults: ClassVar = {
        **qwen3_5_text.Family.defaults,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }
    fixed: ClassVar = {
        **qwen3_5_text.Family.fixed,
        "norm_topk_prob": (True,),
        "mlp_only_layers": ([],),
        "decoder_sparse_step": (1,),
    }
    implements = ("num_experts",)

    def feed_forward(self, index: int) -> FeedForward:
        inner = self.config.size("shared_expert_intermediate_size")
        shared = GatedMLP(
            gate_up=Linear(self.width, {"mlp.shared_expert.gate_proj": inner, "mlp.shared_expert.up_proj": inner}),
            down=Linear(inner, {"mlp.shared_expert.down_proj": self.width}),
            activation="silu",
        )
        return replace(qwen3_moe.experts(self), normalise=True, shared=SharedExpert(shared, "mlp.shared_expert_gate"))
