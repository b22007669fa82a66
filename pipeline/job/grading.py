"""Grade a finished run, at the end of its job or for `reprise grade`."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

from tqdm import tqdm

from pipeline.cluster.executor_config import ExecutorConfig, RayConfig
from pipeline.data.store.claim import Claim
from pipeline.data.store.grades import Grades, commit_grades, read_grades, staged_table
from pipeline.data.store.output_config import GRADED_FORMATS
from pipeline.data.store.reader import Run
from pipeline.errors import JobError, UsageError
from pipeline.grading.columns import check_columns
from pipeline.grading.grader_config import GraderConfig, JudgeConfig, NoGrader, PythonConfig
from pipeline.grading.grader_process import GraderProcess
from pipeline.grading.scoreboard import Scoreboard
from pipeline.grading.shards import Graded, grade_shards
from pipeline.grading.stored_keys import keys_of
from pipeline.grading.verdicts import apply_verdicts, open_judge
from pipeline.signals import raise_if_stopped
from pipeline.tracking.progress import can_draw_bar
from pipeline.tracking.report import REPORT_FILE

log = logging.getLogger(__name__)

_MIN_RAY_TASKS = 4  # fewer are done here before Ray has started
_LINE_S = 30.0
_FILES_WITH_SCORES = (*(f"exports/{format}.jsonl" for format in GRADED_FORMATS), REPORT_FILE)


def check_grader(config: NoGrader, inputs: Iterable[Mapping[str, Any] | str]) -> None:
    """Refuse what could not grade these input rows."""
    if isinstance(config, GraderConfig):
        check_columns(config, inputs)
    if isinstance(config, JudgeConfig):
        open_judge(config)
    if isinstance(config, PythonConfig):
        with GraderProcess(config, os.getcwd()) as process:
            process.start()


def grades_as_asked(run: Run, config: GraderConfig) -> Grades | None:
    """The stored grades, if they are whole and were made with these keys."""
    try:
        grades = read_grades(run)
    except UsageError:
        return None
    return grades if grades and grades.summary["grader"] == keys_of(config) and grades.is_intact() else None


def grade_run(run: Run, config: GraderConfig, executor: ExecutorConfig, *, always_on_ray: bool = False) -> Grades:
    """Replace the run's grades. If this raises, the old ones stand."""
    is_judge = isinstance(config, JudgeConfig)
    scoreboard = Scoreboard(
        config.least_passing,
        with_pass=config.pass_score is not None or not is_judge,  # a judge's scale has no natural pass mark
        with_majority=not is_judge,
        ratings=isinstance(config, JudgeConfig) and not config.verdicts,
    )
    with contextlib.ExitStack() as held:
        claim = held.enter_context(Claim(run.folder))
        read = open_judge(config) if isinstance(config, JudgeConfig) else run
        graded = held.enter_context(_grading(read, config, executor, always_on_ray))
        if isinstance(config, JudgeConfig):
            graded = apply_verdicts(run, read, graded, config)
        shown = held.enter_context(contextlib.closing(_with_progress(graded, run.manifest.completions)))
        table = held.enter_context(staged_table(scoreboard.counting(shown)))
        raise_if_stopped()
        claim.check()
        _delete_files_with_scores(run)
        return commit_grades(run, table, scoreboard.summary() | {"grader": keys_of(config)})


def track_grades(grades: Grades, uri: str | None, report: Callable[[], str] | None) -> None:
    """`report` makes the run's page, which now has the scores. A failure to track is only a warning."""
    from pipeline.tracking.mlflow_grades import log_grades

    try:
        log_grades(grades, report, uri)
    except JobError as error:
        log.warning("%s tracking.uri names the store, and tracking=none leaves it out.", error)


@contextlib.contextmanager
def _grading(
    run: Run, config: GraderConfig, executor: ExecutorConfig, always_on_ray: bool
) -> Iterator[Iterator[Graded]]:
    """The run's graded completions. When the block ends, no grader is running any more."""
    is_large = run.manifest.completions >= _MIN_RAY_TASKS * config.TASK_COMPLETIONS
    if isinstance(executor, RayConfig) and (is_large or always_on_ray):
        from pipeline.cluster.ray.session import ray_session

        log.info("Grading %s completions on Ray.", f"{run.manifest.completions:,}")
        with ray_session(executor):
            from pipeline.cluster.ray.grading import grade_on_ray

            with contextlib.closing(grade_on_ray(run, config, os.getcwd(), executor.wait_s)) as graded:
                yield graded
    else:
        with contextlib.closing(grade_shards(run, run.shards, config, os.getcwd())) as graded:
            yield graded


def _delete_files_with_scores(run: Run) -> None:
    for name in _FILES_WITH_SCORES:
        if (file := run.folder.root / name).exists():
            log.info("Deleting %s, which was made before these grades.", file)
            file.delete()


def _with_progress(graded: Iterator[Graded], total: int) -> Generator[Graded]:
    """A bar on a terminal, and a plain line now and then anywhere else. A grader's first failure is told at once."""
    has_bar = can_draw_bar()
    line_due, warned = time.monotonic() + _LINE_S, False
    with tqdm(graded, "Grading", total, leave=False, unit="", delay=1, disable=not has_bar) as bar:
        for done, each in enumerate(bar, 1):
            if each.cause in ("raised", "timeout", "crashed") and not warned:
                warned = True
                log.warning("The grader failed on id %r, whose score is null: %s", each.grade.id, each.message)
            if not has_bar and time.monotonic() > line_due:
                line_due = time.monotonic() + _LINE_S
                log.info("Graded %s of %s completions.", f"{done:,}", f"{total:,}")
            yield each
