"""Gemma 4: Gemma 3's four norms, wider heads in the global layers, normed values, and a factor after each layer.

The small sizes add per-layer embeddings, and their last layers read earlier ones' keys and values. The large sizes use
a global layer's keys as its values, and one has experts beside the MLP.
"""

from dataclasses import replace
from typing import Any, ClassVar

from pipeline.errors import UsageError
from pipeline.model.architecture import Architecture
from pipeline.model.config_json import ConfigJson
from pipeline.model.families import gemma3_text, llama
from pipeline.model.layers.gated_mlp import GatedMLP
from pipeline.model.layers.layer import Branch, FeedForward, Layer
from pipeline.model.layers.parameters import Linear, Vector
from pipeline.model.layers.per_layer_input import PerLayerInput, PerLayerTables
from pipeline.model.layers.routed_experts import ExpertsBesideMLP, RoutedExperts
from pipeline.model.layers.self_attention import SelfAttention
from reprise_kernels.interface import Heads


class Family(gemma3_text.Family):
    defaults: ClassVar = {
        **gemma3_text.Family.defaults,
        "vocab_size": 262_144,
        "sliding_window": 512,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262_144,
        "num_kv_shared_layers": 0,
        "rope_parameters": {
            llama.SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            llama.FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        },
    }
    implements = ("final_logit_softcapping", "num_experts", "per_layer_config", "use_bidirectional_attention")
    norm = llama.Family.norm

    def architecture(self) -> Architecture:
        if (bidirectional := self.config.get("use_bidirectional_attention")) not in (None, False, "vision"):
            raise UsageError(f"use_bidirectional_attention={bidirectional!r} is not implemented; 'vision' is.")
        model, tables = super().architecture(), self._per_layer_tables()
        sharing = [model.layer_prefix(index) for index in range(len(model.layers)) if self._shares_kv(index)]
        return replace(
            model,
            logits_cap=self.config.get("final_logit_softcapping") and self.config.factor("final_logit_softcapping"),
            shared=tables.shapes() if tables else {},
            unused=tuple(f"{layer}self_attn.{name}." for layer in sharing for name in ("k_proj", "v_proj", "k_norm")),
        )

    def layer(self, index: int) -> Layer:
        layer = replace(super().layer(index), scale=Vector("layer_scalar", 1))
        if not (tables := self._per_layer_tables()):
            return layer
        per_layer_input = PerLayerInput(
            tables=tables,
            index=index,
            gate=Linear(self.width, {"per_layer_input_gate": tables.norm.width}),
            down=Linear(tables.norm.width, {"per_layer_projection": self.width}),
            activation=self.config.activation(self.activation_field),
            eps=self.eps,
        )
        return replace(layer, extra=Branch(None, per_layer_input, self.norm("post_per_layer_input_norm", self.width)))

    def _per_layer_tables(self) -> PerLayerTables | None:
        if not self.config["hidden_size_per_layer_input"]:
            return None
        width, vocabulary = map(self.config.size, ("hidden_size_per_layer_input", "vocab_size_per_layer_input"))
        if vocabulary < self.config.size("vocab_size"):
            raise UsageError(f"vocab_size_per_layer_input={vocabulary}, under vocab_size, is not implemented.")
        all_layers = width * self.config.size("num_hidden_layers")
        return PerLayerTables(
            table=Linear(all_layers, {"model.embed_tokens_per_layer": vocabulary}),
            projection=Linear(self.width, {"model.per_layer_model_projection": all_layers}),
            norm=self.norm("model.per_layer_projection_norm", width),
        )

    def feed_forward(self, index: int) -> FeedForward:
        doubled = bool(self.config.get("use_double_wide_mlp")) and self._shares_kv(index)
        mlp = self.mlp(widening=2 if doubled else 1)
        return self._with_experts(mlp) if self.config.get("enable_moe_block") else mlp

    def _with_experts(self, mlp: GatedMLP) -> ExpertsBesideMLP:
        count, top_k = self.config.experts("num_experts", "top_k_experts")
        experts = RoutedExperts(
            router=Linear(self.width, {"router.proj": count}),
            tensors=self.expert_tensors("experts"),
            width=self.config.size("moe_intermediate_size"),
            top_k=top_k,
            activation=mlp.activation,
            scales="router.per_expert_scale",
        )
        return ExpertsBesideMLP(
            mlp=mlp,
            experts=experts,
            router_scale="router.scale",
            experts_norm=self.norm("pre_feedforward_layernorm_2", self.width),
            post_mlp_norm=self.norm("post_feedforward_layernorm_1", self.width),
            post_experts_norm=self.norm("post_feedforward_layernorm_2", self.width),
            eps=self.eps,
        )

    def attention(self, index: int) -> SelfAttention:
        attention = replace(super().attention(index), norms_values=True)
        if self._shares_kv(index):
            return attention.reading_kv_of(self._kv_source(index))
        return attention.with_keys_as_values() if self._keys_are_values(index) else attention

    def _shares_kv(self, index: int) -> bool:
        return index >= self.config.size("num_hidden_layers") - self.config["num_kv_shared_layers"]

    def _kv_source(self, index: int) -> int:
        """The last layer of the same type that has keys and values of its own."""
        for source in reversed(range(index)):
            if not self._shares_kv(source) and self.layer_type(source) == self.layer_type(index):
                return source
        raise UsageError(f"num_kv_shared_layers leaves no {self.layer_type(index)} layer with keys of its own.")

    def _keys_are_values(self, index: int) -> bool:
        return bool(self.config.get("attention_k_eq_v")) and self.layer_type(index) == llama.FULL

    def layer_heads(self, index: int) -> Heads:
        """Published configs have fields for the global layers. transformers now saves `per_layer_config` instead."""
        own = {}
        if "per_layer_config" in self.config:
            own = {int(layer): own for layer, own in (self.config["per_layer_config"] or {}).items()}.get(index, {})
        elif self.layer_type(index) == llama.FULL:
            own = {"head_dim": self.config["global_head_dim"]}
            if self._keys_are_values(index) and self.config.get("num_global_key_value_heads"):
                own["num_key_value_heads"] = self.config["num_global_key_value_heads"]
        if others := sorted(own.keys() - {"head_dim", "num_key_value_heads"}):
            raise UsageError(f"{others[0]} in per_layer_config is not implemented.")
        return ConfigJson(self.config | own).heads()

    def attention_scale(self) -> float:
        return 1.0

    def layer_type(self, index: int) -> str:
        """transformers makes the last layer global, whatever the config says."""
        return llama.FULL if index == self.config.size("num_hidden_layers") - 1 else super().layer_type(index)

    def rotary_parameters(self, layer_type: str) -> dict[str, Any]:
        if self.config.get("rope_scaling"):
            raise UsageError("rope_scaling is not implemented for Gemma 4. Set rope_parameters, by layer type.")
        if layer_type not in self.config["rope_parameters"]:
            raise UsageError(f"rope_parameters has no entry for {layer_type}.")
        limit = {"max_position_embeddings": self.config["max_position_embeddings"]}
        return limit | self.config["rope_parameters"][layer_type]
