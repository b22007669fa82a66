"""Llama. The other families derive from it, and override what differs."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from pipeline.errors import UsageError
from pipeline.model.architecture import Architecture
from pipeline.model.config_json import ConfigJson
from pipeline.model.layers.expert_tensors import ExpertTensors, SeparateExperts, StackedExperts
from pipeline.model.layers.gated_mlp import GatedMLP
from pipeline.model.layers.layer import FeedForward, KVState, Layer, Mixer
from pipeline.model.layers.parameters import Linear, RMSNorm
from pipeline.model.layers.rotary import Rotary, read_rotary, stretched_context
from pipeline.model.layers.self_attention import SelfAttention
from reprise_kernels.interface import Heads

SLIDING, FULL = "sliding_attention", "full_attention"  # the entries of `layer_types`
_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 2048}
_ROTARY_FIELDS = ("rope_theta", "partial_rotary_factor", "max_position_embeddings", "original_max_position_embeddings")


class Family:
    # What transformers assumes for a field that is left out, where that differs from `_DEFAULTS`.
    defaults: ClassVar[dict[str, Any]] = {}
    implements: ClassVar[tuple[str, ...]] = ()  # of the options that `architecture.py` otherwise refuses
    activation_field = "hidden_act"
    layer_types: ClassVar[tuple[str, ...]] = (SLIDING, FULL)  # what the field of that name may list
    has_head_norms = False  # an RMSNorm on each query and key head
    renamed: ClassVar[dict[str, str]] = {}  # parts of published names, and what transformers makes of them as it loads

    def __init__(self, config: Mapping[str, Any], max_context: int | None, tensors: Collection[str] = ()) -> None:
        self.config = ConfigJson({**_DEFAULTS, **self.defaults, **config})
        if self.config.get("rope_parameters") is None:  # to transformers, null means the family's own
            self.config["rope_parameters"] = self.defaults.get("rope_parameters")
        self.tensors = tensors
        self.width = self.config.size("hidden_size")
        self.heads = self.config.heads()
        self.context = self.config.context(max_context, stretched_context(self.rotary_parameters(FULL)))
        self.eps = float(self.config["rms_norm_eps"])

    def architecture(self) -> Architecture:
        vocabulary = self.config.size("vocab_size")
        return Architecture(
            embedding=Linear(self.width, {"model.embed_tokens": vocabulary}),
            layers=tuple(self.layer(index) for index in range(self.config.size("num_hidden_layers"))),
            final_norm=self.norm("model.norm", self.width),
            head=Linear(self.width, {"lm_head": vocabulary}),
            tied=bool(self.config.get("tie_word_embeddings")),
            max_context=self.context,
            eps=self.eps,
            renamed=self.renamed,
        )

    def layer(self, index: int) -> Layer:
        return Layer(
            mixer_norm=self.norm("input_layernorm", self.width),
            mixer=self.mixer(index),
            feed_forward_norm=self.norm("post_attention_layernorm", self.width),
            feed_forward=self.feed_forward(index),
        )

    def norm(self, name: str, width: int) -> RMSNorm:
        return RMSNorm(name, width)

    def stores(self, name: str) -> bool:
        """Whether the checkpoint has a tensor of this name in any layer."""
        return any(stored.startswith("model.layers.") and stored.endswith(f".{name}") for stored in self.tensors)

    def expert_tensors(self, prefix: str = "mlp.experts") -> ExpertTensors:
        """Stacked, as transformers 5 holds them, unless they are stored one by one, as most quantisers need them."""
        if self.stores(f"{prefix}.0.up_proj.weight"):
            return SeparateExperts(prefix)
        return StackedExperts(f"{prefix}.gate_up_proj", f"{prefix}.down_proj")

    def feed_forward(self, index: int) -> FeedForward:
        return self.mlp()

    def mlp(self, widening: int = 1) -> GatedMLP:
        inner = self.config.size("intermediate_size") * widening
        return GatedMLP(
            gate_up=Linear(self.width, {"mlp.gate_proj": inner, "mlp.up_proj": inner}),
            down=Linear(inner, {"mlp.down_proj": self.width}),
            activation=self.config.activation(self.activation_field),
        )

    def mixer(self, index: int) -> Mixer:
        return self.attention(index)

    def attention(self, index: int) -> SelfAttention:
        heads = self.layer_heads(index)
        query, kv = heads.query * heads.size, heads.kv * heads.size
        qkv = {"self_attn.q_proj": query, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        head_norms = self.norm("self_attn.q_norm", heads.size), self.norm("self_attn.k_norm", heads.size)
        return SelfAttention(
            state=KVState(heads, self.window(index)),
            qkv=Linear(self.width, qkv, self.has_bias("qkv")),
            output=Linear(query, {"self_attn.o_proj": self.width}, self.has_bias("output")),
            rotary=self.rotary(index),
            scale=self.attention_scale(),
            head_norms=head_norms if self.has_head_norms else None,
            eps=self.eps,
        )

    def layer_heads(self, index: int) -> Heads:
        return self.heads

    def has_bias(self, projection: str) -> bool:
        """Whether attention's "qkv" or "output" projection has one."""
        return bool(self.config.get("attention_bias"))

    def attention_scale(self) -> float:
        return 1 / math.sqrt(self.heads.size)

    def slides(self, index: int) -> bool:
        """Whether the layer has a sliding window, in a config that has no `layer_types`."""
        return False

    def layer_type(self, index: int) -> str:
        listed = self.config.get("layer_types")
        if not listed:
            return SLIDING if self.slides(index) else FULL
        if listed[index] not in self.layer_types:
            raise UsageError(f"layer_types lists {listed[index]!r}, which is not implemented.")
        return listed[index]

    def window(self, index: int) -> int:
        """0 if the layer sees the whole context."""
        if self.layer_type(index) == FULL:
            return 0
        window = self.config.size("sliding_window", self.context)
        return window if window < self.context else 0

    def rotary(self, index: int) -> Rotary | None:
        return read_rotary(self.rotary_parameters(self.layer_type(index)), self.layer_heads(index).size, self.context)

    def rotary_parameters(self, layer_type: str) -> dict[str, Any]:
        """transformers 4 wrote fields and `rope_scaling`; 5 writes `rope_parameters`, whole or by layer type."""
        fields = {name: self.config[name] for name in _ROTARY_FIELDS if self.config.get(name) is not None}
        parameters = self.config.get("rope_parameters") or {}
        return fields | (self.config.get("rope_scaling") or parameters.get(layer_type, parameters))
