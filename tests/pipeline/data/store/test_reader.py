"""A part repeats a row's `input` with each completion, and no reader holds all those copies."""

import tracemalloc

import pytest

from pipeline import cli
from pipeline.checking.audit import Audit
from pipeline.data.store.reader import open_run
from pipeline.rules import CURRENT_RULES

CELL, CHILDREN = 200_000, 150


@pytest.mark.parametrize("reader", ["messages", "openai-batch", "reuse", "verify"])
def test_memory_does_not_grow_with_a_large_cell_times_its_children(jobs, monkeypatch, reader):
    monkeypatch.setitem(vars(CURRENT_RULES), "row_group_bytes", 4 * CELL)
    job = [{"prompt": "a", "page": "x" * CELL}], f"sampling.n={CHILDREN}", "sampling.max_tokens=1"
    folder = jobs.run(*job).folder

    def read():
        if reader == "reuse":
            jobs.run(*job, f"output.reuse={folder}", "dry_run=true")
        elif reader == "verify":
            assert [len(row.records) for row in Audit(open_run(folder), pytest.fail).rows()] == [CHILDREN]
        else:
            assert cli.main(["export", str(folder), reader, str(jobs.new_log())]) == 0

    read()  # for its imports
    tracemalloc.start()
    try:
        read()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < CELL * CHILDREN / 2
