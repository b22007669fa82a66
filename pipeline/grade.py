"""`python -m pipeline.grade DIR [key=value ...]`: grade a finished run, or grade it anew. Nothing is generated."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from pipeline.command import guarded, leave, parser_for, print_help, printable
from pipeline.errors import UsageError

if TYPE_CHECKING:
    from pipeline.data.store.reader import Run
    from pipeline.job.keys.setting import Setting

_OTHER_KEYS = ("executor", "executor.address", "executor.wait_s", "tracking", "tracking.uri")
_DESCRIPTION = f"""\
Grades a finished run, or grades it anew. It writes grades.json and grades/, and changes no completion.

Without `grader=`, it starts from the keys that last graded the run, or else from its job's.
Beside the grader's keys it takes {", ".join(_OTHER_KEYS)}.
Exit codes: 0 graded, even if some scores are null; 2 bad keys or no finished run; 130, 143 stopped; 1 failed."""


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = parser_for("grade", _DESCRIPTION)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("folder", metavar="DIR", help="a run folder, as a path or a URL")
    parser.add_argument("words", metavar="key=value", nargs="*", default=[], help="such as grader=math")
    if {"-h", "--help"}.intersection(arguments):
        from pipeline.job.keys.usage import describe_group

        return print_help(f"{parser.format_help()}\n{describe_group('grader')}")
    options = parser.parse_args(arguments)
    return guarded(lambda: _grade(options.folder, options.words))


def _grade(folder: str, texts: list[str]) -> int:
    from pipeline.data.store.credentials import redact
    from pipeline.data.store.reader import open_run
    from pipeline.grading.grader_config import GraderConfig
    from pipeline.grading.lines import describe_grades
    from pipeline.job.grading import check_grader, grade_run, track_grades
    from pipeline.job.job_config import refuse_grading_scores
    from pipeline.job.keys.overrides import compose_settings
    from pipeline.job.keys.setting import Word
    from pipeline.tracking.tracking_config import MlflowConfig

    words = list(map(Word.parse, texts))
    given = {word.key for word in words}
    for key in sorted(given):
        if key.partition(".")[0] != "grader" and key not in _OTHER_KEYS:
            raise UsageError(f"{redact(key)} is not a key of `grade`. See --help for its keys.")
    run = open_run(folder, finished=True)
    config = compose_settings([*([] if "grader" in given else _earlier_keys(run)), *words])
    grader = config.grader
    if not isinstance(grader, GraderConfig):
        raise UsageError("grader=none grades nothing. Choose exact, math, python or judge.")
    refuse_grading_scores(grader, run.manifest.job.get("dataset.continuations"))
    check_grader(grader, (first["input"] for first, _ in run.rows(["row", "input"])))

    asks_for_ray = any(key.startswith("executor") for key in given)
    with contextlib.redirect_stdout(sys.stderr):  # Ray prints its events, and stdout is for results
        grades = grade_run(run, grader, config.executor, always_on_ray=asks_for_ray)
    print(printable("\n".join([*describe_grades(grades.summary), f"Folder: {run.folder}"])), flush=True)
    is_tracked = run.manifest.job.get("tracking") == "mlflow" or any(key.startswith("tracking") for key in given)
    if is_tracked and isinstance(config.tracking, MlflowConfig):
        report = partial(_render_report, run) if run.manifest.job.get("tracking.report") else None
        track_grades(grades, config.tracking.uri, report)
    return 0


def _earlier_keys(run: Run) -> list[Setting]:
    from pipeline.grading.stored_keys import keys_of, stored_grader
    from pipeline.job.keys.setting import PythonKey

    try:
        keys = keys_of(stored_grader(run))
    except UsageError as error:
        examples = "`grader=math grader.answer=COLUMN` or `grader=python grader.function=MODULE:NAME`"
        raise UsageError(f"{error} Name the grader with its keys, as in {examples}. See --help.") from None
    return [PythonKey("grader" if key == "kind" else f"grader.{key}", value) for key, value in keys.items()]


def _render_report(run: Run) -> str:
    from pipeline.data.store.run_tokenizer import tokenizer_of
    from pipeline.tracking.report.page import render_sampled

    try:
        tokenizer = tokenizer_of(run)
    except UsageError:  # the page then only lacks its marks on drafted tokens
        tokenizer = None
    return render_sampled(run.folder, tokenizer)


if __name__ == "__main__":
    leave(main())
