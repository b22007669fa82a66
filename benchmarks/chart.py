"""The README's chart: a panel of bars for each workload."""

from __future__ import annotations

from pathlib import Path, PurePath
from statistics import median

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.results import OURS, Case, Results, is_peer

# There is no background, so each colour has to show on white and on black.
_INK, _OURS, _PEERS = "#768390", "#2f81f7", "#9aa4af"
_STYLE = {"font.size": 11, "text.color": _INK, "svg.hashsalt": "reprise"}


def draw(results: Results, path: Path) -> None:
    """The file's suffix gives the format."""
    panels = [(case, _engines(results, case)) for case in results.cases]
    panels = [(case, engines) for case, engines in panels if engines]
    if not panels:
        return
    heights = [len(engines) for _, engines in panels]
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((8, 0.5 + 0.45 * len(panels) + 0.28 * sum(heights)), layout="constrained")
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
        for axes, (case, engines) in zip(grid[:, 0], panels, strict=True):
            _panel(axes, results, case, engines)
        figure.supxlabel(f"Medians; the lines span the runs. {results.machine}.", fontsize=9)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, transparent=True, metadata={"Date": None} if path.suffix == ".svg" else None)


def _engines(results: Results, case: Case) -> list[str]:
    rates = results.rates(case)
    return sorted((engine for engine in rates if engine == OURS or is_peer(engine)), key=rates.__getitem__)


def _panel(axes: Axes, results: Results, case: Case, engines: list[str]) -> None:
    runs, peer = results.by_engine(case), results.best_peer(case)
    widest = max(run.rate for engine in engines for run in runs[engine])
    for row, engine in enumerate(engines):
        rates = [run.rate for run in runs[engine]]
        label = f"{median(rates):,.0f}"
        if engine == OURS and peer:
            label += f"  ({median(rates) / results.rates(case)[peer]:.2f} \N{MULTIPLICATION SIGN} {peer})"
        axes.barh(row, median(rates), 0.72, color=_OURS if engine == OURS else _PEERS)
        axes.plot([min(rates), max(rates)], [row, row], color="#57606a", linewidth=1.5, solid_capstyle="butt")
        look = {"color": _OURS, "weight": "bold"} if engine == OURS else {}
        axes.text(max(rates) + 0.015 * widest, row, label, look, va="center")
    unit = "prompt" if case.workload == "prefill" else "output"
    heading = f"{case.workload}, {PurePath(case.model).name}: {unit} tokens a second"
    axes.set_title(heading, loc="left", fontsize=11, weight="bold", color=_INK)
    axes.set(xlim=(0, 1.5 * widest), ylim=(-0.5, len(engines) - 0.5), xticks=[])
    axes.set_yticks(range(len(engines)), engines, color=_INK)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
