"""A shard's finished records on their way to its part, in bounded memory.

They arrive in any order as Python objects, are packed into Arrow batches, and leave memory as pieces in a scratch
file. A piece is also what is saved in the run folder, and what a later worker starts from.
"""

from __future__ import annotations

import json
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa

from pipeline.data.store.digest import record_hash
from pipeline.data.store.parts import Record, record_bytes, record_schema, row_groups
from pipeline.data.store.scratch import scratch_file, scratch_space
from pipeline.data.store.spool import encode_table
from pipeline.engine.request import SpecDecodeStats
from pipeline.errors import JobError

SAVE_S = 10.0  # the longest that a finished record waits to be saved
# As Python objects, records take up to 40 times their data's size. So few are packed in about a millisecond, which
# fits into the engine's wait for a GPU.
_BATCH_BYTES = 32 << 10
_PIECE_BYTES = 4 << 20

_KEY_COLUMNS = ("row", "child", "turn")
_SPEC_STATS = pa.struct(
    [
        ("passes", pa.int32()),
        ("drafts", pa.int32()),
        ("draft_tokens", pa.int32()),
        ("accepted_per_position", pa.list_(pa.int32())),
        ("drafted", pa.list_(pa.int32())),
    ]
)
_PIECE_FIELDS = (  # beside the record's own
    ("spec_stats", _SPEC_STATS),  # null for an error, and for a copy from an earlier run
    ("hash", pa.binary()),  # the record's share of the digest
    ("bytes", pa.int64()),
)

RecordKey = tuple[int, int, int]  # row, child, turn


class Span(NamedTuple):
    """When an attempt worked on a shard, as Unix times."""

    attempt: int
    started: float
    ended: float


class _Place(NamedTuple):
    """Where a record lies in the scratch file."""

    piece: range  # of the file's bytes
    position: int  # in the piece
    size: int


class RecordBuffer:
    """One thread may `add` while another uses the other methods."""

    def __init__(self, *, parsed: bool = False) -> None:
        self._record_columns = record_schema(parsed=parsed).names
        self._schema = pa.schema([*record_schema(parsed=parsed), *_PIECE_FIELDS])
        self.has_answer = False  # a record without an error
        self._earlier_spans: dict[tuple[int, float], Span] = {}
        self._keys: set[RecordKey] = set()
        self._lock = threading.Lock()  # guards the next five, which hold the records that are in no piece yet
        self._unpacked: list[tuple[Record, SpecDecodeStats | None]] = []
        self._batches: list[pa.RecordBatch] = []
        self._unpacked_bytes = self._unsaved_bytes = 0
        self._save_at = float("inf")
        self._scratch = scratch_file()
        self._scratch_failure: JobError | None = None
        self._places: dict[RecordKey, _Place] = {}

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, key: RecordKey) -> bool:
        return key in self._keys

    @property
    def earlier_spans(self) -> list[Span]:
        """In which the restored records were generated."""
        return list(self._earlier_spans.values())

    @property
    def has_pieces(self) -> bool:
        """Whether it has ever cut or restored one, or tried to."""
        return bool(self._places or self._scratch_failure)

    @property
    def save_due(self) -> bool:
        return self._unsaved_bytes > _PIECE_BYTES or time.monotonic() >= self._save_at

    def add(self, record: Record, spec_stats: SpecDecodeStats | None) -> None:
        """A record that it has already is passed over."""
        key, size = (record.row, record.child, record.turn), record_bytes(record)
        if key in self._keys:
            return
        self._keys.add(key)
        self.has_answer |= record.error is None
        with self._lock:
            self._unpacked.append((record, spec_stats))
            self._unpacked_bytes += size
            self._unsaved_bytes += size
            self._save_at = min(self._save_at, time.monotonic() + SAVE_S)
            if self._unpacked_bytes > _BATCH_BYTES:
                self._pack()

    def cut_piece(self, span: Span, save: Callable[[bytes, int], None] | None = None) -> None:
        """Move the records that are in no piece yet to a new one. If this fails, they wait for the next call.

        `save` is given the piece, and the number of records in it and in all earlier ones.
        """
        with self._lock:
            self._pack()
            batches = list(self._batches)
            self._unsaved_bytes, self._save_at = 0, float("inf")
        if not batches:
            return
        table = pa.Table.from_batches(batches).combine_chunks().replace_schema_metadata({"span": json.dumps(span)})
        piece = encode_table(table)
        if save:  # first, as the run folder may have room when the scratch file has none
            save(piece, len(self._places) + len(table))
        self._places.update(self._spill(piece, table))
        with self._lock:
            del self._batches[: len(batches)]

    def restore(self, piece: bytes, wanted: Callable[[int, str | None], bool]) -> pa.Table:
        """Take from a saved piece the records that are `wanted`, given their row and error. Returns those."""
        table = pa.ipc.open_stream(piece).read_all()
        span = Span(*json.loads(table.schema.metadata[b"span"]))
        self._earlier_spans[span.attempt, span.started] = span  # a worker's later piece covers its earlier ones
        taken = []
        for (key, place), error in zip(self._spill(piece, table), table["error"].to_pylist(), strict=True):
            taken.append(key not in self._keys and wanted(key[0], error))
            if taken[-1]:
                self._keys.add(key)
                self._places[key] = place
                self.has_answer |= error is None
        return table.filter(taken)

    def sorted_groups(self, input_bytes: Callable[[int], int], max_bytes: int) -> Iterator[pa.Table]:
        """The records of all pieces, as the part's row groups. `input_bytes` gives the size of a row's input."""
        keys = sorted(self._places)
        read = lru_cache(maxsize=1)(self._read)
        for group in row_groups([self._places[key].size + input_bytes(key[0]) for key in keys], max_bytes):
            positions: defaultdict[range, list[int]] = defaultdict(list)
            for key in keys[group]:
                place = self._places[key]
                positions[place.piece].append(place.position)
            table = pa.concat_tables(read(piece).take(wanted) for piece, wanted in positions.items())
            yield table.sort_by([(name, "ascending") for name in _KEY_COLUMNS])

    def close(self) -> None:
        self._scratch.close()

    def _pack(self) -> None:
        if not self._unpacked:
            return
        records = [record for record, _ in self._unpacked]
        columns = [
            *([getattr(record, name) for record in records] for name in self._record_columns),
            [spec_stats and vars(spec_stats) for _, spec_stats in self._unpacked],
            list(map(record_hash, records)),
            list(map(record_bytes, records)),
        ]
        arrays = [pa.array(values, field.type) for values, field in zip(columns, self._schema, strict=True)]
        self._batches.append(pa.record_batch(arrays, self._schema))
        self._unpacked, self._unpacked_bytes = [], 0

    def _spill(self, piece: bytes, table: pa.Table) -> list[tuple[RecordKey, _Place]]:
        if self._scratch_failure:  # a failed move from memory to disk may have lost the file's earlier pieces
            raise self._scratch_failure
        start = self._scratch.tell()
        try:
            with scratch_space():
                self._scratch.write(piece)
                self._scratch.flush()
        except JobError as failure:
            self._scratch_failure = failure
            raise
        extent = range(start, start + len(piece))
        keys = zip(*(table[name].to_pylist() for name in _KEY_COLUMNS), strict=True)
        places = (_Place(extent, position, size) for position, size in enumerate(table["bytes"].to_pylist()))
        return list(zip(keys, places, strict=True))

    def _read(self, piece: range) -> pa.Table:
        self._scratch.seek(piece.start)
        return pa.ipc.open_stream(self._scratch.read(len(piece))).read_all()
