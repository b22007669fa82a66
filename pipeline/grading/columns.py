"""What a grader reads in an input row: its right answers and its category."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from pipeline.data.row import JSON, cell, nan_as_null
from pipeline.data.sources.run import ID_COLUMN
from pipeline.errors import UsageError
from pipeline.grading.grader_config import AnswerConfig, GraderConfig

log = logging.getLogger(__name__)

_GSM8K_ENDING = re.compile(r"\n#### (.+)\Z")  # its worked solutions end with the answer, on a line of this form
_COLUMNS_NAMED = 20


def values_of(stored: Mapping[str, Any] | str) -> Mapping[str, Any]:
    """The row that the `input` column holds. Its numbers keep their spelling."""
    return JSON.decode(stored) if isinstance(stored, str) else stored


def right_answers(row: Mapping[str, Any], column: str) -> list[str]:
    """Any of them is right. There are none if the cell is empty, or holds neither texts nor numbers."""
    value = cell(row, column)
    return [text for item in (value if isinstance(value, list) else [value]) for text in _spellings(item) if text]


def category_of(row: Mapping[str, Any], config: GraderConfig) -> str | None:
    value = nan_as_null(cell(row, config.category or "category"))
    return None if value in (None, "") or isinstance(value, list | dict) else str(value)


def check_columns(config: GraderConfig, inputs: Iterable[Mapping[str, Any] | str]) -> None:
    """Raises UsageError if no row has a column that the grader needs. Reads only as far as the first that has."""
    answer = config.answer if isinstance(config, AnswerConfig) else None
    missing = {key: column for key, column in (("answer", answer), ("category", config.category)) if column}
    columns: dict[str, None] = {}
    for row in map(values_of, inputs if missing else ()):
        if "answer" in missing and right_answers(row, missing["answer"]):
            _warn_of_generated_answers(row, missing.pop("answer"))
        if "category" in missing and category_of(row, config):
            del missing["category"]
        if not missing:
            return
        if len(columns) < _COLUMNS_NAMED:
            columns |= dict.fromkeys(row)
    for key, column in missing.items():
        known = ", ".join(f"{name:.40}" for name in list(columns)[:_COLUMNS_NAMED])
        raise UsageError(
            f"grader.{key} names the column `{column}`, but no row has a text or a number there. "
            f"Set it to one of the input's columns ({known}), or to a field in one, as in meta.{key}."
        )


def _warn_of_generated_answers(row: Mapping[str, Any], column: str) -> None:
    """A `dataset=run` row has a column of the key's default name. It serves to measure agreement, so is no error."""
    if column == "answer" and ID_COLUMN in row:
        log.warning(
            "The rows are completions of an earlier run, so `answer` is what that run wrote, and the scores measure "
            "agreement with it. For the right answers of its own input, set grader.answer=input.COLUMN."
        )


def _spellings(value: Any) -> list[str]:
    if isinstance(value, str):
        ending = _GSM8K_ENDING.search(text := value.strip())
        return [ending[1].strip() if ending else text]
    if isinstance(value, bool):
        return [str(value), str(value).lower()]
    if not isinstance(value, int | float | Decimal) or not (number := Decimal(str(value))).is_finite():
        return []
    if abs(number.adjusted()) > 400:  # beyond a float: its digits are not worth writing out
        return [str(value)]
    # In plain digits, as LaTeX reads 1e-05 as e - 5. And pandas makes 18.0 of 18 in a column that has a gap.
    digits = f"{number:f}"
    return list(dict.fromkeys([digits, re.sub(r"\.0+$", "", digits)]))
