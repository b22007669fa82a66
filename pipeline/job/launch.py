"""Run a job from its configuration. This needs no Hydra."""

from __future__ import annotations

import secrets
from datetime import datetime
from functools import partial
from pathlib import Path

from pipeline.cluster.attempt import AttemptResult, execute
from pipeline.data.store.folder import RunFolder
from pipeline.job.exporting import Exports
from pipeline.job.job_config import JobConfig
from pipeline.job.prepare import prepare
from pipeline.tracking.mlflow_run import MlflowRun
from pipeline.tracking.observer import Observer, Observers
from pipeline.tracking.progress import ProgressDisplay
from pipeline.tracking.report.page import render_sampled
from pipeline.tracking.tracking_config import MlflowConfig


def run_job(config: JobConfig) -> tuple[AttemptResult, dict[str, str]]:
    """Run or resume a job. Returns its result, and each export's file with what it holds.

    Raises UsageError or JobError; rows with errors are counted in the summary.
    """
    folder = RunFolder.at(config.output.dir or dated_folder())
    with prepare(config, folder) as job:
        model = job.spec.model
        exports = Exports(folder, config.output.export, None if model.revision else model.name)
        observers: list[Observer] = [ProgressDisplay(), exports]
        if isinstance(config.tracking, MlflowConfig):
            report = partial(render_sampled, folder, job.tokenizer)
            observers.append(MlflowRun(config.tracking, job.manifest.identity, report))
        result = execute(job, config.executor, Observers(*observers))
    exports.write_missing()
    return result, exports.written


def dated_folder() -> str:
    """A new folder's name. Its last part tells apart two jobs that start in the same second."""
    return str(Path("outputs", f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(2)}"))
