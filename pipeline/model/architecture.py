"""What the decoder needs to know of a model, and how that is read from its config.json."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.errors import UsageError
from pipeline.model.families import MODEL_TYPES, find_family
from pipeline.model.layers.layer import Layer
from pipeline.model.layers.parameters import Linear, RMSNorm, Shapes
from reprise_kernels.interface import Heads

# Fields that change the arithmetic when they are set, in ways that no layer implements.
_NOT_IMPLEMENTED = (
    "attn_logit_softcapping",
    "clip_qkv",
    "final_logit_softcapping",
    "lm_head_bias",
    "mlp_bias",
    "rope_interleaved",
    "use_bidirectional_attention",
)
_SUPPORTED = f"Supported are dense, unquantised checkpoints with a model_type of {', '.join(MODEL_TYPES)}."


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
        """One KV cache serves all layers, so they must agree."""
        (heads,) = {layer.mixer.state.heads for layer in self.layers}
        return heads

    @property
    def kv_bytes(self) -> int:
        """For one token."""
        return sum(layer.mixer.state.token_bytes for layer in self.layers)

    @property
    def weight_bytes(self) -> int:
        """Of the matrices, in 16 bits."""
        return 2 * sum(math.prod(shape) for shape in self.shapes().values() if len(shape) > 1)

    def layer_prefix(self, index: int) -> str:
        return f"model.layers.{index}."

    def shapes(self) -> Shapes:
        """Every tensor that the checkpoint must have."""
        shapes = self.embedding.shapes()
        if not self.tied:
            shapes |= self.head.shapes()
        for index, layer in enumerate(self.layers):
            shapes |= {self.layer_prefix(index) + name: shape for name, shape in layer.shapes().items()}
        return shapes | self.final_norm.shapes()


def read_architecture(config: Mapping[str, Any], max_context: int | None = None) -> Architecture:
    """Raises UsageError, naming the field, for whatever the decoder would not compute as transformers does."""
    model_type = config.get("model_type")
    if quantisation := config.get("quantization_config") or config.get("quantization"):
        method = quantisation.get("quant_method", "unnamed method")
        raise UsageError(f"the checkpoint is quantised (quantization_config: {method}). {_SUPPORTED}")
    for name in ("num_local_experts", "num_experts", "n_routed_experts"):
        if config.get(name):
            raise UsageError(f"{model_type} is a mixture of experts ({name}={config[name]}). {_SUPPORTED}")
    if model_type not in MODEL_TYPES:
        raise UsageError(f"model_type {model_type!r} is not implemented. {_SUPPORTED}")
    for name in config.get("architectures") or ():
        if not name.endswith("ForCausalLM"):
            raise UsageError(f"architectures lists {name}, which is not a causal language model.")
    for name in _NOT_IMPLEMENTED:
        if config.get(name):
            raise UsageError(f"{name}={config[name]!r} is not implemented.")
    family = find_family(model_type)
    return family(config, max_context).architecture()
