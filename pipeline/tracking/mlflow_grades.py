"""Log a run's grades to the MLflow run that its job has left."""

from __future__ import annotations

import json
import time
from collections.abc import Callable

from pipeline.data.store.grades import Grades
from pipeline.tracking.metrics import ALWAYS_LOGGED, grade_metrics
from pipeline.tracking.mlflow_report import finding_runs
from pipeline.tracking.report import REPORT_FILE
from pipeline.tracking.tracking_config import GRADER_TAG


def log_grades(grades: Grades, report: Callable[[], str] | None, uri: str | None) -> None:
    """Raises JobError. MLflow cannot delete a metric, so each grading of a run logs at a step of its own."""
    with finding_runs(grades.run.manifest, uri, "The grades are") as (client, runs, _):
        from mlflow.entities import Metric, RunTag

        now = int(time.time() * 1000)
        for run in runs:
            step = len(client.get_metric_history(run, ALWAYS_LOGGED))
            metrics = [Metric(name, value, now, step) for name, value in grade_metrics(grades.summary).items()]
            client.log_batch(run, metrics=metrics, tags=[RunTag(GRADER_TAG, grades.summary["grader"]["kind"])])
            client.log_text(run, json.dumps(grades.summary, indent=2), "grades.json")
            if report is not None:
                client.log_text(run, report(), REPORT_FILE)
