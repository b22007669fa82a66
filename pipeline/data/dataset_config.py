"""The `dataset` keys."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.errors import UsageError, require

FORMATS = ("json", "jsonl", "csv", "tsv", "parquet", "arrow", "text")


@dataclass
class DatasetConfig:
    path: str | None = None  # a file, a folder or a glob, as a path or a URL
    limit: int | None = None  # run only the first rows
    turns: int | None = None  # the most turns of a row to run
    id: str | None = None  # the id column, or none to number the rows; unset: found by its name
    system: str | None = None  # a system message for the chats that have none
    split_special_tokens: bool = False  # true: the name of a special token in a row's text is only text

    def __post_init__(self) -> None:
        for key in ("limit", "turns"):
            value = getattr(self, key)
            require(value is None or value >= 1, f"dataset.{key}", value, "at least 1")


@dataclass
class ColumnsConfig(DatasetConfig):
    """The sources whose columns are the user's own."""

    prompt: str | None = None  # the prompt's column, such as body or problem.text; unset: found by its name
    template: str | None = None  # Jinja over the row's columns, which makes the prompt
    template_file: str | None = None  # a file that holds such a template, as a path or a URL
    chat: bool = True  # false: continue each prompt as it is, with no chat template
    regenerate: str = "last"  # which of a chat's old answers to generate anew: last or all
    chat_columns: bool = True  # false: a row's system, history, tools and chat_template_kwargs are only data
    continuations: str | None = None  # a column with a text, or a list of them, to score in place of sampling
    continue_final: bool = False  # continue a chat's last assistant message, in place of answering anew

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.system is not None and not self.chat:
            raise UsageError("dataset.system needs a chat, but dataset.chat is false. Drop one of them.")
        if self.continue_final and not self.chat:
            raise UsageError("dataset.continue_final needs a chat, but dataset.chat is false. Drop one of them.")
        if self.continue_final and self.regenerate == "all":
            raise UsageError(
                "dataset.continue_final keeps a chat's answers, and dataset.regenerate=all drops them. Drop one key."
            )
        if self.continue_final and (self.template is not None or self.template_file is not None):
            raise UsageError(
                "dataset.continue_final needs chats that end in a begun answer, and a template makes only the user's "
                "message. Give the rows `messages`, or drop one key."
            )
        given = [f"dataset.{key}" for key in ("prompt", "template", "template_file") if getattr(self, key) is not None]
        if len(given) > 1:
            raise UsageError(f"{given[0]} and {given[1]} each say what the prompt is. Drop one of them.")
        require(self.template_file != "", "dataset.template_file", self.template_file, "the name of a file")
        require(self.regenerate in ("last", "all"), "dataset.regenerate", self.regenerate, "last or all")


@dataclass
class MtBenchConfig(ColumnsConfig):
    pass


@dataclass
class FileConfig(ColumnsConfig):
    format: str | None = None  # json, jsonl, csv, tsv, parquet, arrow or text; unset: by the file's name
    encoding: str | None = None  # of a text file, such as shift_jis; unset: UTF-8, UTF-16 or Windows-1252

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.path:
            raise UsageError("dataset=file needs dataset.path, such as dataset.path=prompts.jsonl.")
        require(self.format in (None, *FORMATS), "dataset.format", self.format, f"one of {', '.join(FORMATS)}")
        try:
            "a".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError):
            raise UsageError(f"dataset.encoding must be one such as cp1251, not {self.encoding!r}.") from None


@dataclass
class HubConfig(ColumnsConfig):
    name: str | None = None  # a hub id, or a folder that `datasets` reads, also one from save_to_disk
    config: str | None = None  # which of the dataset's configurations
    split: str | None = None  # such as test or train[:100]; unset: the only one, else train
    revision: str | None = None  # a branch, tag or commit on the hub

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.name) == bool(self.path):
            raise UsageError(
                "dataset=hub needs either dataset.name, such as openai/gsm8k, or a folder in dataset.path."
            )


@dataclass
class RunConfig(ColumnsConfig):
    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.path:
            raise UsageError("dataset=run needs dataset.path, the output.dir of an earlier job.")


@dataclass
class OpenAiBatchConfig(DatasetConfig):
    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.path:
            raise UsageError("dataset=openai-batch needs dataset.path, such as dataset.path=requests.jsonl.")


DATASETS: dict[str, type[DatasetConfig]] = {
    "mt-bench": MtBenchConfig,
    "file": FileConfig,
    "hub": HubConfig,
    "openai-batch": OpenAiBatchConfig,
    "run": RunConfig,
}
