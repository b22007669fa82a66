"""Typed sources: Parquet and Arrow files, and the tables of `datasets`. Their rows keep one struct type."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.data.limits import MAX_ROW_CHARS, too_large
from pipeline.data.sources.batch import BATCH_ROWS, Batch, Row
from pipeline.data.sources.listing import InputFile
from pipeline.data.sources.streams import compression_of, open_bytes, read_errors_as_usage
from pipeline.data.store.parallel import bounded_map
from pipeline.errors import UsageError


def read_tables(files: Sequence[InputFile]) -> tuple[pa.DataType, Iterator[Batch]]:
    """The type that holds every file's rows, and the rows."""
    unified = None
    for file, schema in zip(files, bounded_map(_schema, files), strict=True):
        try:
            unified = schema if unified is None else pa.unify_schemas([unified, schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise UsageError(
                f"The columns of {file.location} do not fit those of the files before it: {error}. "
                "Give each column one type, or run these files as separate jobs."
            ) from None
    input_type = row_type(unified, str(files[0].location))

    def batches() -> Iterator[Batch]:
        for file in files:
            with _opened(file) as (_, stored):
                yield from typed_batches(stored, input_type, str(file.location), file.partitions)

    return input_type, batches()


def row_type(schema: pa.Schema, name: str) -> pa.DataType:
    fields = [pa.field(field.name, _storage_type(field.type)) for field in schema]
    try:
        if len(set(schema.names)) < len(fields):
            raise pa.ArrowInvalid("two have the same name")
        # The spool is an Arrow stream and the parts are Parquet. Each has its own limit of nesting.
        stored = pa.schema([("input", pa.struct(fields))])
        batch, part = pa.record_batch([pa.nulls(1, pa.struct(fields))], stored), pa.BufferOutputStream()
        pa.ipc.read_record_batch(batch.serialize(), stored)
        pq.write_table(stored.empty_table(), part)
        pq.read_schema(pa.BufferReader(part.getvalue()))
    except (pa.ArrowException, OSError) as error:
        raise UsageError(f"The columns of {name} cannot be kept in Parquet: {error}. Change or drop them.") from None
    return pa.struct(fields)


def typed_batches(
    stored: Iterable[pa.RecordBatch], input_type: pa.DataType, name: str, constants: dict[str, str | None]
) -> Iterator[Batch]:
    first = 0
    for whole in stored:
        for start in range(0, len(whole), BATCH_ROWS):
            batch = whole.slice(start, BATCH_ROWS)
            places = [f"row {first + offset} of {name}" for offset in range(len(batch))]
            first += len(batch)
            try:
                columns = [
                    batch[field.name]
                    if field.name in batch.schema.names
                    else pa.repeat(constants.get(field.name), len(batch))
                    for field in input_type
                ]
                columns = [_cast(column, field.type) for column, field in zip(columns, input_type, strict=True)]
                inputs = pa.StructArray.from_arrays(columns, fields=list(input_type))
                if inputs.nbytes > MAX_ROW_CHARS:
                    _check_sizes(inputs, places)
                values = inputs.to_pylist()
            except (pa.ArrowException, ValueError, OverflowError) as error:
                raise UsageError(f"Cannot read {places[0]}, or one soon after it: {error}. Correct it.") from None
            yield Batch(list(map(Row, values, places)), inputs)


def _cast(column: pa.Array, kind: pa.DataType) -> pa.Array:
    return pa.nulls(len(column), kind) if pa.types.is_null(column.type) else column.cast(kind)


def _check_sizes(inputs: pa.Array, places: list[str]) -> None:
    for offset, place in enumerate(places):
        if inputs.slice(offset, 1).nbytes > MAX_ROW_CHARS:
            raise too_large(place)


def _storage_type(kind: pa.DataType) -> pa.DataType:
    """The type without what only encodes it, such as a dictionary, which would differ from batch to batch."""
    if isinstance(kind, pa.BaseExtensionType):
        return _storage_type(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _storage_type(kind.value_type)
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _storage_type(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_storage_type(kind.key_type), _storage_type(kind.item_type))
    if pa.types.is_large_list(kind):
        return pa.large_list(_storage_type(kind.value_type))
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(_storage_type(kind.value_type))
    return {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(kind, kind)


def _schema(file: InputFile) -> pa.Schema:
    with _opened(file) as (schema, _):
        own = [(field.name, _storage_type(field.type)) for field in schema]
        return pa.schema(own + [(key, pa.string()) for key in file.partitions if key not in schema.names])


@contextmanager
def _opened(file: InputFile) -> Iterator[tuple[pa.Schema, Iterable[pa.RecordBatch]]]:
    with read_errors_as_usage(file.location), ExitStack() as held:
        stored = held.enter_context(file.location.open_seekable())
        if compression_of(stored.read(8)):  # both formats are read from their end
            stored = held.enter_context(tempfile.TemporaryFile())
            with open_bytes(file.location) as stream:
                shutil.copyfileobj(stream, stored)
        stored.seek(0)
        mark = stored.read(6)
        stored.seek(0)
        if file.format == "parquet":
            parquet = pq.ParquetFile(stored, buffer_size=1 << 20, pre_buffer=False)
            yield parquet.schema_arrow, parquet.iter_batches(BATCH_ROWS, use_threads=False)
        elif mark == b"ARROW1":
            reader = pa.ipc.open_file(stored)
            yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = pa.ipc.open_stream(stored)
            yield reader.schema, reader
