"""`python -m pipeline.run [key=value ...]`: run or resume a job."""

from __future__ import annotations

import contextlib
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from pipeline.command import command_line, guarded, leave
from pipeline.data.store.credentials import redact
from pipeline.job.compose import Override, compose_job
from pipeline.job.sweep import Variant, expand
from pipeline.job.usage import usage

if TYPE_CHECKING:
    from pipeline.cluster.attempt import AttemptResult

_MULTIRUN = ("--multirun", "-m")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    if {"-h", "--help"}.intersection(words):
        print(usage(command_line("run")))
        return 0
    return guarded(lambda: _run(words), resume=lambda: command_line("run", *map(redact, words)))


def _run(words: list[str]) -> int:
    """Adds to the words the folder and the date that were left to chance, so that they resume the job."""
    keys = [word for word in words if word not in _MULTIRUN]
    sweeping = len(keys) < len(words)
    variants = expand(keys) if sweeping else [Variant("", keys, [])]
    configs = [compose_job(variant.words) for variant in variants]

    from pipeline.data.store.location import Location
    from pipeline.job.dry_run import dry_run
    from pipeline.job.launch import dated_folder, run_job

    new_folder = dated_folder()
    if not any(config.output.dir for config in configs):
        words.append(f"output.dir={new_folder}")
    if all(config.date for config in configs) and "date" not in {Override.parse(word).key for word in keys}:
        words.append(f"date={configs[0].date}")
    errors = 0
    for variant, config in zip(variants, configs, strict=True):
        folder = Location.of(config.output.dir or new_folder)
        if sweeping:
            folder /= variant.name
            print(f"Job {variant.name.partition('-')[0]}: {redact(shlex.join(variant.swept))}", flush=True)
        config = replace(config, output=replace(config.output, dir=folder.address))
        with contextlib.redirect_stdout(sys.stderr):  # Ray prints its events, and stdout is for results
            if config.dry_run:
                report, failed = dry_run(config)
            else:
                outcome, exports = run_job(config)
                report, failed = _closing_words(outcome, exports, str(folder)), outcome.summary["errors"]
        print(report, flush=True)
        errors += failed
    return 3 if errors else 0


def _closing_words(outcome: AttemptResult, exports: dict[str, str], folder: str) -> str:
    summary = outcome.summary
    lines = [
        f"{'Finished' if outcome.fresh else 'Already finished'}: {summary['completions']:,} completions, "
        f"{summary['output_tokens']:,} tokens in {summary['seconds']:,.1f} s "
        f"({summary['tokens_per_s']:,.0f} tokens/s, {summary['tokens_per_step']:.2f} tokens per step)"
    ]
    if summary.get("reused"):
        lines.append(f"Reused: {summary['reused']:,} of the completions, whose tokens are not counted above")
    if summary["errors"]:
        lines.append(f"Errors: {summary['errors']:,} of the completions, in the `error` column. The first rows:")
        lines += [f"  id {entry['id']!r}: {entry['error']:.200}" for entry in summary["first_errors"]]
    if shared := summary["replication"]:
        lines.append(
            f"Shared suffix cache: {shared['sent_tokens']:,} tokens sent, {shared['received_tokens']:,} received, "
            f"{shared['dropped_tokens']:,} dropped, mean lag {shared['mean_lag_s']:.2f} s"
        )
    if outcome.manifest.seed_drawn:
        lines.append(f"Seed: {outcome.manifest.seed}")
    lines += [f"Export: {file} ({held})" for file, held in exports.items()]
    return "\n".join([*lines, f"Digest: {summary['digest']}", f"Folder: {folder}"])


if __name__ == "__main__":
    leave(main())
