"""Runs a workload as a user would: through `python -m pipeline.run`, on its defaults."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.workloads import MAX_TOKENS, TEMPERATURE, Measure, Workload


def run_job(folder: Path, keys: Sequence[str]) -> dict[str, Any]:
    """The job's summary. Its MLflow store lies beside the run folder, apart from the user's own."""
    command = [sys.executable, "-m", "pipeline.run", f"output.dir={folder}", *keys]
    store = {"MLFLOW_TRACKING_URI": f"sqlite:///{folder.parent / 'mlflow.db'}"}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | store, cwd=folder.parent)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} ended with {done.returncode}:\n{done.stderr}")
    return json.loads((folder / "summary.json").read_text())


def measure(workload: Workload, model: str, folder: Path, keys: Sequence[str]) -> Measure:
    rows = folder.with_suffix(".jsonl")
    rows.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in workload.chats()))
    job = {
        "dataset": "file",
        "dataset.path": rows,
        "model.name": model,
        "sampling.n": workload.samples,
        "sampling.temperature": TEMPERATURE,
        "sampling.max_tokens": MAX_TOKENS,
        "engine.max_sequences": workload.in_flight,
    }
    summary = run_job(folder, [*(f"{key}={value}" for key, value in job.items()), *keys])
    detail = f"{summary['tokens_per_step']:.2f} tokens per step, digest {summary['digest'][:8]}"
    return Measure(summary["output_tokens"], summary["seconds"], detail)
