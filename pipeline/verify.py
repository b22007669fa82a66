"""`python -m pipeline.verify DIR`: recompute a run's completions, and name those that differ."""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence

from pipeline.checking.console import run_check
from pipeline.command import leave, parser_for
from pipeline.errors import UsageError

TOLERANCE = 1.0


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code."""
    parser = parser_for(
        "verify", "Recompute a run's completions from its folder and its model, and name those that differ."
    )
    parser.epilog = "Exit codes: 0 all holds; 1 something differs; 2 it cannot check, or the run is not whole."
    add = parser.add_argument
    add("folder", metavar="DIR", help="a run folder, as a path or a URL")
    add("--model", metavar="NAME", help="a hub id or folder with the run's model, if it has moved")
    add("--sample", type=float, default=1.0, metavar="SHARE", help="recompute only this share, such as 0.05")
    add("--seed", type=int, default=0, metavar="N", help="chooses the sample (default: %(default)s)")
    add("--partial", action="store_true", help="pass a run that is unfinished or has crashed rows, if the rest holds")
    add(
        "--tolerance",
        type=float,
        default=TOLERANCE,
        metavar="LOGITS",
        help="under other numerics than the run's, how far a token may lose (default: %(default)s)",
    )
    add("--device", choices=("cpu", "cuda"), help="default: a CPU for a CPU's run, else a GPU if there is one")
    add("--kv-cache-gb", type=float, metavar="GIB", help="as engine.kv_cache_gb; default: from free memory")
    options = parser.parse_args(argv)
    return run_check(lambda: _verify(options))


def _verify(options: argparse.Namespace) -> int:
    if not 0 < options.sample <= 1:
        raise UsageError(f"--sample must be a share above 0 and at most 1, such as 0.05, not {options.sample:g}.")
    if not 0 <= options.tolerance < math.inf:
        raise UsageError(f"--tolerance must be a number from 0, not {options.tolerance:g}.")

    from pipeline.data.store.fixed_faults import warn_of_fixed_faults
    from pipeline.data.store.reader import open_run

    settings = dict(vars(options))
    run = open_run(settings.pop("folder"))  # before the slow imports, so that a wrong folder is refused at once
    warn_of_fixed_faults(run)

    from pipeline.checking.verify_run import VerifyOptions, verify

    return verify(run, VerifyOptions(**settings))


if __name__ == "__main__":
    leave(main())
