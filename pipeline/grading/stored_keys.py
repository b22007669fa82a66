"""A grader's keys as a run folder keeps them."""

from __future__ import annotations

import contextlib
from dataclasses import asdict
from typing import Any

from pipeline.data.store.grades import read_grades
from pipeline.data.store.reader import Run
from pipeline.errors import UsageError
from pipeline.grading.grader_config import GRADERS, ExactConfig, GraderConfig, JudgeConfig, MathConfig
from pipeline.grading.verdicts import open_judge

# A folder may be a stranger's, so no function that it names is imported, and no other folder is opened.
_TRUSTED: dict[str, type[GraderConfig]] = {"exact": ExactConfig, "math": MathConfig}


def keys_of(config: GraderConfig) -> dict[str, Any]:
    """For grades.json. A judge goes by its digest, so that the same two jobs give the same bytes in any folder."""
    kind = next(kind for kind, config_class in GRADERS.items() if config_class is type(config))
    keys = {"kind": kind, **asdict(config)}
    if isinstance(config, JudgeConfig):
        keys["run"] = (open_judge(config).summary or {}).get("digest")
    return keys


def stored_grader(run: Run) -> GraderConfig:
    """The one that last graded the run, or else its job's. Raises UsageError if there is none to be trusted."""
    job = run.manifest.job
    keys = {key.removeprefix("grader."): value for key, value in job.items() if key.startswith("grader.")}
    keys["kind"] = job.get("grader", "none")
    with contextlib.suppress(UsageError):  # damaged grades
        if grades := read_grades(run):
            keys = dict(grades.summary["grader"])
    kind = str(keys.pop("kind"))
    if kind == "none":
        raise UsageError(f"The run in {run.folder} has no grader.")
    if kind not in _TRUSTED:
        raise UsageError(f"{run.folder} names grader={kind:.20}, whose keys are never taken from a folder.")
    try:
        return _TRUSTED[kind](**keys)
    except TypeError:
        raise UsageError(f"The grader's keys in {run.folder} are damaged, or are those of a later release.") from None
