import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.data.store import claim
from pipeline.data.store.claim import Claim, running_driver
from pipeline.data.store.folder import RunFolder
from pipeline.data.store.location import Location
from pipeline.errors import JobError, UsageError
from tests.support.jobs import ROOT, wait_for


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "HEARTBEAT_S", 0.02)
    return RunFolder.at(tmp_path)


def leave_claim(folder):
    (folder.claims / "other.json").write(json.dumps({"host": "far", "pid": 1}).encode())


def test_the_claim_of_a_killed_driver_on_this_host_is_taken_without_watching_it(folder, monkeypatch):
    monkeypatch.setattr(claim, "EXPIRY_S", float("inf"))
    hold = f"from {claim.__name__} import *\nwith Claim(RunFolder.at('{folder}')): print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", hold], cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as driver:
        driver.stdout.readline()
        with pytest.raises(UsageError, match=f"process {driver.pid} on"), Claim(folder):
            pass
        driver.kill()
    assert running_driver(folder) is None
    (left,) = folder.claims.names()
    with Claim(folder):
        (own,) = folder.claims.names()
    assert own != left
    assert not folder.root.names()
    assert not any(claim._host_lock(folder.claims / name).exists() for name in (left, own))


def test_a_claim_from_another_host_holds_while_it_beats_and_not_after(folder, monkeypatch):
    with Claim(folder):
        monkeypatch.setattr(claim.socket, "gethostname", lambda: "another")
        with pytest.raises(UsageError, match="in use by a running driver"), Claim(folder):
            pass
    monkeypatch.setattr(claim, "EXPIRY_S", 0.3)
    leave_claim(folder)
    with Claim(folder):
        assert "other.json" not in folder.claims.names()


@pytest.mark.parametrize("reads", [[b"", b"1", b"", b""], [b"1", b""]])
def test_a_claim_that_is_empty_in_the_middle_of_a_heartbeat_holds(folder, monkeypatch, reads):
    """As on Azure."""
    leave_claim(folder)
    reads, real = iter(reads), Location.read
    monkeypatch.setattr(Location, "read", lambda file: next(reads, real(file)))
    with pytest.raises(UsageError, match="process 1 on far"), Claim(folder):
        pass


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
        leave_claim(folder)
        wait_for(lambda: sleeper._file.delete() or sleeper._taken_over)
        with pytest.raises(JobError, match="took over"):
            sleeper.check()
    assert folder.claims.names() == ["other.json"]
