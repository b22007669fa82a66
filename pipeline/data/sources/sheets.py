"""CSV and TSV, as spreadsheets save them. Every cell is text, and stays as it is written.

`csv.reader` does the parsing. What this module adds is to find the header: the row that names the job's columns. That
settles the separator too, and lets a title or the details of an export stand above the table.
"""

from __future__ import annotations

import csv
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, compress, count, islice
from typing import Any, NamedTuple

from pipeline.data.limits import MAX_ROW_CHARS, too_large
from pipeline.data.sources.batch import Row
from pipeline.errors import UsageError

log = logging.getLogger(__name__)

_SAMPLE_LINES = 500
_MAX_ROWS_ABOVE_HEADER = 30
_NO_SEPARATOR = "\uffff"  # for one column, whose cells may hold any separator without quotes
_SEPARATORS = ",;\t|" + _NO_SEPARATOR
_SEP_LINE = re.compile(r'"?sep=([^"\n])"?\s*', re.IGNORECASE)  # Excel's way to state the separator
_CODE_FENCE = "```"

HasPrompt = Callable[[Sequence[str]], bool]  # whether these column names hold the job's prompt


class _Header(NamedTuple):
    cells: list[str]
    row: int
    dialect: dict[str, Any]  # for `csv.reader`
    fits: bool  # at least half of the rows below have as many cells


def read_sheet(
    lines: Iterator[str], name: str, separator: str, has_prompt: HasPrompt
) -> tuple[list[str], Iterator[Row]]:
    """The names of the columns, and the rows. `separator` is the one that the file's name suggests."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    sample = list(islice(lines, _SAMPLE_LINES)) or [""]
    stated, fenced = _SEP_LINE.fullmatch(sample[0]), sample[0].startswith(_CODE_FENCE)
    if stated or fenced:
        sample[0] = "\n"
    separators = stated[1] if stated else separator + _SEPARATORS.replace(separator, "")
    candidates = [header for each in separators for header in _possible_headers(sample, each)]
    if not candidates:  # a blank file, or one whose first row is narrower than its table
        candidates = [_Header([], 0, {"delimiter": separators[0]}, fits=False)]
    header = max(candidates, key=lambda header: _rank(header, has_prompt))
    names = [text.strip() for text in header.cells]
    for repeated in {text for text in names if text and names.count(text) > 1}:
        if has_prompt(names) and not has_prompt([text for text in names if text != repeated]):
            raise UsageError(f"{name} has several columns named {repeated!r}. Rename all but one.")
    columns = _unique(names)
    return columns, _rows(chain(sample, lines), name, header, columns, fenced)


def _rows(lines: Iterator[str], name: str, header: _Header, columns: list[str], fenced: bool) -> Iterator[Row]:
    width, warned = len(columns), False
    for row, (place, cells) in enumerate(_parse(lines, name, header.dialect)):
        if row == header.row > 0:
            log.info("The header is %s. What stands above it is passed over.", place)
        repeats_header = width > 1 and cells[:width] == header.cells  # as when two files were joined
        if row <= header.row or repeats_header or not _filled(cells) or (fenced and cells == [_CODE_FENCE]):
            continue
        if _filled(cells[width:]):
            raise UsageError(
                f"Cannot read {place}: it has {len(cells)} cells, and the header has {width}. "
                f"Put a cell that holds {header.dialect['delimiter']!r} in double quotes."
            )
        if len(cells) < width and not warned:
            warned = True
            log.warning("There are fewer cells than columns in %s, and maybe later. The rest are null.", place)
        size = sum(map(len, cells))
        if size > MAX_ROW_CHARS:
            raise too_large(place)
        yield Row(dict(zip(columns, cells, strict=False)), place, size)


def _parse(lines: Iterator[str], name: str, dialect: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """Each row's cells, with the place where it starts."""
    reader, place = csv.reader(lines, strict=True, **dialect), f"line 1 of {name}"
    try:
        for cells in reader:
            yield place, cells
            place = f"line {reader.line_num + 1} of {name}"
    except csv.Error as error:
        raise UsageError(
            f"Cannot read {place}: {error}. A quoted cell needs its closing quote, and a quote within it is "
            "written twice."
        ) from None


def _rank(header: _Header, has_prompt: HasPrompt) -> tuple[int, ...]:
    """The header is the candidate that ranks highest, and of equals the first."""
    unskipped_spaces = len(header.cells) > 1 and all(text.startswith(" ") for text in header.cells[1:])
    return has_prompt(header.cells), header.fits, _filled(header.cells), -header.row, not unskipped_spaces


def _possible_headers(sample: list[str], separator: str) -> Iterator[_Header]:
    quoting = csv.QUOTE_NONE if separator == "\t" and _is_unquoted_tsv(sample) else csv.QUOTE_MINIMAL
    for skip_spaces in (False, True):
        dialect: dict[str, Any] = {"delimiter": separator, "quoting": quoting, "skipinitialspace": skip_spaces}
        try:
            rows = list(csv.reader(sample, **dialect))
        except csv.Error:
            continue
        widths = list(map(_used_width, rows))
        filled = list(map(_filled, rows[: _MAX_ROWS_ABOVE_HEADER + 1]))
        for row in range(len(filled)):
            if not filled[row] or not _stands_out(rows[row], filled[:row]):
                continue
            cells = rows[row][: max(widths[row:])]  # less the columns at the end that are empty throughout
            below = [other for other in range(row + 1, len(rows)) if widths[other]]
            if len(cells) == 1 and separator != _NO_SEPARATOR and any(widths[other] > 1 for other in below):
                continue
            fitting = sum(widths[other] <= len(cells) <= len(rows[other]) for other in below)
            yield _Header(cells, row, dialect, fits=2 * fitting >= len(below) > 0)


def _stands_out(cells: list[str], filled_above: list[int]) -> bool:
    """A row of data may hold a column's name too. A header is wider than all above it, or follows an empty row."""
    if not any(filled_above):
        return True
    is_numbered = cells[0].strip().isdigit()
    return not is_numbered and (filled_above[-1] == 0 or _filled(cells) > max(filled_above))


def _is_unquoted_tsv(sample: list[str]) -> bool:
    """Databases write TSV without quoting, so a cell may begin with a quote that is part of its text."""
    try:
        list(csv.reader(sample, delimiter="\t", skipinitialspace=True, strict=True))
    except csv.Error as error:
        return "expected after" in str(error)
    return False


def _filled(cells: Sequence[str]) -> int:
    """How many cells are not blank."""
    return sum(map(bool, map(str.strip, cells)))


def _used_width(cells: Sequence[str]) -> int:
    """The number of the last cell that is not blank, counted from 1."""
    return max(compress(count(1), map(str.strip, cells)), default=0)


def _unique(names: list[str]) -> list[str]:
    unique: list[str] = []
    for number, text in enumerate(names, 1):
        name = text or f"column_{number}"
        while name in unique:
            name += f"_{number}"
        unique.append(name)
    return unique
