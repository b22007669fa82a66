"""`python -m pipeline.status DIR`: say how far a run is, whether a driver is at work on it, and what went wrong."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict

from pipeline.checking.console import print_line
from pipeline.command import guarded, leave, parser_for


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code."""
    parser = parser_for("status", "Say how far a run is, whether a driver is at work on it, and what went wrong.")
    parser.epilog = "It changes nothing. Exit codes: 0 the folder was read, whatever its state; 2 it is no run."
    parser.add_argument("folder", metavar="DIR", help="a run folder, as a path or a URL")
    parser.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
    options = parser.parse_args(argv)
    return guarded(lambda: _status(options))


def _status(options: argparse.Namespace) -> int:
    from pipeline.checking.run_status import read_status

    status = read_status(options.folder)
    if options.json:
        print(json.dumps(asdict(status)))
    else:
        for line in status.lines():
            print_line(line)
    return 0


if __name__ == "__main__":
    leave(main())
