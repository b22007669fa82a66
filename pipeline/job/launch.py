"""Run a job from its configuration. This needs no Hydra."""

from __future__ import annotations

import logging
from functools import partial

from pipeline.cluster.attempt import AttemptResult, execute
from pipeline.cluster.ray.session import can_use_standby
from pipeline.cluster.ray.standby import standby_worker
from pipeline.data.store.fixed_faults import warn_of_spoiled_outputs
from pipeline.data.store.folder import RunFolder
from pipeline.data.store.grades import require_grades
from pipeline.data.store.reader import Run
from pipeline.grading.grader_config import GraderConfig
from pipeline.grading.lines import describe_grades
from pipeline.job.exporting import Exports
from pipeline.job.grading import grade_run, grades_as_asked, track_grades
from pipeline.job.job_config import JobConfig
from pipeline.job.prepare import prepare
from pipeline.tracking.mlflow_run import MlflowRun
from pipeline.tracking.mlflow_store import tracking_uri
from pipeline.tracking.observer import Observer, Observers
from pipeline.tracking.progress import ProgressDisplay
from pipeline.tracking.report.page import render_sampled
from pipeline.tracking.tracking_config import MlflowConfig

log = logging.getLogger(__name__)


def run_job(config: JobConfig, folder: RunFolder) -> tuple[AttemptResult, dict[str, str]]:
    """Run or resume a job, and grade it. Returns its result, and each export's file with what it holds.

    Raises UsageError or JobError; rows with errors are counted in the summary.
    """
    grader = config.grader if isinstance(config.grader, GraderConfig) else None
    tracking = config.tracking if isinstance(config.tracking, MlflowConfig) else None
    with standby_worker(wanted=can_use_standby(config.executor)), prepare(config, folder) as job:
        model = job.spec.model
        exports = Exports(folder, config.output.export, None if model.revision else model.name)
        report = partial(render_sampled, folder, job.tokenizer)
        # A graded job's exports and report wait for its grades. The attempt still deletes the old ones.
        observers: list[Observer] = [ProgressDisplay(), Exports(folder, [], None) if grader else exports]
        if tracking:
            observers.append(MlflowRun(tracking, job.manifest, None if grader else report))
        result = execute(job, config.executor, Observers(*observers))
    run = Run(folder, result.manifest, result.summary)
    if grader:
        earlier = grades_as_asked(run, grader)
        if earlier:
            log.info("The run was graded with these keys before. `reprise grade` grades it anew.")
        grades = earlier or grade_run(run, grader, config.executor)
        if tracking and (result.fresh or not earlier):
            track_grades(grades, tracking_uri(tracking.uri), report if tracking.report else None)
    exports.write_missing()
    warn_of_spoiled_outputs(run)
    return result, exports.written


def run_and_report(config: JobConfig, folder: RunFolder) -> tuple[str, int]:
    """Run or resume a job. Returns the lines that tell a user of its end, and how many completions hold an error."""
    result, exports = run_job(config, folder)
    summary = result.summary
    lines = [
        f"{'Finished' if result.fresh else 'Already finished'}: {summary['completions']:,} completions, "
        f"{summary['output_tokens']:,} tokens in {summary['seconds']:,.1f} s "
        f"({summary['tokens_per_s']:,.0f} tokens/s, {summary['tokens_per_step']:.2f} tokens per step)"
    ]
    if summary.get("unparsed"):
        lines.append(f"Unparsed: {summary['unparsed']:,} of the completions have a malformed tool call, left in `text`")
    if summary.get("reused"):
        lines.append(f"Reused: {summary['reused']:,} of the completions, whose tokens are not counted above")
    if summary["errors"]:
        lines.append(f"Errors: {summary['errors']:,} of the completions, in the `error` column. The first rows:")
        lines += [f"  id {entry['id']!r}: {' '.join(entry['error'].split()):.200}" for entry in summary["first_errors"]]
    if shared := summary["replication"]:
        lines.append(
            f"Shared suffix cache: {shared['sent_tokens']:,} tokens sent, {shared['received_tokens']:,} received, "
            f"{shared['dropped_tokens']:,} dropped, summaries worth {shared.get('summary_tokens', 0):,}, "
            f"mean lag {shared['mean_lag_s']:.2f} s"
        )
    if result.manifest.seed_drawn:
        lines.append(f"Seed: {result.manifest.seed}")
    if isinstance(config.grader, GraderConfig):
        lines += describe_grades(require_grades(Run(folder, result.manifest, summary)).summary)
    lines += [f"Export: {file} ({held})" for file, held in exports.items()]
    return "\n".join([*lines, f"Digest: {summary['digest']}", f"Folder: {folder}"]), summary["errors"]
