"""The `engine` keys. None of them can change a completion, apart from the kind of device outside exact-1."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.errors import require

MAX_DRAFT = 64  # the most tokens that one sequence may draft in a step


@dataclass
class EngineConfig:
    device: str = "auto"  # auto, cpu or cuda
    threads: int | None = None  # for each CPU worker; unset: its share of the cores
    max_sequences: int | None = None  # in flight; unset: 128 on a CPU, on a GPU up to 512 as its KV cache allows
    max_step_tokens: int | None = None  # in one pass; unset: 512 on a CPU, 8,192 on a GPU
    kv_cache_gb: float | None = None  # for each worker, in GiB; unset: from free memory
    prefix_cache: bool = True  # reuse the keys and values of earlier turns and of common prefixes
    reserve_from: int | None = None  # from so many sequences on, keep KV room for their growth; unset: 16, on a GPU 256
    overlap: bool | None = None  # the host works while the device runs a step; unset: on a GPU
    split_from: int = 384  # with overlap, so many running sequences or more alternate in two half-batches

    def __post_init__(self) -> None:
        require(self.device in ("auto", "cpu", "cuda"), "engine.device", self.device, "auto, cpu or cuda")
        for key, most in (("threads", 1024), ("max_sequences", 16_384), ("max_step_tokens", 131_072)):
            value = getattr(self, key)
            require(value is None or 1 <= value <= most, f"engine.{key}", value, f"from 1 to {most}")
        require(self.split_from >= 2, "engine.split_from", self.split_from, "2 or more")
        require(
            self.reserve_from is None or self.reserve_from >= 1, "engine.reserve_from", self.reserve_from, "1 or more"
        )
        size = self.kv_cache_gb
        require(size is None or 0 < size < float("inf"), "engine.kv_cache_gb", size, "above 0")
