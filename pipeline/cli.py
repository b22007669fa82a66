"""`reprise COMMAND ...`: the same as `python -m pipeline.COMMAND ...`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from pipeline.command import PROGRAM, leave, print_help

COMMANDS = {
    "run": "Run or resume a job.",
    "status": "Say how far a run is, and what went wrong in it.",
    "grade": "Score a finished run's answers, or score them anew.",
    "verify": "Recompute a run's completions, and name those that differ.",
    "diff": "Say whether two runs are equal, and where and why they part.",
    "report": "Write a run's report as one HTML page.",
    "replay": "Score the model-free drafters on a finished run.",
    "export": "Write a finished run as JSON Lines for another tool.",
}
_USAGE = "\n".join(
    [
        f"usage: {PROGRAM} COMMAND [...]\n",
        *(f"  {name:<8}{meaning}" for name, meaning in COMMANDS.items()),
        f"\n`{PROGRAM} COMMAND --help` describes one, and `{PROGRAM} --version` names the release.",
    ]
)


def main(argv: Sequence[str]) -> int:
    """Returns the exit code."""
    command, *words = argv or [""]
    if command in COMMANDS:
        return int(import_module(f"pipeline.{command}").main(words))
    if command == "--version":
        from importlib.metadata import version

        return print_help(f"{PROGRAM} {version('reprise-gen')}")
    if command in ("-h", "--help"):
        return print_help(_USAGE)
    problem = "Keys follow the command `run`." if "=" in command else f"{command!r:.40} is not a command."
    print(f"Error: {problem}\n\n{_USAGE}" if command else _USAGE, file=sys.stderr)
    return 2


def script() -> NoReturn:
    leave(main(sys.argv[1:]))
