"""Run a job from its configuration. This needs no Hydra."""

from __future__ import annotations

from functools import partial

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


def run_job(config: JobConfig, folder: RunFolder) -> tuple[AttemptResult, dict[str, str]]:
    """Run or resume a job. Returns its result, and each export's file with what it holds.

    Raises UsageError or JobError; rows with errors are counted in the summary.
    """
    with prepare(config, folder) as job:
        model = job.spec.model
        exports = Exports(folder, config.output.export, None if model.revision else model.name)
        observers: list[Observer] = [ProgressDisplay(), exports]
        if isinstance(config.tracking, MlflowConfig):
            report = partial(render_sampled, folder, job.tokenizer)
            observers.append(MlflowRun(config.tracking, job.manifest, report))
        result = execute(job, config.executor, Observers(*observers))
    exports.write_missing()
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
    if summary.get("reused"):
        lines.append(f"Reused: {summary['reused']:,} of the completions, whose tokens are not counted above")
    if summary["errors"]:
        lines.append(f"Errors: {summary['errors']:,} of the completions, in the `error` column. The first rows:")
        lines += [f"  id {entry['id']!r}: {' '.join(entry['error'].split()):.200}" for entry in summary["first_errors"]]
    if shared := summary["replication"]:
        lines.append(
            f"Shared suffix cache: {shared['sent_tokens']:,} tokens sent, {shared['received_tokens']:,} received, "
            f"{shared['dropped_tokens']:,} dropped, mean lag {shared['mean_lag_s']:.2f} s"
        )
    if result.manifest.seed_drawn:
        lines.append(f"Seed: {result.manifest.seed}")
    lines += [f"Export: {file} ({held})" for file, held in exports.items()]
    return "\n".join([*lines, f"Digest: {summary['digest']}", f"Folder: {folder}"]), summary["errors"]
