"""`input.sha256`: the hash of a job's input, which a run's parts alone give again.

Stored runs hold it, so its bytes are fixed for good.
"""

from __future__ import annotations

import datetime
import hashlib
import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from pipeline.data.sample import Sample

# Parquet has neither seconds nor dates in milliseconds, so a part gives these types back changed.
_AS_STORED = {pa.date64(): pa.date32(), pa.time32("s"): pa.time32("ms")}


class InputHash:
    """Covers the type, as all parts must have one schema; each row as it is stored; and what the job made of it."""

    def __init__(self, input_type: pa.DataType) -> None:
        self._hasher = hashlib.sha256(_line(_described(input_type)))

    def add(self, sample: Sample, stored: Mapping[str, Any] | str) -> None:
        """`stored` is the row's `input`: its JSON text, or all its columns."""
        code = sample.error and sample.error.partition(":")[0]  # the wording is free to change
        meaning: list[Any] = [sample.id, sample.turns, sample.text, sample.seed, sample.protocol, sample.sampling, code]
        if sample.template_args:
            meaning.append(sample.template_args)
        if sample.split_special_tokens:
            meaning.append("split_special_tokens")
        if sample.token_ids is not None:
            meaning.append(["token_ids", sample.token_ids])
        if sample.continuations is not None:
            meaning.append(["continuations", sample.continuations])
        if sample.continue_final:
            meaning.append("continue_final")
        self._hasher.update(_line([meaning, stored]))

    def hexdigest(self) -> str:
        return self._hasher.hexdigest()


def _line(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), default=_as_text).encode() + b"\n"


def _as_text(value: Any) -> str:
    if isinstance(value, datetime.datetime) and value.tzinfo:
        value = value.astimezone(datetime.UTC)
    return value.hex() if isinstance(value, bytes) else str(value)


def _described(kind: pa.DataType) -> Any:
    if pa.types.is_struct(kind):
        return {field.name: _described(field.type) for field in kind}
    if pa.types.is_map(kind):
        return ["map", _described(kind.key_type), _described(kind.item_type)]
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return ["list" if pa.types.is_list(kind) else "large_list", _described(kind.value_type)]
    if pa.types.is_timestamp(kind):
        return ["timestamp", "ms" if kind.unit == "s" else kind.unit, kind.tz]
    return str(_AS_STORED.get(kind, kind))
