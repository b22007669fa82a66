"""Which columns hold the prompt and the id."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pipeline.data.dataset_config import ColumnsConfig, DatasetConfig
from pipeline.data.reading import OTHER_PROMPT_COLUMNS, PROMPT_COLUMNS, Reading
from pipeline.data.row import cell, find_column
from pipeline.data.template import compile_template
from pipeline.data.token_ids import TOKEN_PROMPT_COLUMN
from pipeline.errors import UsageError
from pipeline.rules import Rules

log = logging.getLogger(__name__)

_ID_COLUMNS = ("id", "question_id", "custom_id")
_USUAL_PROMPTS = (*PROMPT_COLUMNS, *OTHER_PROMPT_COLUMNS, TOKEN_PROMPT_COLUMN)
_MAX_NAMED = 40


def has_prompt(config: ColumnsConfig, columns: Sequence[str]) -> bool:
    """Whether these could be the names of the job's columns."""
    if config.template is not None:
        return any(find_column(name, columns) for name in _template_columns(config, config.template))
    names = (config.prompt, config.prompt.partition(".")[0]) if config.prompt else None
    return any(find_column(name, columns) for name in names or _USUAL_PROMPTS)


def choose_columns(
    config: DatasetConfig, kind: str, rows: Sequence[Mapping[str, Any]], name: str, rules: Rules
) -> Reading:
    """The reading for a source that begins with these rows."""
    found = _Columns(rows, name)
    reading = Reading(
        None, config.turns, config.system, split_special_tokens=config.split_special_tokens, rules_version=rules.version
    )
    if not isinstance(config, ColumnsConfig):
        if "body" not in found.names:
            raise found.error("has no requests, which have a custom_id, a url and a body", "Use dataset=file")
        return replace(reading, id_column=found.id(config.id, ("custom_id",)), rows="openai")
    reading = replace(
        reading,
        id_column=found.id(config.id, _ID_COLUMNS),
        chat=config.chat,
        regenerate=config.regenerate,
        rows=kind,
        chat_columns=config.chat_columns,
        continuations=config.continuations,
        continue_final=config.continue_final,
    )
    if config.continuations is not None:
        found.require(config.continuations, "dataset.continuations")
    if config.template is not None:
        for column in _template_columns(config, config.template):
            found.require(column, "dataset.template")
        reading, origin = replace(reading, template=config.template, prompt_columns=()), "dataset.template"
    elif config.prompt is not None:
        found.require(config.prompt, "dataset.prompt")
        reading, origin = replace(reading, prompt_columns=(config.prompt,)), f"`{config.prompt}`"
    else:
        reading, origin = found.default_prompt(reading)
    ids = "the rows' numbers" if reading.id_column is None else f"`{reading.id_column}`"
    log.info("Prompts come from %s, and ids from %s.", origin, ids)
    if config.continuations is not None:
        log.info("The job scores the continuations in `%s`, and samples nothing.", config.continuations)
    return reading


def _template_columns(config: ColumnsConfig, source: str) -> Sequence[str]:
    """Those that it needs. Only rows to score may all have one prompt, and their own column then stands in."""
    template = compile_template(source)
    if template.reads_row:
        return template.columns
    if config.continuations is None:
        raise UsageError("dataset.template names no column, so every prompt would be the same. Write {{ column }}.")
    return [config.continuations]


class _Columns:
    def __init__(self, rows: Sequence[Mapping[str, Any]], source: str) -> None:
        self._rows, self._source = rows, source
        self.names = list(dict.fromkeys(column for row in rows for column in row))

    def error(self, problem: str, remedy: str) -> UsageError:
        listed = ", ".join(f"{name:.60}" for name in self.names[:_MAX_NAMED])
        return UsageError(f"{self._source} {problem}. It has: {listed}. {remedy}.")

    def require(self, column: str, key: str) -> None:
        if find_column(column, self.names) or self._is_filled(column):
            return
        field = next(filter(self._is_filled, (f"{name}.{column}" for name in self.names)), None)
        remedy = f"Name one of them, or the field {field:.120}" if field else "Name one of them"
        raise UsageError(f"{key} names {column!r}, but {self.error('has no such column', remedy)}")

    def _is_filled(self, column: str) -> bool:
        return any(cell(row, column) is not None for row in self._rows)

    def id(self, wanted: str | None, usual: Sequence[str]) -> str | None:
        if wanted is None:
            return next(filter(None, (find_column(name, self.names) for name in usual)), None)
        if wanted == "none":
            return None
        self.require(wanted, "dataset.id")
        return wanted

    def default_prompt(self, reading: Reading) -> tuple[Reading, str]:
        """The reading with the prompt columns that the usual names give, and those columns in words."""
        remedy = "Name the column with dataset.prompt, or make the prompt with dataset.template"
        if taken := [column for name in PROMPT_COLUMNS if (column := find_column(name, self.names))]:
            numbered = replace(reading, id_column=None)
            if len(taken) > 1 and all("has both" in (numbered.sample(0, row).error or "") for row in self._rows):
                raise self.error(f"has its prompt in {' or in '.join(taken)}, and the names do not tell", remedy)
            return reading, " or ".join(f"`{column}`" for column in taken)
        scored = reading.continuations and find_column(reading.continuations, self.names)
        for name in OTHER_PROMPT_COLUMNS:
            if (column := find_column(name, self.names)) and column != scored:
                # Rows without an input may leave the key out, so the first rows need not show it.
                more = "input" if name == "instruction" else None
                origin = f"`{column}` with `input`" if more and find_column(more, self.names) else f"`{column}`"
                return replace(reading, prompt_columns=(name,), input_column=more), origin
        if reading.rules.whole_chats and (column := find_column(TOKEN_PROMPT_COLUMN, self.names)):
            return reading, f"`{column}`"
        if {"custom_id", "body"} <= set(self.names):
            remedy = "For a file of requests, use dataset=openai-batch"
        elif {"role", "content"} <= set(self.names):
            remedy = "If these rows are the messages of one chat, put them in a list, as one row's `messages`"
        unused = [name for name in _USUAL_PROMPTS if not (scored and find_column(name, [scored]))]
        raise self.error(f"has no column named {', '.join(unused)}", remedy)
