"""Match two runs' completions by id, child and turn, in an index on disk so that memory does not grow with them."""

from __future__ import annotations

import hashlib
import sqlite3
import tempfile
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.command import command_line
from pipeline.data.store.parts import RECORD_SCHEMA, record_schema
from pipeline.data.store.reader import Run
from pipeline.errors import JobError, UsageError

_KEY = ("id", "child", "turn")
_NUMBER_LISTS = [field.name for field in RECORD_SCHEMA if pa.types.is_list(field.type)]
_BOTH = "FROM run0 a JOIN run1 b USING (id, child, turn)"


class RecordLocation(NamedTuple):
    shard: int
    offset: int  # in its part


class Counts(NamedTuple):
    shared: int
    differing: int  # of the shared
    moved: int  # of the shared: they have other row numbers
    unmatched: tuple[int, int]  # only in the first run, and only in the second


class CompletionIndex:
    """Has a table for each run: `run0` and `run1`. `side` is that number."""

    def __init__(self, a: Run, b: Run) -> None:
        self._database = sqlite3.connect("")  # a temporary file, which SQLite removes
        self._schema = record_schema(parsed=a.manifest.parses and b.manifest.parses)  # the columns that both have
        try:
            self._sizes = [self._add(side, run) for side, run in enumerate((a, b))]
        except sqlite3.OperationalError as error:
            raise JobError(
                f"Cannot index the runs in {tempfile.gettempdir()}: {error}. Make room there, or set TMPDIR."
            ) from None

    def counts(self) -> Counts:
        totals = self._database.execute(f"SELECT count(), total(a.content != b.content), total(a.row != b.row) {_BOTH}")
        shared, differing, moved = map(int, totals.fetchone())
        return Counts(shared, differing, moved, (self._sizes[0] - shared, self._sizes[1] - shared))

    def differing(self, limit: int) -> Iterator[tuple[RecordLocation, RecordLocation]]:
        """The first that differ, in the first run's order."""
        columns = "a.shard, a.part_row, b.shard, b.part_row"
        query = f"SELECT {columns} {_BOTH} WHERE a.content != b.content ORDER BY a.rowid LIMIT ?"
        for shard_a, row_a, shard_b, row_b in self._database.execute(query, (limit,)):
            yield RecordLocation(shard_a, row_a), RecordLocation(shard_b, row_b)

    def unmatched(self, side: int, limit: int) -> Iterator[tuple[str, int, int]]:
        """The id, child and turn of the first that the other run lacks."""
        joined = f"run{side} a LEFT JOIN run{1 - side} b USING (id, child, turn)"
        query = f"SELECT a.id, a.child, a.turn FROM {joined} WHERE b.shard IS NULL ORDER BY a.rowid LIMIT ?"
        return self._database.execute(query, (limit,))

    def close(self) -> None:
        self._database.close()

    def _add(self, side: int, run: Run) -> int:
        self._database.execute(f"CREATE TABLE run{side} (id, child, turn, row, shard, part_row, content)")
        added = self._database.executemany(
            f"INSERT INTO run{side} VALUES (?, ?, ?, ?, ?, ?, ?)", _entries(run, self._schema)
        ).rowcount
        try:
            self._database.execute(f"CREATE UNIQUE INDEX key{side} ON run{side} (id, child, turn)")
        except sqlite3.IntegrityError:
            check = command_line("verify", str(run.folder))
            raise UsageError(f"{run.folder} holds a completion more than once. `{check}` names it.") from None
        return max(added, 0)


def _entries(run: Run, schema: pa.Schema) -> Iterator[tuple[Any, ...]]:
    """A row of the index for each completion."""
    for shard in run.shards:
        try:
            table = run.table(shard, schema.names).select(schema.names).cast(schema)
            table.validate(full=True)
        except (KeyError, ValueError, pa.ArrowException):
            raise UsageError(f"{run.folder.part(shard)} does not have the columns of a part.") from None
        hashes = chain.from_iterable(map(_content_hashes, table.to_batches(max_chunksize=1024)))
        for offset, (key, content) in enumerate(zip(_rows(table, [*_KEY, "row"]), hashes, strict=True)):
            yield *key, shard, offset, content


def _rows(table: pa.Table | pa.RecordBatch, columns: list[str]) -> Iterator[tuple[Any, ...]]:
    return zip(*(table[column].to_pylist() for column in columns), strict=True)


def _content_hashes(batch: pa.RecordBatch) -> list[bytes]:
    """Lists of numbers are hashed as Arrow holds them, since to make Python's of them would take most of the time."""
    others = [column for column in batch.column_names if column not in (*_KEY, "row", *_NUMBER_LISTS)]
    hashes = [hashlib.sha256(repr(values).encode()) for values in _rows(batch, others)]
    for column in _NUMBER_LISTS:
        for numbers, bounds in _flat_arrays(batch[column], np.arange(len(batch) + 1)):
            for row_hash, (start, stop) in zip(hashes, pairwise(bounds.tolist()), strict=True):
                row_hash.update(numbers[start:stop].tobytes())
    return [row_hash.digest()[:16] for row_hash in hashes]


def _flat_arrays(values: pa.Array, bounds: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A nested array as flat ones, each with its bounds: row `i` owns the items from `bounds[i]` to `bounds[i + 1]`.

    A list gives its lengths before its items, so that different rows never give the same bytes. A null is -1.
    """
    if pa.types.is_list(values.type):
        lengths = values.value_lengths().fill_null(-1).to_numpy()
        yield lengths, bounds
        offsets = np.append(0, lengths.clip(0).cumsum())
        yield from _flat_arrays(values.flatten(), offsets[bounds])
    elif pa.types.is_struct(values.type):
        for field in values.flatten():
            yield from _flat_arrays(field, bounds)
    else:
        yield values.fill_null(-1).to_numpy(), bounds
