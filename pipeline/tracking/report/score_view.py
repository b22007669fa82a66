"""A run's grades as the page shows them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from pipeline.data.store.grades import Figure, Grades, figures_of
from pipeline.tracking.report.row_scores import RowScores

_MAX_GROUPS = 50


class GroupView(NamedTuple):
    """A category or a turn."""

    name: str
    rows: int
    figures: dict[str, Figure]


class ScoreView:
    def __init__(self, grades: Grades) -> None:
        self.summary = grades.summary
        self._figures = figures_of(grades.summary)
        self.by_k: dict[str, list[Figure]] = {}  # under `pass` and `maj`, by rising K
        for figure in self._figures:
            if "@" in figure.name:
                self.by_k.setdefault(figure.name.partition("@")[0], []).append(figure)
        self.rows = RowScores(grades)
        # Only these graders' means are shares of right answers. A judge's mean of 1 may be its lowest rating.
        self.are_shares = grades.summary["grader"]["kind"] in ("exact", "math")
        self.groups = {"Category": _groups(grades.summary["by_category"]), "Turn": _groups(grades.summary["by_turn"])}
        self.hidden_categories = len(grades.summary["by_category"]) - len(self.groups["Category"])

    @property
    def headline(self) -> list[Figure]:
        """The mean, pass@1, and each kind at its greatest K."""
        return [figure for figure in self._figures if figure.name in ("mean", "pass@1", *self.columns)]

    @property
    def columns(self) -> list[str]:
        """The figures that a table of categories has room for beside the mean."""
        return [figures[-1].name for figures in self.by_k.values() if len(figures) > 1]

    @property
    def sample_sizes(self) -> list[str]:
        return [figure.name.partition("@")[2] for figure in next(iter(self.by_k.values()), [])]

    @property
    def scale(self) -> tuple[float, float]:
        """The ends of the axis on which rows' scores and intervals are drawn."""
        if self.are_shares:
            return 0.0, 1.0
        low, high = min([0.0, *self.rows.rows_by_score]), max([0.0, *self.rows.rows_by_score])
        return (low, high) if low < high else (0.0, 1.0)

    def shown(self, value: float | None, name: str = "mean") -> str:
        if value is None:
            return "none"
        if name != "mean" or self.are_shares:
            return f"{value:.1%}"
        return f"{value:,.2f}" if 1 <= abs(value) < 1e9 else f"{value:.3g}"

    def shown_interval(self, figure: Figure) -> str:
        return " to ".join(self.shown(end, figure.name) for end in figure.interval or ())

    def position(self, value: float) -> str:
        """Along the scale, for an SVG attribute."""
        low, high = self.scale
        return f"{min(max((value - low) / (high - low), 0), 1):.1%}"


def _groups(groups: Mapping[str, Any]) -> list[GroupView]:
    return [
        GroupView(name, group["rows"], {figure.name: figure for figure in figures_of(group)})
        for name, group in list(groups.items())[:_MAX_GROUPS]
    ]
