"""Tokens per step with four isolated suffix caches, four replicated ones, and one cache for all.

Each job has 16 sequences in flight in all, and drafts a fixed 4 tokens. The prompts ask the real model for similar
things, as a production job's do.
"""

from __future__ import annotations

import json
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.engines.reprise_job import WatchedJob

_TASKS = (
    "Write a polite email to a customer whose {} arrived late, and offer a refund.",
    "Write a short product description for a new {}.",
    "List five tips for cleaning a {}.",
    "Write a Python class that represents a {} in an online shop.",
)
_THINGS = "kettle,bicycle,laptop,sofa,camera,tent,guitar,printer,blender,backpack,lamp,watch,mattress,drill,fan,rug"
_JOB = ("sampling.temperature=0.7", "sampling.max_tokens=64", "drafter.adaptive=false", "drafter.max_draft=4")
_SETTINGS = {
    "One cache for all": ("executor=local", "engine.max_sequences=16"),
    "Four isolated caches": ("executor.workers=4", "engine.max_sequences=4", "drafter.replicate=false"),
    "Four replicated caches": ("executor.workers=4", "engine.max_sequences=4"),
}


def measure(folder: Path, name: str) -> dict[str, Any]:
    rows = folder / "rows.jsonl"
    prompts = [task.format(thing) for thing, task in product(_THINGS.split(","), _TASKS)]
    rows.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    keys = ["dataset=file", f"dataset.path={rows}", "output.shard_rows=4", "engine.kv_cache_gb=0.25", "tracking=none"]
    return WatchedJob(folder / name, [*keys, *_JOB, *_SETTINGS[name]]).summary


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        summaries = {name: measure(Path(scratch), name) for name in _SETTINGS}
    print("| Caches | Tokens per step | Digest | Replication |\n|---|---|---|---|")
    for name, summary in summaries.items():
        print(f"| {name} | {summary['tokens_per_step']:.3f} | {summary['digest']:.8} | {summary['replication']} |")
    shared, isolated, replicated = (summary["tokens_per_step"] for summary in summaries.values())
    print(f"Replication recovers {(replicated - isolated) / (shared - isolated):.0%} of the difference.")


if __name__ == "__main__":
    main()
