"""CSV and TSV, as spreadsheets save them. Every cell is text, and stays as it is written."""

from __future__ import annotations

import csv
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from pipeline.data.limits import MAX_ROW_CHARS
from pipeline.data.sources.batch import Row
from pipeline.data.sources.streams import too_large
from pipeline.errors import UsageError

log = logging.getLogger(__name__)

_SAMPLE_LINES = 500
_MOST_ROWS_ABOVE = 30
_NO_SEPARATOR = "\uffff"  # for one column, whose cells may hold any separator without quotes
_FENCE = "```"

Knows = Callable[[Sequence[str]], bool]  # whether these column names hold what the job needs


class _Layout(NamedTuple):
    merit: tuple[Any, ...]
    dialect: dict[str, Any]
    above: int  # rows above the header
    header: list[str]


class Sheet:
    """The header is the row that has the job's columns, so a title or the details of an export may stand above it."""

    def __init__(self, lines: Iterator[str], name: str, separator: str, knows: Knows) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
        sample = list(islice(lines, _SAMPLE_LINES))
        self._name, self._lines = name, chain(sample, lines)
        self._fenced = bool(sample) and sample[0].startswith(_FENCE)
        stated = re.fullmatch(r'"?sep=([^"\n])"?\s*', sample[0], re.IGNORECASE) if sample else None
        if stated or self._fenced:
            sample[0] = "\n"
        separators = stated[1] if stated else dict.fromkeys(f"{separator},;\t|{_NO_SEPARATOR}")
        layouts = [layout for each in separators for layout in _layouts(sample, each, knows)]
        self._layout = max(layouts, key=lambda layout: layout.merit, default=_Layout((), {}, 0, []))
        self.columns = _names(self._layout.header)
        given = [text.strip() for text in self._layout.header]
        for twice in {text for text in given if text and given.count(text) > 1}:
            if knows(given) and not knows([text for text in given if text != twice]):
                raise UsageError(f"{name} has several columns named {twice!r}. Rename all but one.")

    def rows(self) -> Iterator[Row]:
        layout, width, warned = self._layout, len(self.columns), False
        for number, (line, cells) in enumerate(self._records()):
            place = f"line {line} of {self._name}"
            if number == layout.above and number:
                log.info("The header is %s. What stands above it is passed over.", place)
            if number <= layout.above or not _filled(cells) or (self._fenced and cells == [_FENCE]):
                continue
            if width > 1 and cells[:width] == layout.header:  # of a second file that was appended
                continue
            if _filled(cells[width:]):
                raise UsageError(
                    f"Cannot read {place}: it has {len(cells)} cells, and the header has {width}. "
                    f"Put a cell that holds {layout.dialect['delimiter']!r} in double quotes."
                )
            if len(cells) < width and not warned:
                warned = True
                log.warning("There are fewer cells than columns in %s, and maybe later. The rest are null.", place)
            size = sum(map(len, cells))
            if size > MAX_ROW_CHARS:
                raise too_large(place)
            yield Row(dict(zip(self.columns, cells, strict=False)), place, size)

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """Each with the line that it starts in."""
        reader, line = csv.reader(self._lines, strict=True, **self._layout.dialect), 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise UsageError(
                f"Cannot read line {line} of {self._name}: {error}. A quoted cell needs its closing quote, and a "
                "quote within it is written twice."
            ) from None


def _layouts(sample: list[str], separator: str, knows: Knows) -> Iterator[_Layout]:
    """A layout for each row that could be the header under this separator."""
    dialect: dict[str, Any] = {"delimiter": separator}
    if separator == "\t" and _has_bare_quotes(sample):
        dialect["quoting"] = csv.QUOTE_NONE
    for spaced in (False, True):
        dialect = dialect | {"skipinitialspace": spaced}
        rows = _parsed(sample, dialect)
        filled, ends = list(map(_filled, rows[: _MOST_ROWS_ABOVE + 1])), list(map(_end, rows))
        for above, header in enumerate(rows[: len(filled)]):
            if not filled[above] or not _could_follow(filled[:above], header):
                continue
            header = header[: max(ends[above:])]
            below = [(len(row), end) for row, end in zip(rows[above + 1 :], ends[above + 1 :], strict=True) if end]
            if len(header) == 1 and separator != _NO_SEPARATOR and any(end > 1 for _, end in below):
                continue
            fitting = sum(end <= len(header) <= cells for cells, end in below)
            # Spaces after separators belong to the layout only if the header has them too.
            padded = len(header) > 1 and not spaced and all(text.startswith(" ") for text in header[1:])
            fits = 2 * fitting >= len(below) > 0
            yield _Layout((knows(header), fits, _filled(header), -above, not padded), dialect, above, header)


def _could_follow(above: list[int], header: list[str]) -> bool:
    """A row of data can hold a column's name too. Titles are narrower than their table, or set off from it.

    `above` has the number of filled cells in each row above.
    """
    if not any(above):
        return True
    set_off = not above[-1] or _filled(header) > max(above)
    return set_off and not header[0].strip().isdigit()


def _parsed(sample: list[str], dialect: dict[str, Any]) -> list[list[str]]:
    try:
        return list(csv.reader(sample, **dialect))
    except csv.Error:
        return []


def _has_bare_quotes(sample: list[str]) -> bool:
    """Databases write TSV without quoting, so a cell may begin with a quote that is part of its text."""
    try:
        list(csv.reader(sample, delimiter="\t", skipinitialspace=True, strict=True))
    except csv.Error as error:
        return "expected after" in str(error)
    return False


def _filled(cells: Sequence[str]) -> int:
    return sum(not text.isspace() for text in filter(None, cells))


def _end(cells: list[str]) -> int:
    """How many cells there are up to the last that is filled."""
    last = next((text for text in filter(None, reversed(cells)) if not text.isspace()), None)
    return 0 if last is None else len(cells) - cells[::-1].index(last)


def _names(header: list[str]) -> list[str]:
    names: list[str] = []
    for place, text in enumerate(header, 1):
        name = text.strip() or f"column_{place}"
        while name in names:
            name += f"_{place}"
        names.append(name)
    return names
