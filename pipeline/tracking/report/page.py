"""Put a run's report together. Every value goes through the template's escaping, and the page can run no script."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from importlib import resources
from typing import Any

import jinja2

from pipeline.data.exports.answers import model_name
from pipeline.data.store.folder import RunFolder
from pipeline.data.store.reader import Run, open_run
from pipeline.data.store.stats import Totals
from pipeline.model.tokenizer import Tokenizer
from pipeline.tracking.report import charts
from pipeline.tracking.report.outcomes import Outcomes
from pipeline.tracking.report.samples import samples, spread
from pipeline.tracking.report.worker_rates import Throughput

_MOST_WORKERS = 200
_READ_BRIEFLY = 20_000
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f]")  # a browser would drop or hide them


def render(run: Run, tokenizer: Tokenizer | None, *, most_read: int | None = None) -> str:
    """The page. Without the run's tokenizer no token is marked.

    With `most_read`, lengths and errors are counted in an even spread of parts that hold about so many completions.
    """
    manifest, summary, shards = run.manifest, run.summary, list(range(run.manifest.shards))
    if summary is None:
        totals, shards = Totals(), []
        for stats in run.stats():
            totals.add(stats)
            shards.append(stats.shard)
        summary = totals.summary()
    counted = spread(shards, max(most_read * manifest.shards // manifest.completions, 1)) if most_read else shards
    outcomes, throughput = Outcomes(run, counted), Throughput(run.folder)
    shares = summary["acceptance_per_position"]
    style = _asset("page.css")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(count="{:,.0f}".format, percent="{:.1%}".format, duration=_duration, brief=_brief)
    page = environment.from_string(_asset("page.html")).render(
        style=style,
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        name=run.folder.root.name,
        model=model_name(run),
        manifest=manifest,
        finished=run.summary is not None,
        summary=summary,
        outcomes=outcomes,
        throughput=throughput,
        workers=_workers(throughput, summary),
        most_workers=_MOST_WORKERS,
        over_time=charts.over_time(throughput) if throughput.rates else None,
        by_position=charts.by_position(shares) if shares else None,
        histogram=charts.histogram(outcomes.lengths) if any(outcomes.lengths.values()) else None,
        samples=list(samples(run, shards, tokenizer)),
        marked=tokenizer is not None,
    )
    page = _CONTROLS.sub(lambda found: chr(0x2400 + ord(found[0])), page.replace("\r\n", "\n"))
    return page.encode(errors="backslashreplace").decode()


def render_sampled(folder: RunFolder, tokenizer: Tokenizer) -> str:
    """For the end of a job, which must not wait while all its parts are read again."""
    return render(open_run(folder.root.address), tokenizer, most_read=_READ_BRIEFLY)


def _workers(throughput: Throughput, summary: dict[str, Any]) -> list[dict[str, Any]]:
    rates = throughput.rates
    most = max((float(values.max()) for values in rates.values()), default=0)
    names = sorted(rates.keys() | summary["by_worker"].keys(), key=lambda name: (len(name), name))
    return [
        {
            "name": name,
            "host": throughput.hosts.get(name, ""),
            "line": charts.sparkline(rates[name], most) if name in rates else "",
            "peak": rates[name].max() if name in rates else 0,
            "figures": summary["by_worker"].get(name),
        }
        for name in names
    ]


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _duration(seconds: float) -> str:
    if seconds < 600:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def _brief(value: Any, most: int = 300) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text[:most] + "\u2026" * (len(text) > most)
