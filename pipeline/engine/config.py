"""The `engine` and `drafter` keys. None of them can change a completion, apart from the kind of device."""

from __future__ import annotations

from dataclasses import dataclass, field

from pipeline.errors import UsageError

MAX_DRAFT = 64


def _require(holds: bool, key: str, value: object, wanted: str) -> None:
    if not holds:
        raise UsageError(f"{key} must be {wanted}, not {value!r}.")


@dataclass
class EngineConfig:
    device: str = "auto"  # auto, cpu or cuda
    threads: int | None = None  # for each CPU worker; unset: its share of the cores
    max_sequences: int | None = None  # in flight; unset: 128 on a CPU, 256 on a GPU
    max_step_tokens: int | None = None  # in one pass; unset: 512 on a CPU, 8,192 on a GPU
    kv_cache_gb: float | None = None  # for each worker, in GiB; unset: from free memory
    prefix_cache: bool = True  # reuse the keys and values of earlier turns and of common prefixes

    def __post_init__(self) -> None:
        _require(self.device in ("auto", "cpu", "cuda"), "engine.device", self.device, "auto, cpu or cuda")
        for key, most in (("threads", 1024), ("max_sequences", 16_384), ("max_step_tokens", 131_072)):
            value = getattr(self, key)
            _require(value is None or 1 <= value <= most, f"engine.{key}", value, f"from 1 to {most}")
        size = self.kv_cache_gb
        _require(size is None or 0 < size < float("inf"), "engine.kv_cache_gb", size, "above 0")


@dataclass
class DrafterConfig:
    """`drafter=none`, and the base of the others."""


@dataclass
class DraftingConfig(DrafterConfig):
    max_draft: int = 16  # tokens for one sequence in one step
    adaptive: bool = True  # draft only what is expected to pay; false: all that the drafter can

    def __post_init__(self) -> None:
        _require(1 <= self.max_draft <= MAX_DRAFT, "drafter.max_draft", self.max_draft, f"from 1 to {MAX_DRAFT}")


@dataclass
class SuffixConfig(DraftingConfig):
    tree: bool = True  # propose a tree of continuations; false: one path
    max_tokens: int = 2_000_000  # cached outputs; the oldest go first
    replicate: bool = True  # share outputs between workers
    warm_from: list[str] = field(default_factory=list)  # earlier run folders to draft from

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(0 <= self.max_tokens <= 10**8, "drafter.max_tokens", self.max_tokens, "from 0 to 100,000,000")


@dataclass
class NgramConfig(DraftingConfig):
    pass


@dataclass
class CheckpointDrafterConfig(DraftingConfig):
    name: str = ""  # a hub id or a folder

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(bool(self.name), "drafter.name", self.name, "a hub id or a folder")


@dataclass
class DraftModelConfig(CheckpointDrafterConfig):
    pass


@dataclass
class MlpConfig(CheckpointDrafterConfig):
    pass


DRAFTERS: dict[str, type[DrafterConfig]] = {
    "suffix": SuffixConfig,
    "ngram": NgramConfig,
    "model": DraftModelConfig,
    "mlp": MlpConfig,
    "none": DrafterConfig,
}
