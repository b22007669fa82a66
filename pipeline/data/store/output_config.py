"""The `output` keys."""

from __future__ import annotations

from dataclasses import dataclass, field

from pipeline.errors import UsageError, require

MAX_SHARD_ROWS = 1_000_000
GRADED_FORMATS = ("sft", "dpo")  # which choose among a row's answers by their scores
EXPORT_FORMATS = ("fastchat", "openai-batch", "messages", *GRADED_FORMATS)


@dataclass
class OutputConfig:
    dir: str | None = None  # the run folder, a path or a URL; unset: a new dated folder under outputs/
    shard_rows: int | None = None  # input rows for each part; unset: from the size of the job
    export: list[str] = field(default_factory=list)  # fastchat, openai-batch, messages, sft, dpo: to exports/
    reuse: list[str] = field(default_factory=list)  # earlier run folders to copy equal completions from
    parse: bool = False  # add the columns reasoning, answer and tool_calls

    def __post_init__(self) -> None:
        if self.dir == "":
            raise UsageError("output.dir is empty. Name a folder, or leave the key out for a new dated one.")
        rows = self.shard_rows
        require(rows is None or 1 <= rows <= MAX_SHARD_ROWS, "output.shard_rows", rows, f"from 1 to {MAX_SHARD_ROWS:,}")
        for format in self.export:
            if format not in EXPORT_FORMATS:
                raise UsageError(
                    f"output.export takes {', '.join(EXPORT_FORMATS)} or a list such as [fastchat,messages], "
                    f"not {format!r}."
                )


def default_shard_rows(rows: int, completions: int) -> int:
    """A shard holds about the square root of the job's completions, which keeps shards both small and few."""
    target = 16
    while target < 4096 and target * target < completions:
        target *= 2
    return max(1, target * rows // completions)
