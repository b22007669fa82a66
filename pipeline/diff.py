"""`python -m pipeline.diff A B`: say whether two runs are equal, and where and why they differ."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from pipeline.checking.console import run_check
from pipeline.command import leave, parser_for
from pipeline.errors import require


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code."""
    parser = parser_for(
        "diff", "Compare the completions of two runs by id, child and turn, whatever their shards and row order."
    )
    parser.epilog = "Exit codes: 0 they are equal; 1 they differ; 2 it cannot tell."
    parser.add_argument("a", metavar="A", help="a run folder, as a path or a URL")
    parser.add_argument("b", metavar="B", help="another")
    parser.add_argument("--show", type=int, default=5, metavar="N", help="name so many of each kind (default: 5)")
    options = parser.parse_args(argv)
    return run_check(lambda: _diff(options.a, options.b, options.show))


def _diff(a: str, b: str, show: int) -> int:
    require(0 <= show <= sys.maxsize, "--show", show, "a number of completions from 0")
    from pipeline.checking.comparison import compare
    from pipeline.data.store.reader import open_run

    return compare(open_run(a), open_run(b), show)


if __name__ == "__main__":
    leave(main())
