"""The `drafter` keys. None of them can change a completion."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.engine.engine_config import MAX_DRAFT
from pipeline.errors import UsageError, require


class CacheSharing(NamedTuple):
    """What the driver is to feed a drafter's `OutputCache` with. The defaults are for a drafter that has none."""

    max_tokens: int = 0
    replicate: bool = False
    warm_from: Sequence[str] = ()


@dataclass
class DrafterConfig:
    """`drafter=none`, and the base of the others."""

    def cache_sharing(self) -> CacheSharing:
        return CacheSharing()


@dataclass
class DraftingConfig(DrafterConfig):
    max_draft: int = 16  # tokens for one sequence in one step
    adaptive: bool = True  # draft only what is expected to pay; false: all that the drafter can

    def __post_init__(self) -> None:
        require(1 <= self.max_draft <= MAX_DRAFT, "drafter.max_draft", self.max_draft, f"from 1 to {MAX_DRAFT}")


@dataclass
class SuffixConfig(DraftingConfig):
    tree: bool = True  # propose a tree of continuations; false: one path
    max_tokens: int = 2_000_000  # cached outputs; the oldest go first
    replicate: bool = True  # share outputs between workers
    warm_from: list[str] = field(default_factory=list)  # earlier run folders to draft from

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.max_tokens <= 10**8, "drafter.max_tokens", self.max_tokens, "from 0 to 100,000,000")

    def cache_sharing(self) -> CacheSharing:
        return CacheSharing(self.max_tokens, self.replicate, self.warm_from)


@dataclass
class NgramConfig(DraftingConfig):
    pass


@dataclass
class CheckpointDrafterConfig(DraftingConfig):
    name: str = ""  # a hub id or a folder

    def __post_init__(self) -> None:
        super().__post_init__()
        require(bool(self.name), "drafter.name", self.name, "a hub id or a folder")


@dataclass
class DraftModelConfig(CheckpointDrafterConfig):
    pass


@dataclass
class MlpConfig(CheckpointDrafterConfig):
    pass


@dataclass
class HeadConfig(SuffixConfig):
    """A head that reads the target's hidden states. The suffix drafter's keys count only with `suffix`."""

    suffix: bool = False  # the suffix cache drafts too, and each sequence takes the draft that promises more

    def __post_init__(self) -> None:
        super().__post_init__()
        defaults = SuffixConfig()
        for key in ("tree", "max_tokens", "replicate", "warm_from"):
            if not self.suffix and getattr(self, key) != getattr(defaults, key):
                raise UsageError(f"drafter.{key} is for the suffix cache, which is off. Add drafter.suffix=true.")

    def cache_sharing(self) -> CacheSharing:
        return super().cache_sharing() if self.suffix else CacheSharing()


@dataclass
class MtpConfig(HeadConfig):
    pass


@dataclass
class Eagle3Config(HeadConfig, CheckpointDrafterConfig):
    pass


DRAFTERS: dict[str, type[DrafterConfig]] = {
    "suffix": SuffixConfig,
    "ngram": NgramConfig,
    "model": DraftModelConfig,
    "mlp": MlpConfig,
    "mtp": MtpConfig,
    "eagle3": Eagle3Config,
    "none": DrafterConfig,
}
