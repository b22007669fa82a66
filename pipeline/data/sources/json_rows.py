"""JSON Lines, a JSON array, or objects one after another. One reader streams them all, whatever the file's name."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from pipeline.data.limits import MAX_NESTING, MAX_ROW_CHARS
from pipeline.data.row import JSON, too_deep
from pipeline.data.sources.batch import Row
from pipeline.data.sources.streams import check_decoded, too_large
from pipeline.errors import UsageError

_CHUNK_CHARS = 1 << 18
_BETWEEN_ROWS = re.compile(r"(?:[\s,\ufeff]+|(?://|```).*)*+")  # also comment lines and a pasted code fence
_LONGEST_WORD = 12  # a literal or an escape that the end of a chunk cuts fails within this many characters of it


def read_json(text: IO[str], name: str) -> Iterator[Row]:
    cursor = _Cursor(text, name)
    in_array = False
    is_array = cursor.peek() == "["
    while mark := cursor.peek():
        if is_array and mark == ("]" if in_array else "["):
            in_array = not in_array
            cursor.skip(1)
        else:
            yield cursor.row()
    if in_array:
        raise UsageError(f"Cannot read {cursor.place}: the file ends before its array does. Was it cut short?")


class _Cursor:
    def __init__(self, text: IO[str], name: str) -> None:
        self._text, self._name = text, name
        self._held, self._at, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"line {self._line} of {self._name}"

    def peek(self) -> str:
        """The first character of what comes next, or none at the file's end."""
        while True:
            gap = _BETWEEN_ROWS.match(self._held, self._at)
            end = gap.end() if gap else self._at
            if end + len("```") <= len(self._held) or not self._fill():
                self.skip(end - self._at)
                return self._held[self._at : self._at + 1]

    def skip(self, count: int) -> None:
        self._line += self._held.count("\n", self._at, self._at + count)
        self._at += count

    def row(self) -> Row:
        place = self.place
        value, end = self._value()
        text = self._held[self._at : end]
        if len(text) > MAX_ROW_CHARS:
            raise too_large(place)
        check_decoded(text, place)
        self.skip(len(text))
        if isinstance(value, str) and self.peek() != ":":
            return Row({"prompt": value}, place, len(text), f'{{"prompt": {text}}}')
        if not isinstance(value, dict):
            raise UsageError(f'Cannot read {place}: a row must be an object, such as {{"prompt": "Hi"}}.')
        if too_deep(text, value):
            raise self._too_deep(place)
        return Row(value, place, len(text), text)

    def _value(self) -> tuple[Any, int]:
        while True:
            try:
                return JSON.raw_decode(self._held, self._at)
            except RecursionError:
                raise self._too_deep(self.place) from None
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos + _LONGEST_WORD > len(self._held)
                if cut and self._fill():
                    continue
                lines = self._held.count("\n", self._at, error.pos)
                near = self._held[max(error.pos - 20, self._at) : error.pos + 20]
                cause = (
                    f"{error.msg.removesuffix(' at')}{f' in line {self._line + lines}' if lines else ''}, near {near!r}"
                )
            except ValueError:
                cause = "it has an integer of thousands of digits"
            raise UsageError(f"Cannot read {self.place} as JSON: {cause}. Correct or remove that row.")

    def _fill(self) -> bool:
        """Read on, by as much again as is held, so that a long row is parsed only a few times."""
        kept = self._held[self._at :]
        if len(kept) > MAX_ROW_CHARS:
            raise too_large(self.place)
        more = self._text.read(max(_CHUNK_CHARS, len(kept)))
        if more:
            self._held, self._at = kept + more, 0
        return bool(more)

    @staticmethod
    def _too_deep(place: str) -> UsageError:
        return UsageError(f"Cannot read {place}: a row may nest up to {MAX_NESTING} levels. Flatten or remove it.")
