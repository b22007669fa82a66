"""Match two runs' completions by id, child and turn, in an index on disk so that memory does not grow with them."""

from __future__ import annotations

import hashlib
import sqlite3
import tempfile
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.command import command_line
from pipeline.data.store.parts import Record, part_schema
from pipeline.data.store.reader import Run
from pipeline.errors import JobError, UsageError

_KEY = ("id", "child", "turn")
_SCHEMA = pa.schema(list(part_schema(pa.string()))[:-1])
_LISTS = [field.name for field in _SCHEMA if pa.types.is_list(field.type)]
_SINGLES = [column for column in Record._fields if column not in (*_KEY, "row", *_LISTS)]
_BOTH = "FROM run0 a JOIN run1 b USING (id, child, turn)"


class Place(NamedTuple):
    shard: int
    offset: int  # in its part


class Counts(NamedTuple):
    shared: int
    differing: int  # of the shared
    moved: int  # of the shared: they have other row numbers
    alone: tuple[int, int]  # in each run


class Matching:
    def __init__(self, a: Run, b: Run) -> None:
        self._index = sqlite3.connect("")  # nameless: it goes with the process
        try:
            self._sizes = [self._add(side, run) for side, run in enumerate((a, b))]
        except sqlite3.OperationalError as error:
            raise JobError(
                f"Cannot index the runs in {tempfile.gettempdir()}: {error}. Make room there, or set TMPDIR."
            ) from None

    def counts(self) -> Counts:
        totals = self._index.execute(f"SELECT count(), total(a.content != b.content), total(a.row != b.row) {_BOTH}")
        shared, differing, moved = map(int, totals.fetchone())
        return Counts(shared, differing, moved, (self._sizes[0] - shared, self._sizes[1] - shared))

    def differing(self, most: int) -> Iterator[tuple[Place, Place]]:
        """The first that differ, in the first run's order."""
        query = (
            f"SELECT a.shard, a.place, b.shard, b.place {_BOTH} WHERE a.content != b.content ORDER BY a.rowid LIMIT ?"
        )
        return ((Place(*found[:2]), Place(*found[2:])) for found in self._index.execute(query, (most,)))

    def alone(self, side: int, most: int) -> Iterator[tuple[str, int, int]]:
        """The id, child and turn of the first that the other run lacks."""
        joined = f"run{side} a LEFT JOIN run{1 - side} b USING (id, child, turn)"
        query = f"SELECT a.id, a.child, a.turn FROM {joined} WHERE b.shard IS NULL ORDER BY a.rowid LIMIT ?"
        return self._index.execute(query, (most,))

    def close(self) -> None:
        self._index.close()

    def _add(self, side: int, run: Run) -> int:
        self._index.execute(f"CREATE TABLE run{side} (id, child, turn, row, shard, place, content)")
        added = self._index.executemany(f"INSERT INTO run{side} VALUES (?, ?, ?, ?, ?, ?, ?)", _entries(run)).rowcount
        try:
            self._index.execute(f"CREATE UNIQUE INDEX key{side} ON run{side} (id, child, turn)")
        except sqlite3.IntegrityError:
            check = command_line("verify", str(run.folder))
            raise UsageError(f"{run.folder} holds a completion more than once. `{check}` names it.") from None
        return max(added, 0)


def _entries(run: Run) -> Iterator[tuple[Any, ...]]:
    for shard in run.shards:
        try:
            table = run.table(shard, Record._fields).select(Record._fields).cast(_SCHEMA)
        except (KeyError, ValueError, pa.ArrowException):
            raise UsageError(f"{run.folder.part(shard)} does not have the columns of a part.") from None
        place = 0
        for batch in table.to_batches(max_chunksize=1024):
            keys = zip(*(batch[column].to_pylist() for column in (*_KEY, "row")), strict=True)
            contents = zip(_singles(batch), *(_lists(batch[column]) for column in _LISTS), strict=True)
            for key, content in zip(keys, contents, strict=True):
                yield *key, shard, place, hashlib.sha256(b"".join(content)).digest()[:16]
                place += 1


def _singles(batch: pa.RecordBatch) -> list[bytes]:
    """Bytes for each row that no other row has, nor begins with: every value follows its length, and a null is -1."""
    pieces = []
    for column in _SINGLES:
        texts = batch[column].cast(pa.large_string())
        pieces += [pc.binary_length(texts).fill_null(-1).cast(pa.large_string()), texts.fill_null("")]
    joined = pc.binary_join_element_wise(*pieces, pa.scalar(":", pa.large_string()))
    return list(joined.cast(pa.large_binary()).to_pylist())


def _lists(values: pa.Array) -> list[bytes]:
    """Likewise for a column of lists, whose numbers never become Python's."""
    if values.null_count == len(values):
        return [(-1).to_bytes(8, signed=True)] * len(values)
    lengths = values.value_lengths().fill_null(-1).to_numpy()
    ends = np.cumsum(np.append(0, lengths.clip(0)))
    encoded = [length.to_bytes(8, signed=True) for length in lengths.tolist()]
    items = values.flatten()
    layers = [(items, ends)]
    if pa.types.is_list(items.type):  # the alternatives at each place
        sizes = items.value_lengths().fill_null(0)
        inner = np.cumsum(np.append(0, sizes.to_numpy()))[ends]
        layers = [(sizes, ends), *((field, inner) for field in items.flatten().flatten())]
    for numbers, bounds in layers:
        flat = numbers.fill_null(-1).to_numpy()
        spans = pairwise(bounds.tolist())
        encoded = [head + flat[start:stop].tobytes() for head, (start, stop) in zip(encoded, spans, strict=True)]
    return encoded
