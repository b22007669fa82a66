"""Open a run folder, and stream its completions."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.data.store.folder import RunFolder
from pipeline.data.store.location import StorageError
from pipeline.data.store.manifest import Manifest
from pipeline.data.store.parts import Record
from pipeline.data.store.stats import ShardStats
from pipeline.errors import UsageError


@dataclass(frozen=True)
class Run:
    """A run folder, for reading. `table` holds one part in memory, and the other methods one row group."""

    folder: RunFolder
    manifest: Manifest
    summary: dict[str, Any] | None  # None until the run is finished

    @property
    def shards(self) -> Sequence[int]:
        """All if the run is finished, else those whose parts are written so far."""
        return self.folder.part_numbers() if self.summary is None else range(self.manifest.shards)

    def require_intact(self, shard: int) -> None:
        stats = self.folder.read_stats(shard)
        if stats is None or not self.folder.part_is_intact(stats):
            raise self._damaged(shard)

    def table(self, shard: int, columns: Sequence[str] | None = None) -> pa.Table:
        """One part as it is stored. Its checksum is not looked at: `require_intact` does that."""
        return pa.concat_tables(self.row_groups(shard, columns))

    def row_groups(self, shard: int, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        try:
            with self.folder.part(shard).open_seekable() as file:
                part = pq.ParquetFile(file)
                for group in range(part.num_row_groups):
                    yield part.read_row_group(group, columns, use_threads=False)
        except (OSError, pa.ArrowException):
            raise self._damaged(shard) from None

    def completions(
        self, columns: Sequence[str] | None = None, shards: Iterable[int] | None = None
    ) -> Iterator[dict[str, Any]]:
        """The rows of the parts, in order."""
        for shard in self.shards if shards is None else shards:
            for group in self.row_groups(shard, columns):
                for batch in group.to_batches(max_chunksize=256):
                    yield from batch.to_pylist()

    def rows(
        self, columns: Sequence[str] | None = None, shards: Iterable[int] | None = None
    ) -> Iterator[tuple[dict[str, Any], Iterator[dict[str, Any]]]]:
        """For each input row: its first completion, and all of them. Keep none whole: each has a copy of `input`."""
        for _, group in groupby(self.completions(columns, shards), key=lambda stored: stored["row"]):
            first = next(group)
            yield first, chain([first], group)  # noqa: B031

    def records(self, shards: Iterable[int] | None = None) -> Iterator[Record]:
        return map(record_of, self.completions(Record._fields, shards))

    def stats(self) -> Iterator[ShardStats]:
        """The figures of each shard that has them."""
        return filter(None, map(self.folder.read_stats, self.folder.part_numbers()))

    def _damaged(self, shard: int) -> UsageError:
        return UsageError(f"{self.folder.part(shard)} is missing or damaged. Run its job again, which makes it anew.")


def record_of(stored: Mapping[str, Any]) -> Record:
    """Of a row of a part. A field is None if the part has no column for it."""
    return Record._make(map(stored.get, Record._fields))


def open_run(address: str | os.PathLike[str], *, finished: bool = False) -> Run:
    """Open the run at a path or a URL. Raises UsageError if there is none, or if it must be `finished` and is not."""
    folder = RunFolder.at(address)
    try:
        manifest = folder.read_manifest() if folder.root.is_folder() else None
        summary = folder.read_summary() if manifest else None
    except StorageError as error:
        raise UsageError(str(error)) from None
    if manifest is None:
        raise UsageError(f"{folder} is not a run folder: it has no manifest.json. Name the output.dir of a job.")
    if finished and summary is None:
        raise UsageError(f"The run in {folder} is not finished. Run its job again to resume it.")
    return Run(folder, manifest, summary)
