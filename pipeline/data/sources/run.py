"""`dataset=run`: a row for each completion of an earlier run.

A row holds the completion's own `row`, `id`, `child` and `turn`, which lead back to it. It holds no path and no time,
so the same completions give the same rows wherever their folder lies.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pipeline.data.dataset_config import ColumnsConfig
from pipeline.data.exports.answers import Answers, answer_of, answers_of
from pipeline.data.exports.chats import RowChats
from pipeline.data.exports.json_lines import input_object, json_line
from pipeline.data.limits import MAX_ROW_CHARS, too_large
from pipeline.data.reading import Reading
from pipeline.data.row import JSON, normalize_name
from pipeline.data.sources.batch import Row
from pipeline.data.store.fixed_faults import warn_of_fixed_faults
from pipeline.data.store.grades import Grade, require_grades
from pipeline.data.store.reader import Run, open_run
from pipeline.data.template import compile_template

log = logging.getLogger(__name__)

ID_COLUMN = "completion_id"
# A row has the following only if the job names them. Each of the new run's completions stores a copy of its row, and
# these lists are many times the size of the text.
_TOKEN_COLUMNS = {"token_ids", "logprobs", "top_logprobs"}
# A judge's verdicts may replace the grades. If its rows held them, it could then no longer resume.
_GRADE_COLUMNS = {"extracted", "score"}


def with_run_defaults(config: ColumnsConfig) -> ColumnsConfig:
    """A job that names no prompt answers the same prompts anew."""
    if config.prompt is None and config.template is None:
        config = replace(config, prompt="messages" if config.chat else "prompt")
    return replace(config, id=config.id or ID_COLUMN)


def read_run(config: ColumnsConfig) -> Iterator[Row]:
    run = open_run(config.path or "", finished=True)
    warn_of_fixed_faults(run)
    _warn_of_errors(run)
    named = _named_columns(config)
    left_out = {"prompt_token_ids", *(_TOKEN_COLUMNS - named)}  # no part stores the first
    grades = require_grades(run).completions() if named & _GRADE_COLUMNS else None
    reading, job_arguments = Reading(**run.manifest.reading), run.manifest.model.get("template_args", {})
    for answers in answers_of(run, Counter(), logprobs=bool(named & {"logprobs", "top_logprobs"})):
        chats = RowChats(reading, answers)
        template_fields = chats.template_fields({"tools": job_arguments.get("tools")})
        for columns in _completions(answers, chats, grades):
            kept = {name: value for name, value in columns.items() if name not in left_out}
            yield _row(kept | template_fields, answers, run)


def _completions(answers: Answers, chats: RowChats, grades: Iterator[Grade] | None) -> Iterator[dict[str, Any]]:
    for turns in answers.children:
        for record in turns:
            columns = {
                ID_COLUMN: f"{record.id}/{record.child}/{record.turn}",
                **record._asdict(),
                "answer": answer_of(record),
                "messages": [] if chats.sample.error else chats.messages(turns[: record.turn + 1]),
            }
            if grades is not None:
                grade = next(grades)
                columns |= {"extracted": grade.extracted, "score": grade.score}
            yield columns


def _row(columns: dict[str, Any], answers: Answers, run: Run) -> Row:
    """A source row that is stored as JSON text goes in as it is written, so that the number 1.10 stays 1.10."""
    source = answers.input if isinstance(answers.input, str) else json_line(input_object(answers.input))
    text = f'{json_line(columns).removesuffix("}")}, "input": {source}}}'
    place = f"completion {columns[ID_COLUMN]!r:.80} of {run.folder}"
    if len(text) > MAX_ROW_CHARS:
        raise too_large(place)
    return Row(JSON.decode(text), place, len(text), text)


def _named_columns(config: ColumnsConfig) -> set[str]:
    names = [config.prompt, config.continuations]
    if config.template is not None:
        names += compile_template(config.template).columns
    return {normalize_name(name) for name in names if name}


def _warn_of_errors(run: Run) -> None:
    if errors := (run.summary or {}).get("errors"):
        log.warning(
            "%s has completions that hold an error (%s). They are rows too, with an `error` and no text.",
            run.folder,
            f"{errors:,}",
        )
