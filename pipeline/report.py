"""`python -m pipeline.report DIR`: write a run's report as one HTML page, and log it to the run in MLflow."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from pipeline.command import command_line, guarded, leave, parser_for
from pipeline.errors import JobError, UsageError


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code."""
    parser = parser_for("report", "Write DIR/report.html, one self-contained page, and log it to the job's MLflow run.")
    add = parser.add_argument
    add("folder", metavar="DIR", help="a run folder, as a path or a URL; it need not be finished")
    add("--output", metavar="FILE", help="another path or URL for the page, ending in .html")
    add("--model", metavar="NAME", help="a hub id or folder with the run's tokenizer, if it has moved")
    tracking = parser.add_mutually_exclusive_group().add_argument
    tracking("--tracking-uri", metavar="URI", help="where the MLflow run is; default: where the job logged it")
    tracking("--no-mlflow", action="store_true", help="only write the page")
    options = parser.parse_args(argv)
    return guarded(lambda: _report(options))


def _report(options: argparse.Namespace) -> int:
    from pipeline.data.store.location import Location
    from pipeline.data.store.reader import open_run
    from pipeline.data.store.run_tokenizer import tokenizer_of
    from pipeline.tracking.mlflow_report import log_report
    from pipeline.tracking.report import REPORT_FILE
    from pipeline.tracking.report.page import render

    run = open_run(options.folder)
    file = run.folder.root / REPORT_FILE if options.output is None else Location.of(options.output)
    if not file.name.lower().endswith((".html", ".htm")) or file.is_folder():
        raise UsageError(f"--output must name a file that ends in .html, not {file}.")
    try:
        tokenizer = tokenizer_of(run, options.model)
    except UsageError as error:
        if options.model:
            raise
        print(f"Warning: drafted tokens are not marked. {error}", file=sys.stderr)
        tokenizer = None
    try:
        page = render(run, tokenizer)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        check = command_line("verify", str(run.folder))
        raise UsageError(f"A file in {run.folder} is damaged ({error!r:.200}). `{check}` checks the run.") from None
    try:
        file.write(page.encode())
    except JobError as error:
        raise JobError(f"{error} --output names another place for the report.") from None
    print(f"Report: {file}", flush=True)
    if not options.no_mlflow and (options.tracking_uri or run.manifest.job.get("tracking") == "mlflow"):
        try:
            print(f"Logged: {log_report(run.manifest, page, options.tracking_uri)}")
        except JobError as error:
            if options.tracking_uri:
                raise
            print(f"Warning: {error} --tracking-uri names its place, and --no-mlflow leaves it out.", file=sys.stderr)
    return 0


if __name__ == "__main__":
    leave(main())
