"""The benchmark's results as Markdown."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePath
from statistics import median

from benchmarks.results import BARE, CHECKS, OURS, Case, Results, Run


def render(results: Results) -> str:
    parts = (_machine, _headline, _engines, _costs, _stability, _distances, _settings, _problems)
    return "\n\n".join(filter(None, (part(results) for part in parts))) + "\n"


def title(case: Case) -> str:
    return f"`{case.workload}`, {PurePath(case.model).name}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) if lines[1:] else ""


def _spread(values: Sequence[float], digits: int = 1) -> str:
    middle, low, high = (f"{pick(values):,.{digits}f}" for pick in (median, min, max))
    return f"{middle} ({low} to {high})" if values[1:] else middle


def _median(runs: Sequence[Run], figure: Callable[[Run], float]) -> float:
    return median(map(figure, runs))


def _machine(results: Results) -> str:
    text = f"{results.machine}. Weights of {results.bits} bits."
    if results.peaks:
        flops, bandwidth = ([peak / 1e9 for peak in peaks] for peaks in zip(*results.peaks, strict=True))
        text += f" FMA peak: {', '.join(f'{peak:.0f}' for peak in flops)} GFLOP/s."
        text += f" Memory read bandwidth: {', '.join(f'{peak:.1f}' for peak in bandwidth)} GB/s."
        text += " Both are measured at the start and the end, and the limits use the highest."
    if results.shrink > 1:
        text += f" **A trial: the workloads are shrunk {results.shrink} times.**"
    return text


def _headline(results: Results) -> str:
    def rows() -> Iterator[Sequence[str]]:
        for case in results.cases:
            rates, peer = results.rates(case), results.best_peer(case)
            if OURS in rates:
                limit = _median(results.by_engine(case)[OURS], lambda run: run.tokens / results.least_seconds(run))
                against = (f"{rates[peer]:,.1f}, {peer}", f"{rates[OURS] / rates[peer]:.2f}") if peer else ("none", "")
                yield title(case), f"{rates[OURS]:,.1f}", *against, f"{limit:,.0f}"

    return _table(("Tokens a second", "Reprise", "Best peer", "Ratio", "Limit"), rows())


def _engines(results: Results) -> str:
    def rows() -> Iterator[Sequence[str]]:
        troubled = [Case(one.workload, one.model) for one in results.problems if one.workload not in CHECKS]
        for case in dict.fromkeys(results.cases + troubled):
            rates, peer, found = results.rates(case), results.best_peer(case), results.by_engine(case)
            for engine in sorted(found, key=lambda engine: -rates[engine]):
                runs = found[engine]
                yield (
                    title(case),
                    engine,
                    _spread([run.rate for run in runs]),
                    str(len(runs)),
                    f"{rates[engine] / rates[peer]:.2f}" if peer else "",
                    f"{_median(runs, lambda run: results.least_seconds(run) / run.seconds):.0%}",
                    f"{max(run.memory for run in runs) / 1e9:.2f}",
                )
            for problem in results.problems:
                if (problem.workload, problem.model) == case and problem.engine not in found:
                    yield title(case), problem.engine, problem.kind, "0", "", "", ""

    header = ("Workload", "Engine", "Tokens a second: median (range)", "Runs", "Against the best peer")
    return _table((*header, "Share of the limit", "Peak memory, GB"), rows())


def _costs(results: Results) -> str:
    def rows() -> Iterator[Sequence[str]]:
        for case in results.cases:
            rates, found = results.rates(case), results.by_engine(case)
            if OURS in found and BARE in found:
                same = len({run.digest for run in found[OURS] + found[BARE]}) == 1
                figure = f"{rates[BARE] / rates[OURS] - 1:+.1%}, with {'the same' if same else 'OTHER'} outputs"
                yield f"Time against the bare engine, {title(case)}", figure
                if shares := [
                    run.aside / run.seconds / results.threads for run in found[OURS] if run.aside is not None
                ]:
                    yield f"The cores' time in processes other than the worker, {title(case)}", f"{median(shares):.1%}"
        if times := results.first_token_s:
            yield f"Seconds from the command to the first token (runs: {len(times)})", _spread(times)
        if results.main_job_memory:
            yield "Peak memory of `make run`, all processes", f"{results.main_job_memory / 1e9:.2f} GB"

    return _table(("Reprise as a job", ""), rows())


def _stability(results: Results) -> str:
    def rows() -> Iterator[Sequence[str]]:
        for one in results.stability:
            drafts = "not offered" if one.across_speculation is None else f"{one.across_speculation} of {one.outputs}"
            batches = f"{one.across_batches} of {one.outputs}"
            subset = (
                f"{PurePath(one.model).name}, {one.max_tokens} tokens, batches of {one.batches[0]} and {one.batches[1]}"
            )
            yield one.engine, batches, drafts, subset
        for problem in results.problems:
            if problem.workload == "stability":
                yield problem.engine, problem.kind, problem.kind, ""

    return _table(("Seeded outputs kept", "When the batch size changes", "When speculation is switched", "On"), rows())


def _distances(results: Results) -> str:
    rows = [
        (one.engine, f"{one.divergence:.2g}", f"{PurePath(one.model).name}, {one.tokens:,} sampled tokens")
        for one in results.distances
    ]
    return _table(("Distance from float32", "Mean KL", "On"), rows)


def _settings(results: Results) -> str:
    used: dict[tuple[str, str], dict[str, None]] = {}
    for run in results.runs:
        used.setdefault((run.engine, run.setting), {})[title(Case(run.workload, run.model))] = None
    rows = [(engine, f"`{setting}`", "; ".join(cases)) for (engine, setting), cases in sorted(used.items())]
    return _table(("Engine", "Version and setting", "For"), rows)


def _problems(results: Results) -> str:
    notes = []
    for one in results.problems:
        if one.kind == "missing":
            notes.append(f"{one.engine} is missing: {one.message}. See docs/peers.md.")
        else:
            error = "".join(f"\n    {line}" for line in one.message.splitlines())
            notes.append(f"{one.engine} failed on {title(Case(one.workload, one.model))}:\n{error}")
    return "\n\n".join(dict.fromkeys(notes))
