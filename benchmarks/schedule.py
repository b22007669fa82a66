"""Which measurement comes next. The figures that matter most come first, so that a run can be cut short."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks.results import BARE, OURS, Case, Results, is_peer

CLOSE = 0.85  # a peer with less than this share of the best peer's rate is not repeated
# The checks that compare engines, and those that each leaves out.
_OF_EACH_ENGINE = {"stability": (BARE,), "distance": (BARE, "transformers")}


class Step(NamedTuple):
    case: Case  # its workload may be the name of a check
    engine: str


def _is_outsider(step: Step) -> bool:
    """Whether it is expected to take minutes and be far behind. If it is close after all, it is repeated."""
    name = step.engine.split()[0]
    batched = step.case.workload in ("chat", "best-of-8")
    return name == "transformers" or name == ("llama.cpp" if batched else "vLLM")


def _count(results: Results, step: Step) -> int:
    if step.case.workload == "first-token":
        return len(results.first_token_s)
    if step.case.workload == "main-job":
        return int(results.main_job_memory is not None)
    if step.case.workload in _OF_EACH_ENGINE:
        found = results.stability if step.case.workload == "stability" else results.distances
        return sum((one.model, one.engine) == (step.case.model, step.engine) for one in found)
    return len(results.by_engine(step.case).get(step.engine, ()))


def _is_due(results: Results, step: Step, turn: int) -> bool:
    troubled = any((one.workload, one.model, one.engine) == (*step.case, step.engine) for one in results.problems)
    rates, best = results.rates(step.case), results.best_peer(step.case)
    behind = best and is_peer(step.engine) and step.engine in rates and rates[step.engine] < CLOSE * rates[best]
    return not troubled and not behind and _count(results, step) < turn


def _is_stood_in_for(results: Results, step: Step) -> bool:
    best = results.best_peer(step.case)
    return best is not None and not _is_outsider(Step(step.case, best))


def steps(
    results: Results, cases: Sequence[Case], checks: Sequence[Case], engines: Sequence[str], repeats: int
) -> Iterator[Step]:
    """Each step is chosen once the one before it is in `results`. What they held at the start counts too.

    A round takes each case through Reprise and its rival in turn, so that the machine's drift falls on both alike.
    """
    checks = [check for check in checks if check.workload in _OF_EACH_ENGINE or OURS in engines]
    every = [
        Step(case, engine)
        for case in cases
        for engine in engines
        if engine.split()[0] != BARE or case == cases[0] or engines == [engine]
    ]
    for turn in range(1, repeats + 1):
        for step in every:
            waits = _is_outsider(step) and (_is_stood_in_for(results, step) or step.engine.startswith("transformers"))
            if _is_due(results, step, turn) and (not waits or _count(results, step)):
                yield step
        for check in checks:
            if check.workload == "first-token" and _is_due(results, Step(check, OURS), turn):
                yield Step(check, OURS)
    rest = [Step(check, OURS) for check in checks if check.workload == "main-job"]
    for check in checks:
        if left_out := _OF_EACH_ENGINE.get(check.workload):
            rest += [Step(check, one) for one in engines if one.split()[0] not in left_out]
    every.sort(key=lambda step: step.engine.startswith("transformers"))
    yield from (step for step in rest + every if _is_due(results, step, 1))
    yield from (step for turn in range(2, repeats + 1) for step in every if _is_due(results, step, turn))
