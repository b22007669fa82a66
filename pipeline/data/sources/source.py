"""Open the source that the `dataset` keys name."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

import pyarrow as pa

from pipeline.data.config import DatasetConfig, MtBenchConfig
from pipeline.data.reading import PROMPT_COLUMNS, Reading
from pipeline.data.sources import mt_bench
from pipeline.data.sources.jsonl import SourceRow, read_jsonl
from pipeline.data.store.location import Location
from pipeline.errors import UsageError

ID_COLUMNS = ("id", "question_id", "custom_id")
_ROWS_TO_FIND_COLUMNS = 256


@dataclass(frozen=True)
class Source:
    rows: Iterator[SourceRow]
    reading: Reading
    input_type: pa.DataType


def open_source(config: DatasetConfig) -> Source:
    benchmark = isinstance(config, MtBenchConfig)
    file = Location.of(config.path or mt_bench.fetch_questions())
    rows = islice(read_jsonl(file), config.limit)
    first = list(islice(rows, _ROWS_TO_FIND_COLUMNS))
    if not first:
        raise UsageError(f"{file} has no rows.")
    columns = list(dict.fromkeys(column for row in first for column in row.values))
    if not set(columns).intersection(PROMPT_COLUMNS):
        raise UsageError(f"{file} has no column named prompt, messages or turns. It has: {', '.join(columns)}.")
    reading = Reading(
        _id_column(config.id, columns, file),
        config.turns,
        config.system,
        config.chat,
        mt_bench.PROTOCOLS if benchmark else {},
    )
    return Source(chain(first, rows), reading, pa.string())


def _id_column(wanted: str | None, columns: list[str], file: Location) -> str | None:
    if wanted is None:
        return next((name for name in ID_COLUMNS if name in columns), None)
    if wanted == "none":
        return None
    if wanted not in columns:
        raise UsageError(f"dataset.id is {wanted!r}, but {file} has no such column. It has: {', '.join(columns)}.")
    return wanted
