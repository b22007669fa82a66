"""A completion's record, and the Parquet bytes of a shard of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

_GROUP_ROWS = 16_384


class Record(NamedTuple):
    """A row of a part, without its `input`."""

    row: int
    id: str
    child: int
    turn: int
    seed: int
    prompt: str
    prompt_tokens: int
    text: str
    token_ids: list[int]
    logprobs: list[float] | None
    top_logprobs: list[list[dict[str, float]]] | None  # each has `token_id` and `logprob`
    finish_reason: str
    error: str | None
    # Each of these is None unless it is known.
    prompt_token_ids: list[int] | None = None  # no part stores them
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None  # beside an `answer`, None says that a call is malformed
    answer: str | None = None

    @property
    def is_unparsed(self) -> bool:
        return self.answer is not None and self.tool_calls is None


_FIELDS = (
    pa.field("row", pa.int64()),
    pa.field("id", pa.string()),
    pa.field("child", pa.int32()),
    pa.field("turn", pa.int32()),
    pa.field("seed", pa.int64(), nullable=False),
    pa.field("prompt", pa.string()),
    pa.field("prompt_tokens", pa.int32()),
    pa.field("text", pa.string()),
    pa.field("token_ids", pa.list_(pa.int32())),
    pa.field("logprobs", pa.list_(pa.float32())),
    pa.field("top_logprobs", pa.list_(pa.list_(pa.struct([("token_id", pa.int32()), ("logprob", pa.float32())])))),
    pa.field("finish_reason", pa.string()),
    pa.field("error", pa.string()),
)
RECORD_SCHEMA = pa.schema(_FIELDS)
RECORD_COLUMNS = tuple(RECORD_SCHEMA.names)  # the first fields of a `Record`, which every part has

_FUNCTION = pa.struct([("name", pa.string()), ("arguments", pa.string())])
_PARSED_FIELDS = (
    pa.field("reasoning", pa.string()),
    pa.field("answer", pa.string()),
    pa.field("tool_calls", pa.list_(pa.struct([("type", pa.string()), ("function", _FUNCTION)]))),
)
PARSED_COLUMNS = tuple(field.name for field in _PARSED_FIELDS)  # only the parts of a job that parses have these


def record_schema(*, parsed: bool) -> pa.Schema:
    return pa.schema([*_FIELDS, *_PARSED_FIELDS]) if parsed else RECORD_SCHEMA


def part_schema(input_type: pa.DataType, *, parsed: bool = False) -> pa.Schema:
    return record_schema(parsed=parsed).append(pa.field("input", input_type))


def record_bytes(record: Record) -> int:
    """About the size of its data."""
    numbers = len(record.token_ids) + len(record.logprobs or ()) + 2 * sum(map(len, record.top_logprobs or ()))
    text = len(record.text) * (1 if record.answer is None else 2)  # the parsed columns hold it again
    return len(record.id) + len(record.prompt) + text + 4 * numbers


def row_groups(sizes: Sequence[int], max_bytes: int) -> Iterator[slice]:
    """Where a part is cut, given the size of each of its rows."""
    start = held = 0
    for position, size in enumerate(sizes):
        if position > start and (position - start == _GROUP_ROWS or held + size > max_bytes):
            yield slice(start, position)
            start, held = position, 0
        held += size
    yield slice(start, len(sizes))


def write_part(
    file: IO[bytes], groups: Iterable[pa.Table], inputs: pa.ChunkedArray, first_row: int, *, parsed: bool = False
) -> None:
    """Write a shard's sorted records, a row group at a time. `inputs` has the source row of each of its samples.

    Each table is contiguous and every option is fixed, so the bytes depend on the records and on pyarrow alone.
    """
    schema = part_schema(inputs.type, parsed=parsed)
    with pq.ParquetWriter(
        file,
        schema,
        version="2.6",
        data_page_version="1.0",
        compression="zstd",
        compression_level=3,
        use_dictionary=["finish_reason", "error"],
        write_statistics=["row", "id", "child", "turn", "finish_reason"],
        data_page_size=1 << 20,
        write_batch_size=1024,
    ) as writer:
        for group in groups:
            sources = inputs.take([row - first_row for row in group["row"].to_pylist()])
            columns = [*group.select(record_schema(parsed=parsed).names).columns, sources]
            writer.write_table(pa.Table.from_arrays(columns, schema=schema).combine_chunks())
