"""Reprise against vLLM, OpenVINO, llama.cpp and transformers, in turn. docs/peers.md says how to install them.

    make bench
    make bench ARGS="--bits 8"
    make bench ARGS="chat single --engines Reprise llama.cpp --repeats 1"
    make bench ARGS="single --engines 'Reprise drafter=none' 'Reprise drafter.warm_from=FIRST' --repeats 1"
    make bench ARGS="--results FILE --redraw --chart docs/images/throughput.svg"

Tables go to stdout, and progress to stderr.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import chart, machine, markdown
from benchmarks.engines.choice import ENGINES, PeerPaths, open_runner, spelt
from benchmarks.measuring import measure, open_model
from benchmarks.results import CHECKS, Case, Results
from benchmarks.schedule import steps
from benchmarks.workloads import WORKLOADS
from pipeline.errors import UsageError
from pipeline.model.model_config import ModelConfig
from reprise_kernels.system import usable_cores

_EVERYTHING = (
    "chat",
    "best-of-8",
    "single",
    "chat@HuggingFaceTB/SmolLM2-360M-Instruct",
    "prefill",
    "documents",
    "long-answers",
    *CHECKS,
)
_PEER_PATHS = {
    "vllm_python": "the interpreter that has vLLM",
    "openvino_python": "the interpreter that has OpenVINO GenAI",
    "openvino_dir": "a folder with the exports NAME and NAME-int8 for each model OWNER/NAME",
    "llama_server": "llama.cpp's server; unset: the one on the PATH",
    "gguf_dir": "a folder with NAME.gguf and NAME-Q8_0.gguf for each model OWNER/NAME",
    "transformers_python": "the interpreter that has transformers; unset: this one",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("cases", nargs="*", default=_EVERYTHING, metavar="NAME[@MODEL]", help=f"default: {' '.join(_EVERYTHING)}")
    add("--model", default=ModelConfig().name, help="for the cases that name none")
    add("--bits", type=int, choices=ENGINES, default=16, help="of every engine's weights; default: 16")
    add("--engines", nargs="+", metavar="'NAME [OPTIONS]'", help="default: all that have weights of those bits")
    add("--repeats", type=int, default=3, help="of Reprise, the best peer, and any peer close to that; default: 3")
    add("--minutes", type=float, default=math.inf, help="begin no measurement after this long")
    add("--shrink", type=int, default=1, metavar="TIMES", help="make the workloads smaller, to try a set-up")
    add("--results", type=Path, metavar="FILE", help="written after every measurement; one that exists is continued")
    add("--chart", type=Path, metavar="FILE", help="an .svg or a .png; default: beside the results")
    add("--redraw", action="store_true", help="measure nothing: give the tables and the chart of --results")
    for name, meaning in _PEER_PATHS.items():
        variable = f"BENCH_{name.upper()}"
        add(
            f"--{name.replace('_', '-')}",
            default=os.environ.get(variable),
            metavar="PATH",
            help=f"or ${variable}: {meaning}",
        )
    return parser


def _checked(args: argparse.Namespace) -> tuple[list[Case], list[str], Results]:
    """Raises UsageError or ValueError before anything is measured."""
    cases = [Case(name, model or args.model) for name, _, model in (case.partition("@") for case in args.cases)]
    if unknown := [case.workload for case in cases if case.workload not in (*WORKLOADS, *CHECKS)]:
        raise UsageError(f"{unknown[0]!r} is no case. Choose from {', '.join([*WORKLOADS, *CHECKS])}.")
    if min(args.repeats, args.shrink) < 1 or not args.minutes > 0:
        raise UsageError("--repeats, --shrink and --minutes must be above 0.")
    if args.chart and args.chart.suffix not in (".svg", ".png"):
        raise UsageError(f"--chart must end in .svg or .png, unlike {args.chart}.")
    engines = list(dict.fromkeys(map(spelt, args.engines or ENGINES[args.bits])))
    if unfit := [engine for engine in engines if engine.split()[0] not in ENGINES[args.bits]]:
        raise UsageError(f"{unfit[0]} is not measured with --bits {args.bits}. Leave it out of --engines.")
    results = fresh = Results(machine.describe(), usable_cores(), args.shrink, args.bits)
    if args.results and args.results.exists():
        try:
            results = Results.load(args.results)
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise UsageError(f"{args.results} holds no results of this benchmark ({error!r}).") from None
    elif args.redraw:
        raise UsageError("--redraw needs --results, with a file that exists.")
    if not args.redraw:
        if (results.machine, results.shrink, results.bits) != (fresh.machine, fresh.shrink, fresh.bits):
            raise UsageError(
                f"{args.results} is from {results.machine}, --shrink {results.shrink}, --bits {results.bits}. "
                "Name another file."
            )
        for case in cases:
            open_model(case.model)
    return list(dict.fromkeys(cases)), engines, results


def _run(args: argparse.Namespace, cases: list[Case], engines: list[str], results: Results) -> None:
    began, paths = time.monotonic(), PeerPaths(**{name: getattr(args, name) for name in _PEER_PATHS})
    again = {(*case, engine) for case in cases for engine in engines}
    results.problems = [one for one in results.problems if (one.workload, one.model, one.engine) not in again]
    workloads = [case for case in cases if case.workload in WORKLOADS]
    checks = [case for case in cases if case.workload in CHECKS]
    with contextlib.ExitStack() as held:
        scratch = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="reprise-bench-")))
        runners = {name: held.enter_context(contextlib.closing(open_runner(name, paths, scratch))) for name in engines}
        if workloads:
            results.peaks.append(list(machine.measure_peaks()))
        for step in steps(results, workloads, checks, engines, args.repeats):
            if time.monotonic() - began > 60 * args.minutes:
                _log(f"Out of time. The same command with --results {args.results} goes on from here.")
                break
            line = measure(step, runners, results)
            results.save(args.results)
            _log(f"{(time.monotonic() - began) / 60:5.1f} min  {markdown.title(step.case)}, {step.engine}: {line}")
        if workloads:
            results.peaks.append(list(machine.measure_peaks()))
        results.save(args.results)


def _log(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def main(argv: list[str] | None = None) -> int:
    """0; 1 if an engine failed; 130 if it was interrupted. The tables show what there is in any case."""
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        cases, engines, results = _checked(args)
        args.results = args.results or Path("outputs", time.strftime("bench-%Y-%m-%d-%H%M%S.json"))
        if not args.redraw:
            args.results.parent.mkdir(parents=True, exist_ok=True)
            results.save(args.results)
    except (UsageError, ValueError, OSError) as error:
        parser.error(str(error))
    interrupted = False
    try:
        if not args.redraw:
            _run(args, cases, engines, results)
    except KeyboardInterrupt:
        interrupted = True
    print(markdown.render(results), end="")
    _log(f"The results are in {args.results}.")
    if results.runs:
        drawing = args.chart or args.results.with_suffix(".svg")
        chart.draw(results, drawing)
        _log(f"The chart is {drawing}.")
    return 130 if interrupted else int(any(problem.kind == "failed" for problem in results.problems))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
