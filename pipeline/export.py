"""`python -m pipeline.export DIR FORMAT FILE`: write a finished run as JSON Lines for another tool."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from pipeline.command import guarded, leave, parser_for
from pipeline.data.store.output_config import EXPORT_FORMATS
from pipeline.errors import UsageError

_RUN_CONTENTS = ("data", "stats", "attempts", "manifest.json", "summary.json")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code."""
    parser = parser_for("export", "Write a finished run as JSON Lines. The same job always gives the same bytes.")
    parser.add_argument("folder", metavar="DIR", help="a run folder, as a path or a URL")
    parser.add_argument("format", metavar="FORMAT", choices=EXPORT_FORMATS, help=", ".join(EXPORT_FORMATS))
    parser.add_argument("file", metavar="FILE", help="a path or a URL, which is replaced; or - for stdout")
    parser.add_argument("--model", metavar="NAME", help="a hub id or folder with the run's tokenizer, if it has moved")
    options = parser.parse_args(argv)
    return guarded(lambda: _export(options.folder, options.format, options.file, options.model))


def _export(folder: str, format: str, address: str, model: str | None) -> int:
    from pipeline.data.exports.write import export_to_file, export_to_stream
    from pipeline.data.store.fixed_faults import warn_of_fixed_faults
    from pipeline.data.store.location import Location
    from pipeline.data.store.reader import open_run

    run = open_run(folder, finished=True)
    warn_of_fixed_faults(run)
    if address in ("-", "/dev/stdout"):
        print(f"Exported: {export_to_stream(run, format, sys.stdout.buffer, model)}", file=sys.stderr)
        return 0
    file = Location.of(address)
    if file.is_folder() or (file.local and os.path.exists(file.path) and not os.path.isfile(file.path)):
        raise UsageError(f"{file} is not a file. Name one, or - for stdout.")
    if any(f"{file.path}/".startswith(f"{run.folder.root.path}/{name}/") for name in _RUN_CONTENTS):
        raise UsageError(f"{file} is part of the run itself. Name another file, such as exports/{format}.jsonl in it.")
    print(f"Exported: {file} ({export_to_file(run, format, file, model)})")
    return 0


if __name__ == "__main__":
    leave(main())
