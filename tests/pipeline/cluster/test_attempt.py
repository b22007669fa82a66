"""What a resumed job makes of a folder that has come to harm."""

import errno
import json
import os

import pytest

from pipeline.data.store.claim import Claim
from pipeline.data.store.folder import RunFolder
from pipeline.data.store.location import Location
from tests.support.jobs import Result, questions

JOB = (questions(12), "output.shard_rows=2")


def test_damaged_parts_are_made_again_and_sound_ones_are_left_untouched(jobs, capsys):
    run = jobs.run(*JOB)
    parts, files, digest = run.parts, run.files, run.summary["digest"]
    flipped = bytearray(parts["part-00000000.parquet"])
    flipped[40] ^= 1
    (run.folder / "data/part-00000000.parquet").write_bytes(flipped)
    (run.folder / "data/part-00000001.parquet").write_bytes(b"")
    (run.folder / "stats/part-00000002.json").unlink()  # killed between the part and its figures
    (run.folder / "stats/part-00000003.json").write_text('{"shard": 3, "sha')
    (run.folder / "data/.part-00000004.parquet.0123456789ab.tmp").write_bytes(b"half")

    jobs.run(*JOB, folder=run.folder)
    assert capsys.readouterr().err.count("does not match its checksum") == 2
    assert (run.parts, run.summary["digest"], run.summary["completions"]) == (parts, digest, 12)
    untouched = [name for name in files if name.startswith("data") and run.files[name] == files[name]]
    assert sorted(untouched) == ["data/part-00000004.parquet", "data/part-00000005.parquet"]
    assert [stats["attempt"] for stats in run.stats] == [1, 1, 1, 1, 0, 0]


def test_a_driver_killed_after_its_last_part_needs_no_worker_to_finish(jobs, monkeypatch):
    run = jobs.run(*JOB)
    summary = run.summary
    (run.folder / "summary.json").unlink()
    monkeypatch.setattr("pipeline.cluster.attempt.open_pool", None)
    assert jobs.run(*JOB, folder=run.folder).summary == summary


def test_a_summary_that_lacks_a_figure_is_made_again(jobs, capsys):
    run = jobs.run(*JOB)
    summary = run.summary
    for damaged in ({}, summary | {"seconds": None}):
        (run.folder / "summary.json").write_text(json.dumps(damaged))
        assert jobs.run(*JOB, folder=run.folder).summary == summary
        assert "summary.json is damaged, and is made again" in capsys.readouterr().err


def test_a_full_disk_leaves_no_partial_part_and_the_job_resumes(jobs, monkeypatch, capsys):
    def fsync(handle, real=os.fsync):
        if "part-00000003.parquet" in os.readlink(f"/proc/self/fd/{handle}"):
            raise OSError(errno.ENOSPC, "full")
        real(handle)

    folder = jobs.new_folder()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        left = jobs.run(*JOB, "engine.max_sequences=1", folder=folder, expect=1).parts
    assert "part-00000003.parquet: No space left on device. Make room there" in capsys.readouterr().err
    whole = jobs.run(*JOB).parts
    assert left
    assert left.items() < whole.items()
    assert jobs.run(*JOB, folder=folder).parts == whole


def test_where_writes_are_not_atomic_a_file_that_a_kill_left_empty_counts_as_missing(jobs, monkeypatch):
    monkeypatch.setattr(Location, "atomic_writes", False)
    folder = jobs.new_folder()
    folder.mkdir()
    (folder / "manifest.json").touch()
    export = jobs.run(*JOB, "output.export=messages", folder=folder).folder / "exports/messages.jsonl"
    export.write_bytes(b"")
    jobs.run(*JOB, "output.export=messages", folder=folder)
    assert len(export.read_bytes().splitlines()) == 12
    (folder / "data/part-00000005.parquet").write_bytes(b"")
    assert RunFolder.at(folder).part_numbers() == [0, 1, 2, 3, 4]


def test_a_second_driver_on_a_live_folder_is_refused(jobs, capsys):
    folder = jobs.new_folder()
    with Claim(RunFolder.at(folder)):
        jobs.run(*JOB, folder=folder, expect=2)
        assert {name.partition("/")[0] for name in Result(folder).files} == {".claims"}
    assert f"in use by a running driver (process {os.getpid()}" in capsys.readouterr().err


@pytest.mark.parametrize(("error", "message"), [(MemoryError, "ran out of memory"), (KeyError, "Traceback")])
def test_a_failing_engine_stops_a_local_job_and_stores_no_error(jobs, monkeypatch, capsys, error, message):
    def receive(*_):
        raise error

    monkeypatch.setattr("pipeline.generation.shard_routine.ShardRoutine._receive", receive)
    assert not jobs.run(*JOB, expect=1).stats
    assert message in capsys.readouterr().err
