"""Grade runs whose answers a test chooses, and read what that leaves with pyarrow alone."""

import json

import pyarrow.parquet as pq

from benchmarks.stored_run import write_run
from pipeline.cluster.executor_config import ExecutorConfig
from pipeline.data.store.reader import open_run
from pipeline.job.grading import grade_run

PROBLEMS = [{"question": f"What is {i} / {2 * i}, or so?", "answer": f"So.\n#### {i % 2 or 0.5}"} for i in range(1, 13)]
# For a model with random weights, which is then right now and then.
GUESSING = ("sampling.n=4", "sampling.temperature=5", 'sampling.choices=["1/2","0.5","1","3"]')


def stored_run(folder, rows, shard_rows=3):
    """`rows` has each input row with its answers."""
    write_run(folder, len(rows), rows.__getitem__, shard_rows)
    return folder


def graded(folder, config):
    grade_run(open_run(folder), config, ExecutorConfig())
    return folder


def column(folder, name):
    return pq.read_table(folder / "grades")[name].to_pylist()


def summary_of(folder):
    return json.loads((folder / "grades.json").read_text())


def grade_files(folder):
    return {file.name: file.read_bytes() for file in [folder / "grades.json", *(folder / "grades").iterdir()]}
