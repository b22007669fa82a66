"""The `dataset` keys."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.errors import UsageError


@dataclass
class DatasetConfig:
    path: str | None = None  # a JSON Lines file, as a path or a URL
    limit: int | None = None  # run only the first rows
    turns: int | None = None  # the most turns of a row to run
    id: str | None = None  # the id column, or none to number the rows; unset: found by its name
    system: str | None = None  # a system message for the chats that have none
    chat: bool = True  # false: continue each prompt as it is, with no chat template

    def __post_init__(self) -> None:
        for key in ("limit", "turns"):
            value = getattr(self, key)
            if value is not None and value < 1:
                raise UsageError(f"dataset.{key} must be at least 1, not {value}.")
        if self.system is not None and not self.chat:
            raise UsageError("dataset.system needs a chat, but dataset.chat is false. Drop one of them.")


@dataclass
class MtBenchConfig(DatasetConfig):
    pass


@dataclass
class FileConfig(DatasetConfig):
    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.path:
            raise UsageError("dataset=file needs dataset.path, such as dataset.path=prompts.jsonl.")


DATASETS: dict[str, type[DatasetConfig]] = {"mt-bench": MtBenchConfig, "file": FileConfig}
