"""Change a run folder as a careful forger would: with checksums, totals and the digest made to fit."""

import hashlib
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.data.store.digest import digest, record_sum
from pipeline.data.store.parts import Record


def copied(folder, to):
    shutil.copytree(folder, to)
    return to


def edit_json(file, change):
    stored = json.loads(file.read_text())
    change(stored)
    file.write_text(json.dumps(stored))


def edit_manifest(folder, change):
    def signed(manifest):
        change(manifest)
        covered = json.dumps([manifest[key] for key in ("identity", "numerics", "probe")], sort_keys=True)
        manifest["fingerprint"] = hashlib.sha256(covered.encode()).hexdigest()

    edit_json(folder / "manifest.json", signed)


def forge(folder, shard, change, *, cover=True):
    """`change` gets the shard's rows as a list of dicts, to change in place."""
    file = folder / f"data/part-{shard:08d}.parquet"
    table = pq.read_table(file)
    rows = table.to_pylist()
    change(rows)
    pq.write_table(pa.Table.from_pylist(rows, table.schema), file)
    if cover:
        share = f"{record_sum(_records(rows)):x}"
        fitting = {"sha256": hashlib.sha256(file.read_bytes()).hexdigest(), "record_sum": share, **_totals(rows)}
        edit_json(folder / f"stats/part-{shard:08d}.json", lambda stats: stats.update(fitting))
        cover_up(folder)


def cover_up(folder):
    rows = pq.read_table(folder / "data").to_pylist()
    fitting = {"digest": digest(record_sum(_records(rows))), **_totals(rows)}
    fitting["output_tokens"] = sum(len(row["token_ids"]) for row in rows)
    edit_json(folder / "summary.json", lambda summary: summary.update(fitting))


def _records(rows):
    return [Record(*map(row.get, Record._fields)) for row in rows]


def _totals(rows):
    return {
        "completions": len(rows),
        "errors": sum(row["error"] is not None for row in rows),
        "prompt_tokens": sum(row["prompt_tokens"] for row in rows),
    }
