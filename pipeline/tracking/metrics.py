"""A job's figures as named points, for a tracking server."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from pipeline.data.store.grades import figures_of
from pipeline.tracking.observer import Progress

_SAMPLE_S = 2.0
_INTERVALS_IN_ELAPSED = 200  # the interval grows with the job's age, so that a week makes about 2,000 points
_MAX_WORKERS = 16  # with more, a series for each would bury the others
_MAX_GROUPS = 100  # likewise for the categories and the turns of grades
ALWAYS_LOGGED = "grades/ungraded"


class Point(NamedTuple):
    name: str
    value: float
    step: int


class RateMeter:
    """Turns an attempt's running totals into rates. A point's step is the attempt's second."""

    def __init__(self) -> None:
        self._last: Progress | None = None

    def sample(self, progress: Progress) -> list[Point]:
        last = self._last
        since = last.seconds if last else 0.0
        due = since + max(_SAMPLE_S, since / _INTERVALS_IN_ELAPSED)
        just_finished = progress.completions >= progress.total and not (last and last.completions == last.total)
        if progress.seconds < due and not just_finished:
            return []
        self._last, seconds = progress, max(progress.seconds - since, 1e-3)
        values = {
            "seconds": progress.seconds,
            "progress": progress.completions / progress.total,
            "kv_use": progress.kv_use,
            "workers": len(progress.workers),
            **_rates(progress.counters, last.counters if last else {}, seconds),
            **{f"replication/{name}": value for name, value in progress.replication.items()},
        }
        if 1 < len(progress.workers) <= _MAX_WORKERS:
            for worker, counters in progress.workers.items():
                rates = _rates(counters, last.workers.get(worker, {}) if last else {}, seconds)
                values |= {f"{name}_of/{_metric_name(worker)}": value for name, value in rates.items()}
        return [Point(name, value, round(progress.seconds)) for name, value in values.items()]


def final_points(summary: Mapping[str, Any]) -> Iterator[Point]:
    """The step of `acceptance_by_position` is the position in the draft, from 1."""
    for name, value in (dict(summary) | _acceptance(summary)).items():
        if isinstance(value, int | float):
            yield Point(f"summary/{name}", value, 0)
    for position, share in enumerate(summary["acceptance_per_position"], 1):
        yield Point("acceptance_by_position", share, position)
    for kind in ("category", "worker"):
        for member, figures in summary[f"by_{kind}"].items():
            for name, value in _acceptance(figures).items():
                yield Point(f"{name}_by_{kind}/{_metric_name(member)}", value, 0)


def grade_metrics(summary: Mapping[str, Any]) -> dict[str, float]:
    """Of what grades.json holds. MLflow takes no @ in a name."""
    values = {ALWAYS_LOGGED: summary["ungraded"], "grades/unextracted": summary["unextracted"]}
    for figure in figures_of(summary):
        name = figure.name.replace("@", "_at_")
        values[f"grades/{name}"] = figure.value
        if figure.interval:
            values[f"grades_low/{name}"], values[f"grades_high/{name}"] = figure.interval
    for kind in ("category", "turn"):
        for member, group in islice(summary[f"by_{kind}"].items(), _MAX_GROUPS):
            values[f"grades_by_{kind}/{_metric_name(member)}"] = group["mean"]
    return {name: float(value) for name, value in values.items() if value is not None}


def _rates(now: Mapping[str, int], before: Mapping[str, int], seconds: float) -> dict[str, float]:
    def new(name: str) -> int:
        return now.get(name, 0) - before.get(name, 0)

    rates = {"tokens_per_s": new("output_tokens") / seconds}
    if new("passes"):
        rates["tokens_per_step"] = new("output_tokens") / new("passes")
    if new("draft_tokens"):
        rates["acceptance_rate"] = new("accepted_tokens") / new("draft_tokens")
    return rates


def _acceptance(figures: Mapping[str, Any]) -> dict[str, float]:
    values = {"tokens_per_step": figures["tokens_per_step"]}
    if figures["num_draft_tokens"]:
        values["acceptance_rate"] = figures["num_accepted_tokens"] / figures["num_draft_tokens"]
    return values


def _metric_name(text: str) -> str:
    return re.sub(r"[^\w-]+", "_", text)[:100]
