"""JSON Lines, a JSON array, or objects one after another. One reader streams them all, whatever the file's name.

`json` parses each row. This module only steps from one row to the next, and keeps each row's text as it is written.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from pipeline.data.limits import MAX_ROW_CHARS, too_deep, too_large
from pipeline.data.row import JSON, nests_too_deep
from pipeline.data.sources.batch import Row
from pipeline.data.sources.streams import check_decoded
from pipeline.errors import UsageError

_CHUNK_CHARS = 1 << 18
_BETWEEN_ROWS = re.compile(r"(?:[\s,\ufeff]+|(?://|```).*)*+")  # also comment lines and a pasted code fence
_LONGEST_LITERAL = 12  # a literal or an escape that the buffer's end cuts fails within this many characters of it


def read_json(text: IO[str], name: str) -> Iterator[Row]:
    cursor = _Cursor(text, name)
    is_array = cursor.peek() == "["
    in_array = False
    while character := cursor.peek():
        if is_array and character == ("]" if in_array else "["):
            in_array = not in_array
            cursor.advance(1)
        else:
            yield _read_row(cursor)
    if in_array:
        raise UsageError(f"Cannot read {cursor.place}: the file ends before its array does. Was it cut short?")


def _read_row(cursor: _Cursor) -> Row:
    place = cursor.place
    value, text = cursor.decode()
    if len(text) > MAX_ROW_CHARS:
        raise too_large(place)
    check_decoded(text, place)
    cursor.advance(len(text))
    if isinstance(value, str) and cursor.peek() != ":":
        return Row({"prompt": value}, place, len(text), f'{{"prompt": {text}}}')
    if not isinstance(value, dict):
        raise UsageError(f'Cannot read {place}: a row must be an object, such as {{"prompt": "Hi"}}.')
    if nests_too_deep(text, value):
        raise too_deep(place)
    return Row(value, place, len(text), text)


class _Cursor:
    """A position in a stream of text, with a buffer of what follows it."""

    def __init__(self, text: IO[str], name: str) -> None:
        self._text, self._name = text, name
        self._buffer, self._offset, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"line {self._line} of {self._name}"

    def peek(self) -> str:
        """Pass over what stands between rows, and return the next character. It is empty at the file's end."""
        while True:
            gap = _BETWEEN_ROWS.match(self._buffer, self._offset)
            end = gap.end() if gap else self._offset
            if end + len("```") <= len(self._buffer) or not self._read_more():
                self.advance(end - self._offset)
                return self._buffer[self._offset : self._offset + 1]

    def advance(self, characters: int) -> None:
        self._line += self._buffer.count("\n", self._offset, self._offset + characters)
        self._offset += characters

    def decode(self) -> tuple[Any, str]:
        """The value that starts here, and its text."""
        while True:
            try:
                value, end = JSON.raw_decode(self._buffer, self._offset)
                return value, self._buffer[self._offset : end]
            except RecursionError:
                raise too_deep(self.place) from None
            except json.JSONDecodeError as error:
                at_end = error.msg.startswith("Unterminated") or error.pos + _LONGEST_LITERAL > len(self._buffer)
                if at_end and self._read_more():
                    continue
                lines = self._buffer.count("\n", self._offset, error.pos)
                where = f" in line {self._line + lines}" if lines else ""
                near = self._buffer[max(error.pos - 20, self._offset) : error.pos + 20]
                cause = f"{error.msg.removesuffix(' at')}{where}, near {near!r}"
            except ValueError:
                cause = "it has an integer of thousands of digits"
            raise UsageError(f"Cannot read {self.place} as JSON: {cause}. Correct or remove that row.")

    def _read_more(self) -> bool:
        """At least double the buffer, so that a long row is parsed only a few times. False at the file's end."""
        unread = self._buffer[self._offset :]
        if len(unread) > MAX_ROW_CHARS:
            raise too_large(self.place)
        more = self._text.read(max(_CHUNK_CHARS, len(unread)))
        if more:
            self._buffer, self._offset = unread + more, 0
        return bool(more)
