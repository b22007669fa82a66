"""The page's charts, drawn by matplotlib. They hold no user's text: titles and legends are in the template."""

from __future__ import annotations

import base64
import io
from collections import Counter
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.ticker import MaxNLocator, PercentFormatter

from pipeline.tracking.report.worker_rates import WorkerRates

# An image cannot follow the page's theme, so these read well on both a light and a dark ground.
COLOURS = ("#4a7fe8", "#e0922a", "#1fa383", "#c65bb5", "#8f9a24", "#8a93a5", "#dc5555")
_GREY = "#7d879a"
_WIDE, _HALF = 1040, 500  # across the page, and beside another chart
_MAX_BARS = 32
_SCORE_STEPS = 16  # so that the shares of 2, 4, 8 or 16 answers each lie in the middle of a bar


def over_time(throughput: WorkerRates, lines: Sequence[np.ndarray]) -> Figure:
    """The first of the lines is the total."""
    figure, axes = _new_figure(_WIDE, 230)
    seconds = throughput.edges[-1]
    unit, unit_name = (3600, "h") if seconds > 5 * 3600 else (60, "min") if seconds > 5 * 60 else (1, "s")
    edges = throughput.edges / unit
    axes.stairs(lines[0], edges, fill=True, color=COLOURS[0], alpha=0.12)
    for rates, colour in zip(lines, COLOURS, strict=False):
        axes.stairs(rates, edges, baseline=None, color=colour, linewidth=1.8)
    for start in throughput.resumes:
        axes.axvline(start / unit, color=_GREY, linestyle="--", linewidth=1)
    axes.xaxis.set_major_formatter(f"{{x:g}} {unit_name}")
    axes.set_ylim(0, max(1.05 * lines[0].max(), 4))
    return figure


def by_position(shares: Sequence[float]) -> Figure:
    figure, axes = _new_figure(_WIDE, 180)
    axes.bar(range(1, len(shares) + 1), shares, color=COLOURS[0])
    axes.xaxis.set_major_locator(MaxNLocator(16, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
    return figure


def histogram(lengths: Mapping[str, Counter[int]], *, wide: bool = False) -> Figure:
    """Of output tokens, stacked by finish reason. A bar includes its upper bound, where `max_tokens` tends to lie."""
    figure, axes = _new_figure(_WIDE if wide else _HALF, 210)
    longest = max(max(sizes, default=1) for sizes in lengths.values()) or 1
    width = -(-longest // _MAX_BARS)
    axes.hist(
        [np.maximum(list(sizes), 1) for sizes in lengths.values()],
        weights=[list(sizes.values()) for sizes in lengths.values()],
        bins=np.arange(0.5, longest + width, width).tolist(),
        stacked=True,
        rwidth=0.8,
        color=COLOURS[: len(lengths)],
    )
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    return figure


def score_histogram(rows_by_score: Counter[float], scale: tuple[float, float], *, as_shares: bool) -> Figure:
    """The outer bars are centred on the ends of the scale, where most scores lie."""
    figure, axes = _new_figure(_HALF, 210)
    low, high = scale
    width = (high - low) / _SCORE_STEPS
    edges = np.linspace(low - width / 2, high + width / 2, _SCORE_STEPS + 2).tolist()
    axes.hist(list(rows_by_score), weights=list(rows_by_score.values()), bins=edges, rwidth=0.8, color=COLOURS[0])
    if as_shares:
        axes.set_xticks(np.linspace(0, 1, 5))
        axes.xaxis.set_major_formatter(PercentFormatter(xmax=1))
    return figure


def as_svg_url(figure: Figure) -> str:
    """With no date and no random ids, one run always gives the same page."""
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "reprise"}):
        figure.savefig(svg, format="svg", transparent=True, metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def strip_url(rates: np.ndarray, peak: float) -> str:
    """An image with one pixel for each rate, from clear at 0 to full colour at `peak`."""
    png = io.BytesIO()
    shades = LinearSegmentedColormap.from_list("rate", [f"{COLOURS[0]}00", COLOURS[0]])
    imsave(png, rates[np.newaxis], vmin=0, vmax=peak, cmap=shades, format="png")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def _new_figure(width: int, height: int) -> tuple[Figure, Axes]:
    """The size is in points, which the page shows as about a pixel each."""
    figure = Figure(figsize=(width / 72, height / 72), layout="constrained")
    axes = figure.add_subplot(axisbelow=True, xmargin=0, frame_on=False)
    axes.grid(axis="y", color=_GREY, alpha=0.25)
    axes.tick_params(length=0, pad=6, labelcolor=_GREY, labelsize=11)
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=True))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    return figure, axes
