"""The geometry of the page's charts. The template turns it into SVG."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pipeline.tracking.report.worker_rates import Throughput

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 16, 10, 24
_MOST_LINES = 6  # workers with a colour each; the table has a small line for the others
_BARS = 32


class Bar(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    style: str
    title: str


@dataclass
class Chart:
    width: int
    height: int
    x_max: float
    y_max: float
    x_ticks: list[tuple[float, str]] = field(default_factory=list)
    y_ticks: list[tuple[float, str]] = field(default_factory=list)
    lines: list[tuple[str, str, str]] = field(default_factory=list)  # points, style, name
    area: str = ""
    bars: list[Bar] = field(default_factory=list)
    marks: list[float] = field(default_factory=list)  # upright lines

    def x(self, value: float) -> float:
        return round(_LEFT + (self.width - _LEFT - _RIGHT) * value / self.x_max, 1)

    def y(self, value: float) -> float:
        return round(self.height - _BOTTOM - (self.height - _BOTTOM - _TOP) * value / self.y_max, 1)

    def add_bar(self, left: float, right: float, low: float, high: float, style: str, title: str) -> None:
        gap = min((self.x(right) - self.x(left)) * 0.12, 4)
        x, width = self.x(left) + gap, self.x(right) - self.x(left) - 2 * gap
        height = max(self.y(low) - self.y(high), 1)
        self.bars.append(
            Bar(round(x, 1), round(self.y(low) - height, 1), round(width, 1), round(height, 1), style, title)
        )


def over_time(throughput: Throughput) -> Chart:
    rates, seconds = throughput.rates, max(throughput.seconds, 1e-3)
    total = np.sum(list(rates.values()), axis=0)
    chart = _chart(1040, 230, seconds, total.max(), _short)
    unit, name = next(
        (unit, name) for unit, name in ((3600, "h"), (60, "min"), (1, "s")) if seconds > 5 * unit or unit == 1
    )
    chart.x_ticks = [(chart.x(at * unit), f"{at:g} {name}") for at in _ticks(seconds / unit, 8) if at * unit <= seconds]

    def points(values: np.ndarray) -> str:
        middles = (np.arange(len(values)) + 0.5) * seconds / len(values)
        pairs = zip([0, *middles, seconds], [values[0], *values, values[-1]], strict=True)
        return " ".join(f"{chart.x(at)},{chart.y(value)}" for at, value in pairs)

    chart.area = f"{chart.x(0)},{chart.y(0)} {points(total)} {chart.x(seconds)},{chart.y(0)}"
    chart.lines = [(points(total), "c0", "all workers" if len(rates) > 1 else next(iter(rates)))]
    if 1 < len(rates) <= _MOST_LINES:
        chart.lines += [(points(values), f"c{i}", worker) for i, (worker, values) in enumerate(rates.items(), 1)]
    chart.marks = sorted({round(chart.x(start)) for start in throughput.starts if start})
    return chart


def sparkline(values: np.ndarray, most: float) -> str:
    """Points in a box of 240 by 24."""
    heights = (23 - 22 * values / max(most, 1e-9)).round().astype(int).tolist()
    heights *= 2 if len(heights) == 1 else 1
    return " ".join(f"{round(240 * i / (len(heights) - 1))},{height}" for i, height in enumerate(heights))


def by_position(shares: Sequence[float]) -> Chart:
    chart = _chart(500, 210, len(shares), max(shares), lambda share: f"{100 * share:g}%")
    for i, share in enumerate(shares):
        chart.add_bar(i, i + 1, 0, share, "c0", f"at least {i + 1}: {share:.1%}")
    every = -(-len(shares) // 16)
    chart.x_ticks = [(chart.x(i + 0.5), str(i + 1)) for i in range(0, len(shares), every)]
    return chart


def histogram(lengths: Mapping[str, Counter[int]]) -> Chart:
    """Of output tokens, stacked by finish reason. A bar ends on its upper bound, where `max_tokens` tends to lie."""
    longest = max(max(sizes, default=1) for sizes in lengths.values()) or 1
    step = -(-longest // _BARS)
    bars = -(-longest // step)
    counts = {reason: np.zeros(bars, int) for reason in lengths}
    for reason, sizes in lengths.items():
        for size, count in sizes.items():
            counts[reason][max(size - 1, 0) // step] += count
    below = np.zeros(bars, int)
    chart = _chart(500, 210, bars * step, max(int(sum(counts.values(), below).max()), 4), _short)
    for reason, column in counts.items():
        for i in np.flatnonzero(column).tolist():
            title = f"{i * step + 1:,} to {(i + 1) * step:,} tokens, {reason}: {column[i]:,}"
            chart.add_bar(i * step, (i + 1) * step, below[i], below[i] + column[i], reason, title)
        below = below + column
    ticks = (at for at in _ticks(longest, 6) if at <= bars * step and at == int(at))
    chart.x_ticks = [(chart.x(at), _short(at)) for at in ticks]
    return chart


def _chart(width: int, height: int, x_max: float, highest: float, label: Callable[[float], str]) -> Chart:
    ticks = _ticks(highest or 1, 4)
    chart = Chart(width, height, x_max, ticks[-1])
    chart.y_ticks = [(chart.y(at), label(at)) for at in ticks]
    return chart


def _ticks(highest: float, most: int) -> list[float]:
    """Round numbers from 0 to the first that reaches `highest`, in at most so many steps."""
    power = 10.0 ** math.floor(math.log10(highest / most))
    step = next(power * times for times in (1, 2, 5, 10, 20) if power * times * most >= highest)
    return [round(step * i, 10) for i in range(math.ceil(highest / step - 1e-9) + 1)]


def _short(number: float) -> str:
    return f"{number / 1e6:g}M" if number >= 1e6 else f"{number / 1e3:g}k" if number >= 1e4 else f"{number:,g}"
