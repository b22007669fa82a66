"""A completion's record, and the Parquet bytes of a shard of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq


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


def part_schema(input_type: pa.DataType) -> pa.Schema:
    return pa.schema([*_FIELDS, pa.field("input", input_type)])


def encode_part(records: Sequence[Record], inputs: pa.ChunkedArray) -> bytes:
    """The file for a shard's sorted records. `inputs` has the source row of each of the shard's samples.

    The table is contiguous and every option is fixed, so the bytes depend on the records and on pyarrow alone.
    """
    columns = [pa.array(values, field.type) for values, field in zip(zip(*records, strict=True), _FIELDS, strict=True)]
    columns.append(inputs.take([record.row - records[0].row for record in records]))
    sink = pa.BufferOutputStream()
    pq.write_table(
        pa.Table.from_arrays(columns, schema=part_schema(inputs.type)).combine_chunks(),
        sink,
        version="2.6",
        data_page_version="1.0",
        compression="zstd",
        compression_level=3,
        use_dictionary=["finish_reason", "error"],
        write_statistics=["row", "id", "child", "turn", "finish_reason"],
        row_group_size=16_384,
        data_page_size=1 << 20,
        write_batch_size=1024,
    )
    return bytes(sink.getvalue())
