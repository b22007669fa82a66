"""`python -m pipeline.export DIR FORMAT FILE`: write a run as JSON Lines for another tool."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pipeline.command import guarded, leave, parser_for
from pipeline.data.store.output_config import EXPORT_FORMATS, GRADED_FORMATS
from pipeline.errors import UsageError

if TYPE_CHECKING:
    from pipeline.data.exports.training import Scores
    from pipeline.data.store.reader import Run


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code."""
    parser = parser_for("export", "Write a finished run as JSON Lines. The same job always gives the same bytes.")
    parser.add_argument("folder", metavar="DIR", help="a run folder, as a path or a URL")
    parser.add_argument("format", metavar="FORMAT", choices=EXPORT_FORMATS, help=", ".join(EXPORT_FORMATS))
    parser.add_argument("file", metavar="FILE", help="a path or a URL, which is replaced; or - for stdout")
    parser.add_argument("--model", metavar="NAME", help="a hub id or folder with the run's tokenizer, if it has moved")
    parser.add_argument("--partial", action="store_true", help="of an unfinished run, write the shards that it has")
    parser.add_argument("--unparsed", action="store_true", help="leave reasoning and tool calls in an answer's text")
    options = parser.parse_args(argv)
    return guarded(lambda: _export(options))


def _export(options: argparse.Namespace) -> int:
    from pipeline.data.exports.destination import check_destination, is_input_of
    from pipeline.data.exports.write import Export, export_to_file, export_to_stream
    from pipeline.data.store.fixed_faults import warn_of_fixed_faults, warn_of_ignored_model_files
    from pipeline.data.store.location import Location
    from pipeline.data.store.reader import open_run

    if options.unparsed and options.format == "openai-batch":
        raise UsageError("--unparsed is not for openai-batch, whose responses have their own fields. Leave it out.")
    run = open_run(options.folder)
    if run.summary is None and not options.partial:
        raise UsageError(
            f"The run in {run.folder} is not finished. Run its job again to resume it, or export what it has "
            "with --partial."
        )
    warn_of_fixed_faults(run)
    warn_of_ignored_model_files(run, options.model)
    scores = _scores_so_far(run) if run.summary is None and options.format in GRADED_FORMATS else None
    export = Export(options.format, options.model, options.unparsed, scores)
    if options.file in ("-", "/dev/stdout"):
        print(f"Exported: {export_to_stream(run, export, sys.stdout.buffer)}", file=sys.stderr)
        return 0
    file = Location.of(options.file)
    check_destination(run, file)
    print(f"Exported: {file} ({export_to_file(run, export, file)})")
    if is_input_of(run, file):
        print(f"Warning: {file} now lies among the run's input files. Move it, or the job changes.", file=sys.stderr)
    return 0


def _scores_so_far(run: Run) -> Scores:
    """Only a finished run has grades. So the job's own grader grades the committed shards, and nothing is stored."""
    from pipeline.data.exports.answers import committed_shards
    from pipeline.data.exports.training import Scores
    from pipeline.grading.shards import grade_shards
    from pipeline.grading.stored_keys import stored_grader

    try:
        grader = stored_grader(run)
    except UsageError as error:
        raise UsageError(f"{error} Finish the run and grade it first, or export its answers as messages.") from None
    shards = committed_shards(run)
    grades = (graded.grade for graded in grade_shards(run, shards, grader, os.getcwd()))
    return Scores(shards, grades, grader.least_passing)


if __name__ == "__main__":
    leave(main())
