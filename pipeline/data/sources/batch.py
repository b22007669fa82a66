"""What every reader yields."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

BATCH_ROWS = 256
_BATCH_CHARS = 32 << 20


class Row(NamedTuple):
    values: dict[str, Any]
    place: str  # for messages, such as "line 7 of prompts.jsonl"
    size: int = 0  # in characters
    text: str | None = None  # of a JSON row, as it is written

    @property
    def stored(self) -> dict[str, Any] | str:
        """What the `input` column holds of it."""
        return self.values if self.text is None else self.text


class Batch(NamedTuple):
    rows: list[Row]
    inputs: pa.Array  # the rows unchanged, for the `input` column


def in_batches(rows: Iterable[Row], input_type: pa.DataType) -> Iterator[Batch]:
    def batch() -> Batch:
        return Batch(held, pa.array([row.stored for row in held], input_type))

    held: list[Row] = []
    size = 0
    for row in rows:
        held.append(row)
        size += row.size
        if len(held) == BATCH_ROWS or size > _BATCH_CHARS:
            yield batch()
            held, size = [], 0
    if held:
        yield batch()
