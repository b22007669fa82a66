"""The models that the GPU is checked and measured on, and how much of each measurement to take."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from benchmarks.gpu.random_quantized import STORAGES
from reprise_kernels.gpu.variants import Variants

LLAMA_8B: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "tie_word_embeddings": False,
}

QWEN3_5_08B: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 262_144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "tie_word_embeddings": True,
}

QWEN3_30B_A3B: dict[str, Any] = {
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rope_theta": 1e6,
}

# The `contract` stage runs each of these too, for the kernels that Llama does not launch.
OTHER_MODELS = {
    "Routed experts": QWEN3_30B_A3B | {"num_hidden_layers": 4},
    "Gated DeltaNet": QWEN3_5_08B | {"num_hidden_layers": 4},
}

# The `exact` stage runs these on the CPU too, each with weights in these storages. None is 16 bits.
ExactJob = tuple[str, dict[str, Any], tuple[str | None, ...]]
_FOR_A_CPU = {"num_hidden_layers": 2, "vocab_size": 32_000}
EXACT_JOBS: tuple[ExactJob, ...] = (
    ("Dense", LLAMA_8B | _FOR_A_CPU | {"intermediate_size": 6144}, (None, *STORAGES)),
    ("Routed experts", QWEN3_30B_A3B | _FOR_A_CPU | {"num_experts": 32}, (None, "GPTQ in act-order", "MXFP4")),
    ("Gated DeltaNet", QWEN3_5_08B | _FOR_A_CPU | {"num_hidden_layers": 4}, (None,)),
)


class Scale(NamedTuple):
    """The defaults are the real check. The tests run it on far less."""

    config: dict[str, Any] = LLAMA_8B
    other_models: Mapping[str, dict[str, Any]] = OTHER_MODELS
    exact_jobs: tuple[ExactJob, ...] = EXACT_JOBS
    tests: tuple[str, ...] = (
        "test_attention.py",
        "test_backend.py",
        "test_delta_net.py",
        "test_kv.py",
        "test_engine.py",
        "test_exact.py",
        "test_experts.py",
        "test_invariance.py",
        "test_matmul.py",
        "test_quantized.py",
        "test_gumbel.py",
        "test_sampler.py",
        "test_transfer.py",
        "test_variants.py",
    )
    sanitized_tests: tuple[str, ...] = (
        "test_delta_net.py",
        "test_experts.py",
        "test_invariance.py",
        "test_kv.py",
        "test_quantized.py::test_experts_have_the_specified_bits",
        "test_sampler.py::test_filters_edits_masks_and_alternatives_together_match_the_reference",
    )
    samples: int = 24  # of the shard routine's job
    long_prompt: int = 3000
    matmul_rows: tuple[int, ...] = (1, 16, 32, 64, 128, 256, 512, 2048, 8192)
    quantized_rows: tuple[int, ...] = (1, 32, 256, 2048)
    timed_storages: tuple[str, ...] = tuple(STORAGES)
    # Sequences, their cached tokens and their new ones.
    attention: tuple[tuple[int, int, int], ...] = (
        (1, 400, 1),
        (1, 32_000, 1),
        (32, 400, 1),
        (512, 300, 1),
        (40, 0, 200),
        (1, 0, 8192),
    )
    batches: tuple[int, ...] = (1, 32, 256, 512)
    profiled_batches: tuple[int, ...] = (1, 512)
    soak_shares: tuple[float, ...] = (1, 0.6, 0.2)  # of the largest batch, in flight in each round
    variants: tuple[str, ...] = Variants._fields  # those to time both ways
    prompt: int = 200
    output: int = 200
    uncached_bytes: int = 2**28  # a timed kernel cycles through this much data, so that none is found in the L2 cache
    repeats: int = 8  # of a kernel's timing
    runs: int = 3  # of the engine's

    @property
    def context(self) -> int:
        return self.long_prompt + 2 * self.prompt + self.output
