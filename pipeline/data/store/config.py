"""The `output` keys."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.errors import UsageError

MAX_SHARD_ROWS = 1_000_000


@dataclass
class OutputConfig:
    dir: str | None = None  # the run folder, a path or a URL; unset: a new dated folder under outputs/
    shard_rows: int | None = None  # input rows for each part; unset: from the size of the job

    def __post_init__(self) -> None:
        if self.dir == "":
            raise UsageError("output.dir is empty. Name a folder, or leave the key out for a new dated one.")
        if self.shard_rows is not None and not 1 <= self.shard_rows <= MAX_SHARD_ROWS:
            raise UsageError(f"output.shard_rows must be from 1 to {MAX_SHARD_ROWS:,}, not {self.shard_rows}.")


def default_shard_rows(rows: int, completions: int) -> int:
    """Shards of about the square root of the job's completions: both their size and their number grow slowly."""
    target = 16
    while target < 4096 and target * target < completions:
        target *= 2
    return max(1, target * rows // completions)
