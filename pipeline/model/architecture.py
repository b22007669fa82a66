"""What the decoder needs to know of a model, read from its config.json. A family is a few lines here."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pipeline.errors import UsageError
from pipeline.model.rotary import Rotary, read_rotary
from reprise_kernels.interface import Activation, Heads

Config = Mapping[str, Any]
SLIDING, FULL = "sliding_attention", "full_attention"


class LayerKind(NamedTuple):
    window: int  # 0 is all
    rotary: Rotary | None


@dataclass(frozen=True)
class Family:
    """How a `model_type` differs from Llama."""

    defaults: Config = field(default_factory=dict)  # what transformers assumes for a field that is left out
    slides: Callable[[Config, int], bool] = lambda config, layer: False  # if `layer_types` does not say
    rotates: Callable[[Config, int], bool] = lambda config, layer: True
    biases: Callable[[Config], tuple[str, ...]] = lambda config: ("qkv", "o") if config.get("attention_bias") else ()
    head_norms: bool = False  # RMSNorm on each query and key head
    fused: bool = False  # stores q, k and v as one matrix, and gate and up as another
    gemma: bool = False  # scaled embeddings, norm weights less one, and a norm after attention and after the MLP


def _qwen_slides(config: Config, layer: int) -> bool:
    return bool(config.get("use_sliding_window")) and layer >= config.get("max_window_layers", 28)


def _smollm3_rotates(config: Config, layer: int) -> bool:
    listed = config.get("no_rope_layers")
    return bool(listed[layer] if listed else (layer + 1) % config.get("no_rope_layer_interval", 4))


_QWEN = {"max_position_embeddings": 32_768, "sliding_window": 4096, "num_key_value_heads": 32}
FAMILIES = {
    "llama": Family(),
    "mistral": Family(
        {"sliding_window": 4096, "max_position_embeddings": 131_072, "num_key_value_heads": 8},
        slides=lambda config, layer: True,
        biases=lambda config: (),
    ),
    "qwen2": Family(_QWEN, slides=_qwen_slides, biases=lambda config: ("qkv",)),
    "qwen3": Family(_QWEN | {"head_dim": 128}, slides=_qwen_slides, head_norms=True),
    "phi3": Family(
        {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
        slides=lambda config, layer: True,
        biases=lambda config: (),
        fused=True,
    ),
    "gemma3_text": Family(
        {
            "vocab_size": 262_208,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "hidden_activation": "gelu_pytorch_tanh",
            "max_position_embeddings": 131_072,
            "query_pre_attn_scalar": 256,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "sliding_window": 4096,
            "tie_word_embeddings": True,
        },
        slides=lambda config, layer: bool((layer + 1) % config.get("sliding_window_pattern", 6)),
        head_norms=True,
        gemma=True,
    ),
    "smollm3": Family(
        {"rope_theta": 2e6, "max_position_embeddings": 32_768, "num_key_value_heads": 4, "tie_word_embeddings": True},
        slides=lambda config, layer: bool(config.get("use_sliding_window")) and not _smollm3_rotates(config, layer),
        rotates=_smollm3_rotates,
    ),
}
_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 2048}
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
# Fields that change the arithmetic when they are set, in ways that the decoder does not have.
_NOT_IMPLEMENTED = (
    "attn_logit_softcapping",
    "clip_qkv",
    "final_logit_softcapping",
    "lm_head_bias",
    "mlp_bias",
    "rope_interleaved",
    "use_bidirectional_attention",
)
_SUPPORTED = f"Supported are dense, unquantised checkpoints with a model_type of {', '.join(FAMILIES)}."


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    mlp_width: int
    heads: Heads
    layers: tuple[LayerKind, ...]
    max_context: int
    eps: float
    attention_scale: float
    embedding_scale: float
    activation: Activation
    tied: bool
    biases: tuple[str, ...]
    head_norms: bool
    fused: bool
    norms: Literal["llama", "gemma"]

    @property
    def kv_bytes(self) -> int:
        """For one token, in 16 bits."""
        return len(self.layers) * self.heads.kv * self.heads.size * 4

    @property
    def weight_bytes(self) -> int:
        """Of the matrices, in 16 bits."""
        layer = 2 * (self.heads.query + self.heads.kv) * self.heads.size + 3 * self.mlp_width
        return 2 * self.width * (len(self.layers) * layer + self.vocabulary * (1 if self.tied else 2))


def read_architecture(given: Config, max_context: int | None = None) -> Architecture:
    """Raises UsageError, naming the field, for whatever the decoder would not compute as transformers does."""
    family = _family(given)
    config = {**_DEFAULTS, **family.defaults, **given}
    for name in _NOT_IMPLEMENTED:
        if config.get(name):
            raise UsageError(f"{name}={config[name]!r} is not implemented.")
    activation = config["hidden_activation" if family.gemma else "hidden_act"]
    if activation not in _ACTIVATIONS:
        raise UsageError(f"the activation {activation!r} is not implemented; {', '.join(_ACTIVATIONS)} are.")
    width, query = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    heads = Heads(query, _size(config, "num_key_value_heads", query), _size(config, "head_dim", width // query))
    if heads.query % heads.kv:
        raise UsageError(f"num_attention_heads ({query}) is no multiple of num_key_value_heads ({heads.kv}).")
    limit = _size(config, "max_position_embeddings")
    if max_context and max_context > limit:
        raise UsageError(f"its limit is {limit} tokens, so model.max_context cannot be {max_context}.")
    context = max_context or limit
    layers = range(_size(config, "num_hidden_layers"))
    return Architecture(
        vocabulary=_size(config, "vocab_size"),
        width=width,
        mlp_width=_size(config, "intermediate_size"),
        heads=heads,
        layers=tuple(_layer_kind(family, config, layer, heads.size, context) for layer in layers),
        max_context=context,
        eps=float(config["rms_norm_eps"]),
        attention_scale=1 / math.sqrt(config["query_pre_attn_scalar"] if family.gemma else heads.size),
        embedding_scale=math.sqrt(width) if family.gemma else 1.0,
        activation=_ACTIVATIONS[activation],
        tied=bool(config.get("tie_word_embeddings")),
        biases=family.biases(config),
        head_norms=family.head_norms,
        fused=family.fused,
        norms="gemma" if family.gemma else "llama",
    )


def _family(config: Config) -> Family:
    kind = config.get("model_type")
    if quantisation := config.get("quantization_config") or config.get("quantization"):
        method = quantisation.get("quant_method", "unnamed method")
        raise UsageError(f"the checkpoint is quantised (quantization_config: {method}). {_SUPPORTED}")
    for name in ("num_local_experts", "num_experts", "n_routed_experts"):
        if config.get(name):
            raise UsageError(f"{kind} is a mixture of experts ({name}={config[name]}). {_SUPPORTED}")
    if kind not in FAMILIES:
        raise UsageError(f"model_type {kind!r} is not implemented. {_SUPPORTED}")
    for name in config.get("architectures") or ():
        if not name.endswith("ForCausalLM"):
            raise UsageError(f"architectures lists {name}, which is not a causal language model.")
    return FAMILIES[kind]


def _size(config: Config, name: str, default: int | None = None) -> int:
    value = default if config.get(name) is None else config[name]
    if type(value) is not int or value < 1:
        raise UsageError(f"{name} must be a positive integer, not {value!r}.")
    return value


def _layer_kind(family: Family, config: Config, layer: int, head_size: int, context: int) -> LayerKind:
    listed = config.get("layer_types")
    kind = listed[layer] if listed else SLIDING if family.slides(config, layer) else FULL
    if kind not in (SLIDING, FULL):
        raise UsageError(f"layer_types lists {kind!r}, which is not implemented.")
    window = _size(config, "sliding_window", context) if kind == SLIDING else context
    stated: Any = config.get("rope_parameters") or {}
    if family.gemma and kind == SLIDING:
        parameters = {"rope_theta": config["rope_local_base_freq"], **stated.get(kind, {})}
    else:
        shared = ("rope_theta", "partial_rotary_factor", "max_position_embeddings", "original_max_position_embeddings")
        parameters = {name: config[name] for name in shared if config.get(name) is not None}
        parameters |= config.get("rope_scaling") or stated.get(kind, stated)
        if family.fused:  # transformers lets Phi's own field overrule the one among the rotary parameters
            parameters["original_max_position_embeddings"] = config["original_max_position_embeddings"]
    rotary = read_rotary(parameters, head_size, context) if family.rotates(config, layer) else None
    return LayerKind(window if window < context else 0, rotary)
