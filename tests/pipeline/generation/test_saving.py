"""Finished completions outlive their worker, and the parts do not show it."""

import errno
import os
import shutil
import signal
import tempfile
import threading

import pyarrow.parquet as pq
import pytest

from pipeline.data.store.folder import RunFolder
from pipeline.data.store.reader import open_run
from pipeline.data.store.saved import SavedCompletions
from pipeline.data.store.stats import Totals
from pipeline.engine.engine import Engine
from pipeline.generation.open_shard import OpenShard
from pipeline.rules import CURRENT_RULES
from tests.support.jobs import questions, wait_for
from tests.support.stopping import generating

JOB = ("sampling.temperature=0.8", "engine.max_sequences=4", "engine.threads=1")
TOTALS = ("digest", "completions", "errors", "reused", "prompt_tokens", "output_tokens")


def saved_counts(folder):
    run = open_run(folder)
    return SavedCompletions(run.folder, run.manifest.id).counts([0])


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (questions(2), ["sampling.n=120", "sampling.max_tokens=6"]),
        (
            [{"id": "bad", "turns": []}, *questions(9, turns=3)],
            ["sampling.n=5", "sampling.logprobs=2", "output.shard_rows=4"],
        ),
    ],
    ids=["children", "turns"],
)
def test_after_a_stop_nothing_is_generated_twice_and_the_message_counts_what_was_kept(jobs, capsys, rows, words):
    code = 0 if rows[0]["turns"] else 3
    with generating() as once:
        quiet = jobs.run(rows, *JOB, *words, expect=code)
    folder, keys = jobs.new_folder(), []
    for number in (signal.SIGTERM, signal.SIGINT):
        with generating(stop_after=35, number=number) as made:
            jobs.run(rows, *JOB, *words, folder=folder, expect=128 + number)
        keys += made
        kept, total = len(keys) + quiet.summary["errors"], quiet.summary["completions"]
        assert f"Kept: {kept} of {total} completions." in capsys.readouterr().err
    with generating() as made:
        run = jobs.run(rows, *JOB, *words, "engine.max_sequences=9", folder=folder, expect=code)
    assert sorted(keys + made) == sorted(once)
    assert run.parts == quiet.parts
    assert [run.summary[name] for name in TOTALS] == [quiet.summary[name] for name in TOTALS]
    assert not list(folder.rglob(".*"))


def test_completions_are_saved_while_a_step_is_under_way(jobs, monkeypatch):
    folder, finished, saved = jobs.new_folder(), [], threading.Event()

    def step(engine, real=Engine.step):
        if finished and not saved.is_set():
            wait_for(lambda: saved_counts(folder) == {0: len(finished)}, 20)
            saved.set()
        completions = real(engine)
        finished.extend(completion for completion in completions if completion.key)
        return completions

    monkeypatch.setattr(Engine, "step", step)
    monkeypatch.setattr("pipeline.generation.record_buffer.SAVE_S", 0.01)
    jobs.run(questions(1), *JOB, "sampling.n=9", folder=folder)
    assert saved.is_set()


def test_a_damaged_piece_is_generated_again_and_another_jobs_pieces_are_never_used(jobs, capsys):
    job = questions(1), *JOB, "sampling.n=60"
    damaged, emptied = jobs.new_folder(), jobs.new_folder()
    for folder, seed in ((damaged, 0), (emptied, 1)):
        with generating(stop_after=10):
            jobs.run(*job, f"seed={seed}", folder=folder, expect=143)
    (piece,) = damaged.glob(".saved/*/*")
    piece.write_bytes(piece.read_bytes()[:-9])
    for file in [emptied / "manifest.json", *emptied.glob("attempts/*")]:  # as `rm -r DIR/*` does
        file.unlink()
    parts = [jobs.run(*job, "seed=0", folder=folder).parts for folder in (damaged, emptied, None)]
    assert parts[0] == parts[1] == parts[2]
    assert capsys.readouterr().err.count("does not match its checksum") == 1


def test_pieces_that_lie_beside_another_runs_manifest_are_neither_used_nor_counted(jobs, capsys):
    job = questions(1), *JOB, "sampling.n=60"
    with generating(stop_after=30):
        folder = jobs.run(*job, "seed=1", expect=143).folder
    with generating(stop_after=10):
        other = jobs.run(*job, "seed=0", expect=143).folder
    shutil.copytree(other, folder, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)  # as `cp -r A/* B` does
    capsys.readouterr()
    assert jobs.run(*job, "seed=0", folder=folder).parts == jobs.run(*job, "seed=0").parts
    assert "Resuming" not in capsys.readouterr().err
    assert not list(folder.rglob(".*"))


def test_saved_completions_stay_until_the_driver_knows_of_their_part_and_no_longer(jobs, monkeypatch):
    folder, saved_at_commit = jobs.new_folder(), []
    job = questions(2), *JOB, "sampling.n=30", "output.shard_rows=1"
    with generating(stop_after=10):
        jobs.run(*job, folder=folder, expect=143)

    def add(totals, stats, real=Totals.add):
        if stats.shard == 0:
            saved_at_commit.append(saved_counts(folder))
        real(totals, stats)

    def commit(run_folder, part, stats, real=RunFolder.commit):
        wait_for(lambda: stats.shard == 0 or not list(folder.glob(".saved/00000000*")), 20)
        real(run_folder, part, stats)

    monkeypatch.setattr(Totals, "add", add)
    monkeypatch.setattr(RunFolder, "commit", commit)
    jobs.run(*job, folder=folder)
    assert saved_at_commit[0] == {0: 30}


@pytest.mark.parametrize("repairing", [False, True], ids=["a new shard", "one whose part is damaged"])
def test_a_save_that_fails_stops_the_job_and_names_the_cause(jobs, monkeypatch, capsys, repairing):
    job, folder = (questions(1), *JOB, "sampling.n=12"), jobs.new_folder()
    if repairing:
        (jobs.run(*job, folder=folder).folder / "data/part-00000000.parquet").write_text("damaged")

    def fsync(handle, real=os.fsync):
        if ".saved" in os.readlink(f"/proc/self/fd/{handle}"):
            raise OSError(errno.ENOSPC, "full")
        real(handle)

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr("pipeline.generation.record_buffer.RecordBuffer.has_pieces", True)
    jobs.run(*job, folder=folder, expect=1)
    assert ".arrow: No space left on device. Make room there" in capsys.readouterr().err


@pytest.mark.parametrize("failing", [(tempfile.SpooledTemporaryFile, "flush"), (os, "fsync")], ids=["TMPDIR", "folder"])
@pytest.mark.parametrize("last_step", [False, True], ids=["amid the shard", "in its last step"])
@pytest.mark.long
def test_a_disk_that_is_full_for_one_save_loses_no_completion(jobs, monkeypatch, failing, last_step):
    job, failed = (questions(1), *JOB, "sampling.n=8", "sampling.ignore_eos=true"), threading.Event()

    def fail(*_):
        if threading.current_thread().name == "saver" and not failed.is_set():
            failed.set()
            raise OSError(errno.ENOSPC, "full")

    def step(engine, real=Engine.step):
        completions = real(engine)
        finished.extend(completion for completion in completions if completion.key)
        if len(finished) == 8 if last_step else finished and not completions:
            due.set()
            wait_for(failed.is_set, 20)
        return completions

    quiet, finished, due = jobs.run(*job), [], threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(*failing, fail)
        patch.setattr(Engine, "step", step)
        patch.setattr(OpenShard, "save_due", property(lambda _: due.is_set()))
        folder = jobs.run(*job, expect=1).folder
    with generating() as rest:
        assert jobs.run(*job, folder=folder).parts == quiet.parts
    assert len(finished) + len(rest) == 8


@pytest.mark.parametrize(("cell", "words"), [(3000, []), (0, ["sampling.logprobs=20"])], ids=["cell", "logprobs"])
def test_a_large_part_is_written_in_groups_that_do_not_depend_on_how_its_records_were_held(
    jobs, monkeypatch, cell, words
):
    job = [row | {"page": "x" * cell} for row in questions(2)], "sampling.n=20", "output.shard_rows=2", *JOB, *words
    whole = jobs.run(*job)
    monkeypatch.setitem(vars(CURRENT_RULES), "row_group_bytes", 10_000)
    quiet = jobs.run(*job)
    monkeypatch.setattr("pipeline.generation.record_buffer._BATCH_BYTES", 500)
    monkeypatch.setattr("pipeline.data.store.scratch._IN_MEMORY_BYTES", 100)
    with generating(stop_after=10):
        folder = jobs.run(*job, expect=143).folder
    assert jobs.run(*job, folder=folder).parts == quiet.parts
    assert pq.ParquetFile(folder / "data/part-00000000.parquet").num_row_groups > 10
    assert (quiet.rows, quiet.summary["digest"]) == (whole.rows, whole.summary["digest"])
