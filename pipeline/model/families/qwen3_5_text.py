"""The text model of Qwen3.5 and 3.6: Gated DeltaNet in most layers, and gated attention in every fourth."""

from dataclasses import replace
from typing import Any, ClassVar

from pipeline.errors import UsageError
from pipeline.model.architecture import Architecture
from pipeline.model.families import llama
from pipeline.model.layers.gated_attention import GatedAttention
from pipeline.model.layers.gated_delta_net import GatedDeltaNet
from pipeline.model.layers.layer import Mixer, RecurrentState
from pipeline.model.layers.parameters import Linear, RMSNorm, Vector
from reprise_kernels.interface import DeltaHeads

LINEAR = "linear_attention"  # in `layer_types`


class Family(llama.Family):
    defaults: ClassVar = {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }
    # Fields that could ask for other arithmetic, with the values that do not.
    fixed: ClassVar[dict[str, tuple[Any, ...]]] = {
        "hidden_act": ("silu", "swish"),
        "output_gate_type": ("silu", "swish"),
        "attn_output_gate": (True,),
        "mamba_ssm_dtype": ("float32",),
    }
    layer_types = (LINEAR, llama.FULL)
    has_head_norms = True

    def architecture(self) -> Architecture:
        for name, values in self.fixed.items():
            if self.config.get(name) not in (None, *values):
                raise UsageError(f"{name}={self.config[name]!r} is not implemented; {values[0]!r} is.")
        return replace(super().architecture(), unused=("mtp.",))  # `heads/mtp.py` reads these

    def norm(self, name: str, width: int) -> RMSNorm:
        return RMSNorm(name, width, offset=1.0)

    def layer_type(self, index: int) -> str:
        if self.config.get("layer_types"):
            return super().layer_type(index)
        return LINEAR if (index + 1) % self.config.size("full_attention_interval", 4) else llama.FULL

    def mixer(self, index: int) -> Mixer:
        if self.layer_type(index) == LINEAR:
            return self.delta_net()
        return GatedAttention(self.attention(index), shared="self_attn.q_proj")

    def delta_net(self) -> GatedDeltaNet:
        heads = DeltaHeads(
            key=self.config.size("linear_num_key_heads"),
            value=self.config.size("linear_num_value_heads"),
            key_size=self.config.size("linear_key_head_dim"),
            value_size=self.config.size("linear_value_head_dim"),
            taps=self.config.size("linear_conv_kernel_dim"),
        )
        if heads.value % heads.key:
            raise UsageError(
                f"linear_num_value_heads ({heads.value}) is no multiple of linear_num_key_heads ({heads.key})."
            )
        values = heads.value * heads.value_size
        parts = {"qkv": heads.channels, "b": heads.value, "a": heads.value, "z": values}
        return GatedDeltaNet(
            state=RecurrentState(heads),
            inputs=Linear(self.width, {f"linear_attn.in_proj_{part}": size for part, size in parts.items()}),
            convolution="linear_attn.conv1d.weight",
            log_rates=Vector("linear_attn.A_log", heads.value),
            step_biases=Vector("linear_attn.dt_bias", heads.value),
            norm=Vector("linear_attn.norm.weight", heads.value_size),
            output=Linear(values, {"linear_attn.out_proj": self.width}),
            eps=self.eps,
        )
