"""Grade the completions of some shards. The driver and Ray's tasks both do it this way."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from pipeline.data.store.grades import Grade
from pipeline.data.store.reader import Run
from pipeline.grading.columns import category_of, right_answers, values_of
from pipeline.grading.grader_config import AnswerConfig, GraderConfig, PythonConfig
from pipeline.grading.grader_process import GraderProcess
from pipeline.grading.outcome import Outcome, Submission, ungraded

COLUMNS = ("row", "id", "child", "turn", "text", "answer", "error", "input")  # only `output.parse` makes `answer`
_BATCH = 256


class Graded(NamedTuple):
    grade: Grade
    category: str | None
    cause: str  # why it has no score
    message: str

    @staticmethod
    def of(stored: dict[str, Any], category: str | None, outcome: Outcome) -> Graded:
        grade = Grade(stored["row"], stored["id"], stored["child"], stored["turn"], outcome.extracted, outcome.score)
        return Graded(grade, category, outcome.cause, outcome.message)


def grade_shards(run: Run, shards: Iterable[int], config: GraderConfig, working_folder: str) -> Generator[Graded]:
    """One for each completion, in order. `working_folder` is the driver's."""
    cases = _cases(run, shards, config)
    with GraderProcess(config, working_folder) as process:
        while batch := list(islice(cases, _BATCH)):
            outcomes = process.grade([case for _, _, case in batch if isinstance(case, Submission)])
            for stored, category, case in batch:
                yield Graded.of(stored, category, next(outcomes) if isinstance(case, Submission) else case)


def _cases(
    run: Run, shards: Iterable[int], config: GraderConfig
) -> Iterator[tuple[dict[str, Any], str | None, Submission | Outcome]]:
    """Each completion with its category, and with its submission, or its outcome if there is nothing to grade."""
    wants_records = isinstance(config, PythonConfig)
    column = config.answer if isinstance(config, AnswerConfig) else None
    for shard in shards:
        run.require_intact(shard)
        for first, completions in run.rows(None if wants_records else COLUMNS, [shard]):
            row = values_of(first["input"])
            category = category_of(row, config)
            right = right_answers(row, column) if column else []
            for stored in completions:
                if stored["error"]:
                    yield stored, category, ungraded("row_error", stored["error"])
                elif column and not right:
                    yield stored, category, ungraded("no_right_answer", f"the row has none in `{column}`.")
                else:
                    text = stored.get("answer", stored["text"]) or ""
                    yield stored, category, Submission(text, right, stored if wants_records else None)
