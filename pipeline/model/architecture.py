"""What the decoder needs to know of a model, and how that is read from its config.json."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pipeline.errors import UsageError
from pipeline.model.cache_layout import CacheLayout, lay_out
from pipeline.model.families import MODEL_TYPES, find_family
from pipeline.model.heads.draft_head import DraftHead
from pipeline.model.layers.layer import Layer
from pipeline.model.layers.parameters import Linear, RMSNorm, Shapes
from pipeline.model.layers.routed_experts import ExpertsBesideMLP, RoutedExperts
from reprise_kernels.interface import Heads

# Fields that change the arithmetic when they are set. Each is refused, unless the family `implements` it.
_OPTIONS = (
    "attn_logit_softcapping",
    "clip_qkv",
    "final_logit_softcapping",
    "lm_head_bias",
    "mlp_bias",
    "n_routed_experts",
    "num_experts",
    "num_local_experts",
    "per_layer_config",
    "rope_interleaved",
    "use_bidirectional_attention",
)
_SUPPORTED = f"Supported are checkpoints with a model_type of {', '.join(MODEL_TYPES)}."


@dataclass(frozen=True)
class Architecture:
    embedding: Linear
    layers: tuple[Layer, ...]
    final_norm: RMSNorm
    head: Linear
    tied: bool  # the embedding serves as the head, which need not be stored
    max_context: int
    eps: float  # of the norms that the decoder runs: each layer's own, and the final one
    embedding_scale: float = 1.0
    logits_divisor: float = 1.0
    logits_cap: float | None = None  # logits = cap * tanh(logits / cap)
    shared: Shapes = field(default_factory=dict)  # tensors outside the layers, of which each layer reads its part
    unused: tuple[str, ...] = ()  # how the names begin of stored tensors that generating text does not need
    renamed: dict[str, str] = field(default_factory=dict)  # parts of stored names, and what transformers makes of them
    draft_head: DraftHead | None = None  # that drafts for it. Its tensors are no part of `shapes`.

    @property
    def vocabulary(self) -> int:
        return self.embedding.outputs

    @property
    def width(self) -> int:
        return self.embedding.inputs

    @property
    def mlp_width(self) -> int:
        return max(layer.feed_forward.width for layer in self.layers)

    @property
    def heads(self) -> Heads:
        """Of the first attention layer."""
        return self.cache_layout.groups[0].heads

    @property
    def has_experts(self) -> bool:
        return any(map(self.experts_of, self.layers))

    @cached_property
    def cache_layout(self) -> CacheLayout:
        """A draft head's layers follow the model's."""
        states = [layer.mixer.state for layer in self.layers]
        return lay_out([*states, *self.draft_head.states] if self.draft_head else states)

    @property
    def kv_bytes(self) -> int:
        """For one token, while every layer holds it."""
        return len(self.cache_layout.groups) * self.cache_layout.token_bytes

    @property
    def weight_bytes(self) -> int:
        """Of the matrices, in 16 bits."""
        return 2 * sum(math.prod(shape) for shape in self.shapes().values() if len(shape) > 1)

    def layer_prefix(self, index: int) -> str:
        return f"model.layers.{index}."

    @staticmethod
    def experts_of(layer: Layer) -> RoutedExperts | None:
        feed_forward = layer.feed_forward
        if isinstance(feed_forward, ExpertsBesideMLP):
            return feed_forward.experts
        return feed_forward if isinstance(feed_forward, RoutedExperts) else None

    def passes_over(self, name: str) -> bool:
        """Whether a tensor that is not among `shapes` may go unused. transformers ignores rotary frequencies."""
        return name.startswith(self.unused) or name.endswith("rotary_emb.inv_freq")

    def shapes(self) -> Shapes:
        """Every tensor that the checkpoint must have."""
        shapes = self.embedding.shapes() | self.shared
        if not self.tied:
            shapes |= self.head.shapes()
        for index, layer in enumerate(self.layers):
            shapes |= {self.layer_prefix(index) + name: shape for name, shape in layer.shapes().items()}
        return shapes | self.final_norm.shapes()


def read_architecture(
    config: Mapping[str, Any], max_context: int | None = None, tensors: Collection[str] = ()
) -> Architecture:
    """Raises UsageError, naming the field, for whatever the decoder would not compute as transformers does.

    `tensors` are the names in the checkpoint, once they are known.
    """
    model_type = config.get("model_type")
    if model_type not in MODEL_TYPES:
        raise UsageError(f"model_type {model_type!r} is not implemented. {_SUPPORTED}")
    for name in config.get("architectures") or ():
        if not name.endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise UsageError(f"architectures lists {name}, which is not a causal language model.")
    model = read_text_model(config, max_context, tensors)
    _ = model.cache_layout  # it refuses some layers, and must do so before the weights are fetched
    return model


def read_text_model(config: Mapping[str, Any], max_context: int | None, tensors: Collection[str]) -> Architecture:
    """From a whole config.json, or from its `text_config`."""
    family = find_family(config["model_type"])
    for name in _OPTIONS:
        if config.get(name) and name not in family.implements:
            raise UsageError(f"{name}={config[name]!r} is not implemented for {config['model_type']}.")
    if config.get("is_causal") is False:
        raise UsageError("is_causal=False is not implemented: a token attends to earlier ones only.")
    return family(config, max_context, tensors).architecture()
