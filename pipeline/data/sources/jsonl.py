"""JSON Lines."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from pipeline.data.store.location import Location, StorageError
from pipeline.errors import UsageError


class SourceRow(NamedTuple):
    values: dict[str, Any]
    input: Any  # the row unchanged, for the `input` column
    place: str  # for messages, such as "line 7 of prompts.jsonl"


class _Decimal(float):
    """A number that remembers its spelling, so that the id 1.10 is not 1.1."""

    text: str

    def __new__(cls, text: str) -> _Decimal:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


def read_jsonl(file: Location) -> Iterator[SourceRow]:
    decoder = json.JSONDecoder(parse_float=_Decimal)
    name = str(file)
    try:
        with file.open() as stream:
            for number, raw in enumerate(io.BufferedReader(stream, 1 << 20), 1):
                place = f"line {number} of {name}"
                try:
                    line = raw.decode("utf-8-sig").strip()
                    values = decoder.decode(line) if line else None
                except UnicodeDecodeError:
                    raise UsageError(f"Cannot read {place}: it is not UTF-8. Save the file as UTF-8.") from None
                except (ValueError, RecursionError) as error:
                    raise UsageError(f"Cannot read {place} as JSON: {error}. Correct or remove it.") from None
                if isinstance(values, dict):
                    yield SourceRow(values, line, place)
                elif line:
                    raise UsageError(f'Cannot read {place}: a row must be an object, such as {{"prompt": "Hi"}}.')
    except FileNotFoundError:
        raise UsageError(f"dataset.path names {file}, which does not exist.") from None
    except StorageError as error:
        raise UsageError(str(error)) from None
