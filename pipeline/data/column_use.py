"""Tell the user once which columns join the prompts, and which look as if they should but do not."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from typing import Any

from pipeline.data.chat_columns import CHAT_COLUMNS, is_empty
from pipeline.data.reading import Reading
from pipeline.data.row import cell, nan_as_null, normalize_name, siblings
from pipeline.data.sample import Sample
from pipeline.data.template import compile_template
from pipeline.data.token_ids import TOKEN_PROMPT_COLUMN

log = logging.getLogger(__name__)

# In well-known datasets, each of these holds a part of what the model is asked.
_PROMPT_PARTS = (
    *CHAT_COLUMNS,
    *("system_prompt", "system_message", "function", "tool_choice", "documents"),
    *("instruction", "input", "instances", "context", "choices", "options"),
    *("image", "images", "audio", "audios", "video", "videos"),
)


class ColumnUse:
    def __init__(self, reading: Reading) -> None:
        named = [*reading.prompt_columns, reading.input_column, reading.id_column, reading.continuations]
        if reading.template is not None:
            named += compile_template(reading.template).columns
        self._watched_fields = set(_PROMPT_PARTS) - set(() if reading.chat_columns else CHAT_COLUMNS)
        self._watched = self._watched_fields - {normalize_name(name.partition(".")[0]) for name in named if name}
        if reading.rows == "run":
            self._watched.discard("input")  # the source row, which every completion has
        self._nested_prompt = next((name for name in reading.prompt_columns if "." in name), None)
        self._used: Counter[str] = Counter()  # rows, by column
        self._unused: Counter[str] = Counter()
        self._are_requests = reading.rows == "openai"
        self._encoded_anew = 0  # rows whose prompt is a text, though they have token ids too

    def add(self, row: Mapping[str, Any], sample: Sample) -> None:
        if sample.error is not None or self._are_requests:
            return
        self._encoded_anew += sample.token_ids is None and not is_empty(nan_as_null(cell(row, TOKEN_PROMPT_COLUMN)))
        used = set(sample.chat_columns)
        if self._nested_prompt:
            parent = self._nested_prompt.rpartition(".")[0]
            for name, field in _filled(siblings(row, self._nested_prompt), self._watched_fields):
                (self._used if name in used else self._unused)[f"{parent}.{field}"] += 1
                used.discard(name)  # it hides the column of that name
        for name, column in _filled(row, self._watched):
            (self._used if name in used else self._unused)[column] += 1

    def report(self) -> None:
        if self._used:
            log.info("The chats include %s. dataset.chat_columns=false leaves that out.", _listed(self._used))
        if self._unused:
            log.warning(
                "The prompts leave out %s. If the model should see that, put it into the row's messages, or make the "
                "prompt with dataset.template.",
                _listed(self._unused),
            )
        if self._encoded_anew:
            log.warning(
                "`%s` is not used where a row has another prompt (rows: %s). To use it, set dataset.prompt=%s.",
                TOKEN_PROMPT_COLUMN,
                f"{self._encoded_anew:,}",
                TOKEN_PROMPT_COLUMN,
            )


def _filled(row: Mapping[str, Any], watched: Container[str]) -> Iterator[tuple[str, str]]:
    """The watched columns that hold something: each one's usual name, and its own."""
    for column, value in row.items():
        name = normalize_name(column)
        is_default = name == "tool_choice" and value == "auto"  # what a model does anyway
        if name in watched and not is_default and not is_empty(nan_as_null(value)):
            yield name, column


def _listed(rows: Counter[str]) -> str:
    return ", ".join(f"`{column}` (rows: {count:,})" for column, count in rows.items())
