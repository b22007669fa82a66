import errno
import sys

import pytest

from pipeline import cli
from pipeline.command import guarded
from tests.support.jobs import questions

ESCAPE = "\x1b]0;title\x07\x9b2J"


def test_a_full_stdout_is_one_line_and_loses_no_work(jobs, capsys, monkeypatch):
    folder = jobs.new_folder()
    commands = [
        (["run", *jobs.words(questions(1), folder=folder)], 1),
        (["export", str(folder), "messages", "-"], 1),
        (["diff", str(folder), str(folder)], 2),
        (["run", "--cfg", "job"], 1),
        (["run", "--help"], 1),
        (["--version"], 1),
    ]
    for words, code in commands:
        with open("/dev/full", "w") as full, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", full)
            assert cli.main(words) == code
        err = capsys.readouterr().err
        assert err.endswith("Error: Cannot write to stdout: No space left on device. Make room, or redirect it.\n")
        assert "Traceback" not in err


def test_another_files_error_is_not_blamed_on_stdout():
    def fail():
        raise OSError(errno.ENOSPC, "full")

    with pytest.raises(OSError, match="full"):
        guarded(fail)


@pytest.mark.parametrize(
    ("row", "words", "code"),
    [
        ({"prompt": "Hi", "sampling": {f"{ESCAPE}\nDigest: 0": 1}}, [], 3),
        ({"prompt": ESCAPE, "sampling": {"regex": f"({ESCAPE}"}}, ["dry_run=true"], 3),
        ({ESCAPE: "Hi", "other": "Ho"}, [], 2),
        ({ESCAPE: "Hi"}, ["dry_run=true", f"dataset.prompt={ESCAPE}"], 0),
    ],
)
def test_escape_codes_in_the_input_never_reach_the_terminal(jobs, capsys, row, words, code):
    jobs.run([row], *words, expect=code)
    said = "".join(capsys.readouterr())
    assert "\\x1b" in said
    assert not {"\x1b", "\x07", "\x9b"} & set(said)
    assert "\nDigest: 0 " not in said
