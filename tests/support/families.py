"""A tiny checkpoint of each supported family, with all that sets it apart switched on."""

import torch

from pipeline.model.checkpoint import resolve
from pipeline.model.decoder import Decoder
from pipeline.model.model_config import ModelConfig
from reprise_kernels.devices import open_kernels
from reprise_kernels.interface import Limits
from reprise_kernels.steps import Piece, plain_step
from tests.support.tiny import VOCABULARY, save_tiny

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = {
    "short_factor": [1, 1.25, 1.5, 2, 2, 3],
    "long_factor": [1.5, 2, 4, 8, 9, 16],
    "partial_rotary_factor": 0.75,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 8.0, "original_max_position_embeddings": 64}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 8, "patch_size": 4}
GEMMA3 = {
    "sliding_window": 11,
    "query_pre_attn_scalar": 24,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    },
}
GEMMA4 = {
    "sliding_window": 11,
    "global_head_dim": 32,
    "final_logit_softcapping": 12.0,
    "vocab_size_per_layer_input": VOCABULARY,
}
QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
    "attn_output_gate": True,
    "output_gate_type": "swish",
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.25}
    | {"mrope_interleaved": True, "mrope_section": [2, 1, 1]},
}
QWEN3_5_MOE = QWEN3_5 | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
QWEN3_5_MOE |= {"shared_expert_intermediate_size": 40}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 72}
QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4}
FAMILIES = {
    "llama2": ("llama", {"dtype": torch.float16, "num_key_value_heads": 6, "attention_bias": True, "head_dim": 12}),
    "llama3": (
        "llama",
        {"max_shard_size": "40KB", "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}},
    ),
    "smollm2": ("llama", {"dtype": torch.float32, "tie_word_embeddings": True, "num_key_value_heads": 1}),
    "mistral": ("mistral", {"sliding_window": 19}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1, "rope_theta": 1e6}),
    "qwen3": ("qwen3", {"head_dim": 40}),
    "qwen3_5": ("qwen3_5", {"text_config": QWEN3_5, "vision_config": QWEN_VISION, "tie_word_embeddings": True}),
    "qwen3_5_text": ("qwen3_5_text", QWEN3_5 | {"attention_bias": True, "linear_conv_kernel_dim": 3}),
    "qwen3_5_moe": ("qwen3_5_moe", {"text_config": QWEN3_5_MOE, "vision_config": QWEN_VISION}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", QWEN3_5_MOE | {"linear_num_key_heads": 4}),
    "phi3": ("phi3", {"sliding_window": 23, "head_dim": 12}),
    "phi4": (
        "phi3",
        {
            "hidden_size": 96,
            "tie_word_embeddings": True,
            "original_max_position_embeddings": 32,
            "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, **LONGROPE},
        },
    ),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma3-vision": ("gemma3", {"text_config": GEMMA3, "vision_config": TOWER, "mm_tokens_per_image": 4}),
    "gemma4-small": (  # as E2B
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 20},
    ),
    "gemma4-experts": (  # as 26B-A4B
        "gemma4",
        {
            "text_config": GEMMA4
            | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
            | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24}
            | {"hidden_size_per_layer_input": 0, "pad_token_id": 0},
            "vision_config": TOWER | {"head_dim": 4, "num_key_value_heads": 2, "position_embedding_size": 4},
        },
    ),
    "gpt-oss": (
        "gpt_oss",
        {
            "sliding_window": 13,
            "num_local_experts": 5,
            "num_experts_per_tok": 2,
            "swiglu_limit": 1.5,  # low enough to clamp
            "rope_parameters": YARN | {"truncate": False, "beta_fast": 32.0, "beta_slow": 1.0},
        },
    ),
    "mistral-small": (
        "mistral3",
        {
            "text_config": {"model_type": "mistral", "sliding_window": None, "rope_parameters": YARN},
            "vision_config": TOWER,
            "tie_word_embeddings": False,
            "image_token_index": 2,
        },
    ),
    "ministral3": (
        "ministral3",
        {
            "sliding_window": 50,
            "rope_parameters": YARN
            | {"factor": 32.0, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.2}
            | {"mscale": 1.0, "mscale_all_dim": 1.0},
        },
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "granite": (
        "granite",
        {
            "embedding_multiplier": 1.5,
            "attention_multiplier": 0.15,
            "residual_multiplier": 0.22,
            "logits_scaling": 6,
            "rms_norm_eps": 0.05,  # large enough to show in the logits
            "attention_bias": True,
        },
    ),
    "granitemoe": (
        "granitemoe",
        {
            "num_local_experts": 7,
            "num_experts_per_tok": 3,
            "embedding_multiplier": 1.5,
            "attention_multiplier": 0.15,
            "residual_multiplier": 0.22,
            "logits_scaling": 6,
            "tie_word_embeddings": True,
        },
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 19, "router_jitter_noise": 0.01}),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 18, "num_experts_per_tok": 4, "moe_intermediate_size": 24, "norm_topk_prob": True},
    ),
}


def save_family(folder, name):
    family, config = FAMILIES[name]
    return save_tiny(folder, family, **config)


def after_prefill(folder, tokens, device="cpu", **config):
    checkpoint = resolve(ModelConfig(str(folder), **config))
    limits = Limits(len(tokens), len(tokens), 1, checkpoint.max_context)
    kernels = open_kernels(device, checkpoint.dtype, limits, 2, exact=checkpoint.exact)
    decoder = Decoder(checkpoint.architecture, checkpoint.reader(), checkpoint.dtype, kernels)
    blocks = -(-len(tokens) // kernels.block_size)
    groups = len(checkpoint.architecture.cache_layout.groups)
    decoder.allocate_cache(blocks * groups)
    decoder.run(plain_step([Piece(tokens, range(blocks))], groups=groups))
    return decoder


def logits_of(folder, tokens, device="cpu", **config):
    return after_prefill(folder, tokens, device, **config).logits().cpu()
