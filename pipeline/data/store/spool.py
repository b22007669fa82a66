"""The input, read once: kept in a private file while it is checked, then cut into shards for the workers."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.data.sample import Sample
from pipeline.data.store.folder import RunFolder
from pipeline.data.store.location import Location
from pipeline.data.store.parallel import bounded_map
from pipeline.errors import JobError

_OPTIONS = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
_ROWS_READ_AT_ONCE = 256


class SpooledShard(NamedTuple):
    first_row: int
    samples: list[Sample]
    inputs: pa.ChunkedArray  # the source row of each


class Spool:
    """Samples and their source rows, in order. The file has no name, so not even SIGKILL leaves it behind."""

    def __init__(self, input_type: pa.DataType) -> None:
        self.rows = 0
        self._schema = pa.schema([("sample", pa.large_binary()), ("input", input_type)])
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._sink = pa.PythonFile(self._file, "w")
        self._writer = pa.ipc.new_stream(self._sink, self._schema, options=_OPTIONS)

    def append(self, samples: Sequence[Sample], inputs: pa.Array) -> None:
        encoded = [json.dumps(vars(sample)).encode() for sample in samples]
        try:
            self._writer.write_batch(pa.record_batch([pa.array(encoded, pa.large_binary()), inputs], self._schema))
        except OSError as error:
            raise JobError(
                f"Cannot keep a copy of the input in {tempfile.gettempdir()}: {error.strerror or error}. "
                "Make room there, or set TMPDIR to a larger disk."
            ) from None
        self.rows += len(samples)

    def publish(self, folder: RunFolder, shard_rows: int, shards: Container[int]) -> None:
        """Write the files of these shards into the run folder."""

        def write(numbered: tuple[int, pa.Table]) -> None:
            shard, table = numbered
            write_table(_shard_file(folder, shard), table)

        wanted = (
            (shard, table.replace_schema_metadata({"first_row": str(shard * shard_rows)}))
            for shard, table in enumerate(self._cut(shard_rows))
            if shard in shards
        )
        for _ in bounded_map(write, wanted):
            pass

    def samples(self) -> Iterator[Sample]:
        """All that were appended, once more."""
        for table in self._cut(_ROWS_READ_AT_ONCE):
            yield from (Sample(**json.loads(encoded)) for encoded in table["sample"].to_pylist())

    def inputs(self) -> Iterator[Any]:
        """The source row of each sample, as the `input` column stores it."""
        for table in self._cut(_ROWS_READ_AT_ONCE):
            yield from table["input"].to_pylist()

    def close(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._writer.close()
        self._file.close()

    def __enter__(self) -> Spool:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def _cut(self, shard_rows: int) -> Iterator[pa.Table]:
        self._file.seek(0)
        held = self._schema.empty_table()
        with open(self._file.fileno(), "rb", closefd=False) as file:
            for batch in pa.ipc.open_stream(file):
                held = pa.concat_tables([held, pa.Table.from_batches([batch])])
                while len(held) >= shard_rows:
                    yield held.slice(0, shard_rows)
                    held = held.slice(shard_rows)
        if len(held):
            yield held


def encode_table(table: pa.Table) -> bytes:
    """As a compressed Arrow stream."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=_OPTIONS) as writer:
        writer.write_table(table.combine_chunks())
    return bytes(sink.getvalue())


def write_table(file: Location, table: pa.Table) -> None:
    """A file of the spool. It need not survive a power cut."""
    file.write(encode_table(table), sync=False)


def read_shard(folder: RunFolder, shard: int) -> SpooledShard:
    file = _shard_file(folder, shard)
    try:
        table = pa.ipc.open_stream(file.read()).read_all()
    except FileNotFoundError:
        raise JobError(
            f"A worker cannot find {file}. Every node must see output.dir: "
            "use a shared file system, or a URL such as s3://bucket/run."
        ) from None
    except (OSError, pa.ArrowException):
        raise JobError(f"{file} is damaged. Run the job again, which writes it anew.") from None
    samples = [Sample(**json.loads(encoded)) for encoded in table["sample"].to_pylist()]
    return SpooledShard(int(table.schema.metadata[b"first_row"]), samples, table["input"])


def _shard_file(folder: RunFolder, shard: int) -> Location:
    return folder.spool / f"{shard:08d}.arrow"
