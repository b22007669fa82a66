"""A run's grades as lines for the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.data.store.grades import Figure, figures_of

_MAX_CATEGORIES_SHOWN = 20


def describe_grades(summary: Mapping[str, Any]) -> Iterator[str]:
    """`summary` is what grades.json holds."""
    counts = f"{_counted(summary['completions'], 'completion')} of {_counted(summary['rows'], 'row')}"
    yield f"Grades by {summary['grader']['kind']}: {counts}, with 95% confidence intervals"
    yield from _aligned([(figure.name, figure) for figure in figures_of(summary)])
    if "pass@1" in summary and summary["grader"]["kind"] in ("python", "judge"):
        yield f"  A score of {summary['pass_score']:g} or more passes."
    for name, groups in (("category", summary["by_category"]), ("turn", summary["by_turn"])):
        if groups:
            yield f"Mean by {name}:"
            shown = list(groups.items())[:_MAX_CATEGORIES_SHOWN]
            yield from _aligned([(" ".join(member.split())[:40], figures_of(group)[0]) for member, group in shown])
            if len(groups) > len(shown):
                yield f"  and {len(groups) - len(shown):,} more, in grades.json"
    if summary["unextracted"]:
        yield f"No answer found: in {summary['unextracted']:,} of the completions"
    if summary["ungraded"]:
        yield f"Not graded: {summary['ungraded']:,} of the completions, whose score is null"
        examples = {entry["cause"]: entry for entry in reversed(summary["first_ungraded"])}
        for cause, count in summary["ungraded_by_cause"].items():
            yield f"  {cause}: {count:,}, such as id {examples[cause]['id']!r:.80}: {examples[cause]['message']}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _aligned(named: list[tuple[str, Figure]]) -> Iterator[str]:
    width = max(len(name) for name, _ in named)
    for name, (_, value, interval) in named:
        ends = "  ({:.4f} to {:.4f})".format(*interval) if interval else ""
        yield f"  {name:<{width}}  {'none' if value is None else f'{value:.4f}'}{ends}"
