"""Put a run's report together. Every value goes through the template's escaping, and the page can run no script."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from importlib import resources
from typing import Any

import jinja2
import numpy as np

from pipeline.data.exports.answers import model_name
from pipeline.data.store.folder import RunFolder
from pipeline.data.store.grades import read_grades
from pipeline.data.store.reader import Run, open_run
from pipeline.data.store.stats import Totals
from pipeline.model.tokenizer import Tokenizer
from pipeline.tracking.report.finish_counts import FinishCounts
from pipeline.tracking.report.sample_choice import spread
from pipeline.tracking.report.samples import samples
from pipeline.tracking.report.score_view import ScoreView
from pipeline.tracking.report.worker_rates import WorkerRates
from pipeline.tracking.settings import settings_in_force

_MAX_WORKERS = 200
_SAMPLED_COMPLETIONS = 20_000
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f]")  # a browser would drop or hide them


def render(run: Run, tokenizer: Tokenizer | None, *, max_read: int | None = None) -> str:
    """The page. Without the run's tokenizer no token is marked.

    With `max_read`, lengths and errors are counted in an even spread of parts that hold about so many completions.
    """
    from pipeline.tracking.report import charts  # matplotlib is slow to import, and only a report needs it

    manifest, summary, shards = run.manifest, run.summary, list(range(run.manifest.shards))
    if summary is None:
        totals, shards = Totals(), []
        for stats in run.stats():
            totals.add(stats)
            shards.append(stats.shard)
        summary = totals.summary()
    counted = spread(shards, max(max_read * manifest.shards // manifest.completions, 1)) if max_read else shards
    finishes, throughput = FinishCounts(run, counted), WorkerRates(run.folder)
    grades = read_grades(run)
    scores = ScoreView(grades) if grades else None
    by_score = None
    if scores and scores.rows.rows_by_score:
        by_score = charts.score_histogram(scores.rows.rows_by_score, scores.scale, as_shares=scores.are_shares)
    shares = summary["acceptance_per_position"]
    lines = _throughput_lines(throughput.rates, len(charts.COLOURS))
    style = _asset("page.css")
    style += "".join(f".c{index} {{ --colour: {colour}; }}\n" for index, colour in enumerate(charts.COLOURS))
    loader = jinja2.FunctionLoader(_asset)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(count="{:,.0f}".format, percent=_percent, duration=_duration, brief=_brief)
    environment.filters.update(svg_url=charts.as_svg_url, strip_url=charts.strip_url)
    page = environment.get_template("page.html").render(
        style=style,
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        name=run.folder.root.name,
        model=model_name(run),
        manifest=manifest,
        settings=settings_in_force(manifest),
        finished=run.summary is not None,
        summary=summary,
        scores=scores,
        by_score=by_score,
        finishes=finishes,
        throughput=throughput,
        workers=_workers(throughput, summary),
        max_workers=_MAX_WORKERS,
        line_names=list(lines),
        over_time=charts.over_time(throughput, list(lines.values())) if lines else None,
        by_position=charts.by_position(shares) if shares else None,
        histogram=charts.histogram(finishes.lengths, wide=not by_score) if any(finishes.lengths.values()) else None,
        samples=samples(run, shards, tokenizer, grades, scores.rows if scores else None),
        marked=tokenizer is not None,
    )
    page = _CONTROLS.sub(lambda found: chr(0x2400 + ord(found[0])), page.replace("\r\n", "\n"))
    return page.encode(errors="backslashreplace").decode()


def render_sampled(folder: RunFolder, tokenizer: Tokenizer | None) -> str:
    """For the end of a job, which must not wait while all its parts are read again."""
    return render(open_run(folder.root.address), tokenizer, max_read=_SAMPLED_COMPLETIONS)


def _throughput_lines(rates: dict[str, np.ndarray], max_lines: int) -> dict[str, np.ndarray]:
    """The total, and then each worker's own rate if there are colours enough."""
    if len(rates) <= 1:
        return rates
    total = {"all workers": np.sum(list(rates.values()), axis=0)}
    return total | rates if len(rates) < max_lines else total


def _workers(throughput: WorkerRates, summary: dict[str, Any]) -> list[dict[str, Any]]:
    rates = throughput.rates
    names = sorted(rates.keys() | summary["by_worker"].keys(), key=lambda name: (len(name), name))
    return [
        {
            "name": name,
            "host": throughput.hosts.get(name, ""),
            "rates": rates.get(name),
            "peak": rates[name].max() if name in rates else 0,
            "figures": summary["by_worker"].get(name),
        }
        for name in names
    ]


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _percent(share: float) -> str:
    """A few among many are not none."""
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def _duration(seconds: float) -> str:
    if seconds < 600:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def _brief(value: Any, length: int = 300) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= length else text[:length] + "\u2026"
