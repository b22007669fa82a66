"""Open the source that the `dataset` keys name."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice

import pyarrow as pa

from pipeline.data.dataset_config import ColumnsConfig, DatasetConfig, FileConfig, HubConfig, MtBenchConfig, RunConfig
from pipeline.data.reading import Reading
from pipeline.data.sources import mt_bench
from pipeline.data.sources.batch import Batch, Row, in_batches
from pipeline.data.sources.columns import choose_columns, has_prompt
from pipeline.data.sources.hub import read_hub
from pipeline.data.sources.json_rows import read_json
from pipeline.data.sources.listing import InputFile, list_files, names_a_run
from pipeline.data.sources.run import read_run, with_run_defaults
from pipeline.data.sources.sheets import read_sheet
from pipeline.data.sources.streams import as_text, open_bytes, read_lines
from pipeline.data.sources.tables import read_tables
from pipeline.data.sources.template_file import with_template_text
from pipeline.data.store.credentials import redact
from pipeline.data.store.location import StorageError
from pipeline.errors import UsageError
from pipeline.rules import CURRENT_RULES, Rules

_Rows = tuple[str, pa.DataType, Iterator[Batch]]  # the kind of the rows, for `Reading.rows`, and their type


@dataclass(frozen=True)
class Source:
    batches: Iterator[Batch]  # a fault of a file raises UsageError when the reading comes to it
    reading: Reading
    input_type: pa.DataType


def open_source(config: DatasetConfig, rules: Rules = CURRENT_RULES) -> Source:
    if isinstance(config, ColumnsConfig):
        config = with_template_text(config)
    if isinstance(config, HubConfig):
        name = redact(config.name or config.path or "")
        kind, (input_type, batches) = "typed", read_hub(config, name)
    elif isinstance(config, ColumnsConfig) and _is_run(config):
        config, name = with_run_defaults(config), redact(config.path or "")
        kind, input_type = "run", pa.string()
        batches = in_batches(read_run(config), input_type)
    else:
        address = config.path or str(mt_bench.fetch_questions())
        name = redact(address)
        with _as_bad_input():
            kind, input_type, batches = _read_files(config, address, rules)
    batches = _limited(batches, config.limit)
    first = next(batches, None)
    if first is None:
        raise UsageError(f"{name} has no rows.")
    reading = choose_columns(config, kind, [row.values for row in first.rows], name, rules)
    if isinstance(config, MtBenchConfig):
        reading = replace(reading, protocols=mt_bench.PROTOCOLS)
    return Source(chain([first], batches), reading, input_type)


def _is_run(config: ColumnsConfig) -> bool:
    """`dataset=file` takes a run folder for its completions too, unless a key says that it is after the files."""
    if isinstance(config, RunConfig):
        return True
    if isinstance(config, FileConfig) and (config.format or config.encoding):
        return False
    with _as_bad_input():
        return config.path is not None and names_a_run(config.path)


def _read_files(config: DatasetConfig, address: str, rules: Rules) -> _Rows:
    format, encoding = (config.format, config.encoding) if isinstance(config, FileConfig) else (None, None)
    files = list_files(address, format if isinstance(config, ColumnsConfig) else "json")
    if files[0].format in ("parquet", "arrow"):
        if encoding:
            raise UsageError(f"dataset.encoding is for text files, and {files[0].location} is none. Leave it out.")
        return "typed", *read_tables(files)
    rows: Iterable[Row]
    if files[0].format in ("csv", "tsv") and isinstance(config, ColumnsConfig):
        columns, rows = _read_sheets(files, config, encoding, rules)
        kind, input_type = "cells", pa.struct([(column, pa.string()) for column in columns])
    elif files[0].format == "text":
        rows = (row for file in files for row in _read_text(file, encoding, rules))
        kind, input_type = "cells", pa.struct([("text", pa.string())])
    else:
        rows = (row for file in files for row in _read_json(file, encoding))
        kind, input_type = "json", pa.string()
    return kind, input_type, in_batches(islice(rows, config.limit and min(config.limit, sys.maxsize)), input_type)


def _read_json(file: InputFile, encoding: str | None) -> Iterator[Row]:
    with open_bytes(file.location) as stream:
        head = stream.peek()
        start = head[:1024].lstrip(b"\xef\xbb\xbf\xff\xfe\x00 \t\r\n")  # past a byte-order mark and spaces
        if file.format is None and start and not start.startswith((b"{", b"[")):
            raise UsageError(f"The name of {file.location} does not tell its format. Set dataset.format.")
        yield from read_json(as_text(stream, encoding or json.detect_encoding(head)), str(file.location))


def _read_text(file: InputFile, encoding: str | None, rules: Rules) -> Iterator[Row]:
    name = str(file.location)
    for number, line in enumerate(read_lines(file.location, encoding, rules), 1):
        if line.strip():
            yield Row({"text": line.removesuffix("\n")}, f"line {number} of {name}", len(line))


def _read_sheets(
    files: list[InputFile], config: ColumnsConfig, encoding: str | None, rules: Rules
) -> tuple[list[str], Iterator[Row]]:
    """The columns of all the files, and their rows. The first file is opened only once, as it may be a pipe."""

    def read(file: InputFile) -> tuple[list[str], Iterator[Row]]:
        lines, separator = read_lines(file.location, encoding, rules), "\t" if file.format == "tsv" else ","
        return read_sheet(lines, str(file.location), separator, partial(has_prompt, config))

    first_columns, first_rows = read(files[0])
    other_columns = (column for file in files[1:] for column in read(file)[0])
    other_rows = (row for file in files[1:] for row in read(file)[1])
    nulls = dict.fromkeys(chain(first_columns, other_columns))
    return list(nulls), (row._replace(values=nulls | row.values) for row in chain(first_rows, other_rows))


def _limited(batches: Iterator[Batch], limit: int | None) -> Iterator[Batch]:
    with _as_bad_input():
        for batch in batches:
            if limit is not None and len(batch.rows) >= limit:
                yield Batch(batch.rows[:limit], batch.inputs[:limit])
                return
            limit = limit and limit - len(batch.rows)
            yield batch


@contextmanager
def _as_bad_input() -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        raise UsageError(str(error)) from None
