import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.data.store import claim
from pipeline.data.store.claim import Claim
from pipeline.data.store.folder import RunFolder
from pipeline.errors import JobError, UsageError
from tests.support.jobs import wait_for


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "BEAT_S", 0.02)
    return RunFolder.at(tmp_path)


def leave_claim(folder, **holder):
    (folder.claims / "other.json").write(json.dumps({"host": "far", "pid": 1, "born": 0} | holder).encode())


def test_the_claim_of_a_dead_process_on_this_machine_is_taken_without_watching_it(folder, monkeypatch):
    monkeypatch.setattr(claim, "STALE_S", float("inf"))
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        pass
    leave_claim(folder, machine=claim._machine(), pid=ended.pid)
    with Claim(folder):
        assert "other.json" not in folder.claims.names()
    assert not folder.root.names()


def test_a_claim_from_another_machine_holds_while_it_beats_and_not_after(folder, monkeypatch):
    first = Claim(folder)
    monkeypatch.setattr(claim, "_machine", lambda: "another")
    with first, pytest.raises(UsageError, match="in use by a running driver"), Claim(folder):
        pass
    monkeypatch.setattr(claim, "STALE_S", 0.3)
    leave_claim(folder, machine="a third")
    with Claim(folder):
        assert "other.json" not in folder.claims.names()


def test_of_drivers_that_start_together_exactly_one_gets_the_folder(folder):
    starting, decided = threading.Barrier(4), threading.Barrier(4)

    def drive(_):
        starting.wait()
        try:
            with Claim(folder):
                return decided.wait(30) >= 0
        except UsageError:
            return decided.wait(30) < 0

    with ThreadPoolExecutor(4) as threads:
        for _ in range(3):
            assert sum(threads.map(drive, range(4))) == 1


def test_a_driver_that_was_taken_for_dead_stops_when_it_wakes(folder):
    with Claim(folder) as sleeper:
        leave_claim(folder, machine="another")
        wait_for(lambda: sleeper._file.delete() or sleeper._taken_over)
        with pytest.raises(JobError, match="took over"):
            sleeper.check()
    assert folder.claims.names() == ["other.json"]
