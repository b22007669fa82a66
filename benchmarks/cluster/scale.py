"""`python -m benchmarks.cluster.scale MODEL ROWS [key=value ...]`: one job's time, and each process's memory and CPU.

With a tiny model and few tokens, what is measured is the pipeline. Every row has an id, so the driver checks them.
"""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

_SAMPLE_S = 0.5
_TITLES = {"ray::WorkerActor": "worker", "ray::Relay": "relay"}


def main() -> None:
    model, rows, *keys = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        source, run = Path(scratch, "rows.jsonl"), Path(scratch, "run")
        with source.open("w") as file:
            file.writelines(json.dumps({"id": f"row-{i}", "prompt": f"Say {i}."}) + "\n" for i in range(int(rows)))
        job = [f"model.name={model}", "dataset=file", f"dataset.path={source}", f"output.dir={run}", "tracking=none"]
        began = time.time()
        driver = psutil.Popen([sys.executable, "-m", "pipeline.run", *job, *keys], stdout=subprocess.DEVNULL)
        samples = _watch(driver)
        seconds = time.time() - began
        if driver.returncode:
            raise SystemExit(driver.returncode)
        summary = json.loads((run / "summary.json").read_text())
        started = min(json.loads(stats.read_text())["started"] for stats in run.glob("stats/*.json"))
    print(
        f"{int(rows):,} rows: {seconds:.1f} s in all, {summary['seconds']:.1f} s generating, "
        f"{summary['tokens_per_s']:,.0f} tokens/s {summary['replication'] or ''}"
    )
    for name, series in sorted(samples.items()):
        during = [sample for sample in series if started + 1 < sample[0] < started + summary["seconds"]]
        load = (during[-1][1] - during[0][1]) / (during[-1][0] - during[0][0]) if len(during) > 1 else float("nan")
        print(f"  {name}: at most {max(sample[2] for sample in series) / 1e6:,.0f} MB; {load:.1%} of a core")


def _watch(driver: psutil.Popen) -> dict[str, list[tuple[float, float, int]]]:
    """For each process of ours, samples of the time, its CPU seconds and its resident bytes."""
    samples: dict[str, list[tuple[float, float, int]]] = {}
    while driver.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [driver, *driver.children(recursive=True)]:
                title = "".join(process.cmdline()[:1]).partition(".")[0].strip()
                if name := "driver" if process is driver else _TITLES.get(title):
                    sample = time.time(), sum(process.cpu_times()[:2]), process.memory_info().rss
                    samples.setdefault(f"{name} {process.pid}", []).append(sample)
        time.sleep(_SAMPLE_S)
    return samples


if __name__ == "__main__":
    main()
