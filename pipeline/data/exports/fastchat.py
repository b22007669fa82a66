"""The model answers that FastChat's judge reads."""

from __future__ import annotations

import json
import re
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from pipeline.data.exports.answers import TIMESTAMP, answer_of, answers_of, model_name
from pipeline.data.store.parts import Record
from pipeline.data.store.reader import Run
from pipeline.errors import UsageError

_FAILED = "ERROR"  # what FastChat itself writes for a turn that failed


def check(sample_id: str) -> None:
    if not re.fullmatch(r"0|-?[1-9][0-9]{0,17}", sample_id):
        raise UsageError(
            f"The fastchat format needs ids that are integers, and {sample_id!r:.80} is none. "
            "Choose another column with dataset.id, or number the rows with dataset.id=none."
        )


def lines(run: Run, failed: Counter[str], *, unparsed: bool) -> Iterator[dict[str, Any]]:
    with closing(sqlite3.connect("")) as sorter:  # a nameless database spills to disk, and goes when it is closed
        sorter.execute("CREATE TABLE answers (id INTEGER PRIMARY KEY, line TEXT)")
        for answers in answers_of(run, failed):
            check(answers.id)
            if answers.error:
                failed[f"questions with a turn that reads {_FAILED}"] += 1
            choices = [
                {"index": index, "turns": [_text_of(turn, unparsed) for turn in turns]}
                for index, turns in enumerate(answers.children)
            ]
            line = {
                "question_id": int(answers.id),
                "answer_id": answers.content_id,
                "model_id": model_name(run).rpartition("/")[2],
                "choices": choices,
                "tstamp": float(TIMESTAMP),
            }
            sorter.execute("INSERT INTO answers VALUES (?, ?)", (int(answers.id), json.dumps(line)))
        yield from (json.loads(line) for (line,) in sorter.execute("SELECT line FROM answers ORDER BY id"))


def _text_of(turn: Record, unparsed: bool) -> str:
    return _FAILED if turn.error else answer_of(turn, unparsed=unparsed).strip()
