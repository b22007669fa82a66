import json
import os
import socket

import pytest

from pipeline import cli
from pipeline.data.store.claim import Claim
from pipeline.data.store.folder import RunFolder
from tests.support.jobs import questions
from tests.support.stopping import generating
from tests.support.tiny import END


def status(capsys, folder, *options):
    capsys.readouterr()
    assert cli.main(["status", str(folder), *options]) == 0
    out = capsys.readouterr().out
    return json.loads(out) if options else out


def test_a_finished_run_has_its_errors_and_its_empty_and_cut_answers_counted(jobs, capsys):
    rows = [
        {"id": "cut", "prompt": "a", "sampling": {"ignore_eos": True, "n": 3}},
        {"id": "ends at once", "prompt": "b", "sampling": {"logit_bias": {str(END): 100}}},
        {"id": "blank", "prompt": "c", "sampling": {"choices": [" "]}},
        {"id": "whole", "prompt": "d", "sampling": {"choices": ["yes"]}},
        {"id": "\x1b[2J", "prompt": "e " * 600, "sampling": {"n": 2}},
    ]
    run = jobs.run(rows, "output.shard_rows=2", expect=3)
    found, text = status(capsys, run.folder, "--json"), status(capsys, run.folder)
    assert list(found.pop("examples")["prompt_too_long"]) == ["\x1b[2J"]
    sizes = {"total": 8, "committed": 8, "saved": 0, "shards": 3, "committed_shards": 3}
    flaws = {"empty": 2, "cut_short": 3, "unparsed": None, "errors": {"prompt_too_long": 2}}
    assert found == {"state": "finished", "driver": None} | sizes | flaws
    assert "Completions: 8 of 8 (100%)" in text
    assert "prompt_too_long: 2, such as id '\\x1b[2J'" in text


@pytest.mark.parametrize("kept", [None, 0, 200], ids=["missing", "empty", "cut short"])
def test_a_part_that_cannot_be_read_makes_a_damaged_run_and_the_others_are_counted(jobs, capsys, kept):
    run = jobs.run(questions(3), "output.shard_rows=1", "sampling.ignore_eos=true")
    part = run.folder / "data/part-00000001.parquet"
    part.unlink() if kept is None else os.truncate(part, kept)
    found = status(capsys, run.folder, "--json")
    assert (found["state"], found["committed"], found["cut_short"]) == ("damaged", 2, 2)
    assert status(capsys, run.folder).startswith("Damaged")


def test_an_unfinished_run_counts_its_saved_completions_and_names_a_driver_at_work(jobs, capsys):
    with generating(stop_after=25) as made:
        run = jobs.run(questions(3), "sampling.n=20", "output.shard_rows=1", "engine.max_sequences=2", expect=143)
    files, found = run.files, status(capsys, run.folder, "--json")
    assert (found["state"], found["committed"], found["saved"]) == ("stopped", 20, len(made) - 20)
    assert run.files == files
    with Claim(RunFolder.at(run.folder)):
        assert f"Running.\nDriver: process {os.getpid()} on {socket.gethostname()}\n" in status(capsys, run.folder)


def test_a_folder_with_no_manifest_is_a_run_only_while_a_driver_has_it(tmp_path, capsys):
    with Claim(RunFolder.at(tmp_path)):
        assert status(capsys, tmp_path).startswith("Starting")
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "missing", tmp_path / "file"):
        assert cli.main(["status", str(path)]) == 2
        assert "is not a run folder" in capsys.readouterr().err
