import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from pipeline.cluster.executor_config import ExecutorConfig, RayConfig
from pipeline.cluster.ray.session import can_use_standby
from pipeline.cluster.ray.standby import launcher_words, standby_worker
from pipeline.run import main
from tests.support.jobs import alive, wait_for

# Stands in for Ray's script for a worker.
SCRIPT = """
import json, os, sys
with open(sys.argv[1] + ".part", "w") as note:
    json.dump([os.getpid(), __name__, sys.argv[2:], os.environ["GIVEN"]], note)
os.rename(note.name, sys.argv[1])
os._exit(0)
"""


def standbys(parent=None):
    children = psutil.Process(parent).children()
    return [child for child in children if alive(child) and "standby.serve" in " ".join(child.cmdline())]


def launch(folder, name):
    """Start a worker as a raylet does. Returns the process that ran its script."""
    (folder / "worker.py").write_text(SCRIPT)
    command = [sys.executable, *launcher_words(), "-s", folder / "worker.py", folder / name, "--word=it's two"]
    subprocess.run(command, env=os.environ | {"GIVEN": name}, check=True)
    wait_for((folder / name).exists)
    pid, *given = json.loads((folder / name).read_text())
    assert given == ["__main__", ["--word=it's two"], name]
    return pid


def test_the_first_worker_runs_in_the_standby_process_and_later_ones_in_their_own(tmp_path):
    with standby_worker(wanted=True):
        [process] = standbys()
        wait_for(lambda: any("pyarrow" in mapped.path for mapped in process.memory_maps()))
        assert launch(tmp_path, "first") == process.pid
        assert launch(tmp_path, "second") != process.pid


def test_a_worker_starts_all_the_same_if_the_standby_process_has_died(tmp_path):
    with standby_worker(wanted=True):
        [process] = standbys()
        process.kill()
        wait_for(lambda: not process.is_running())
        assert launch(tmp_path, "first") != process.pid


def test_a_killed_driver_leaves_no_standby_process_and_no_pipe():
    script = """
from pipeline.cluster.ray.standby import launcher_words, standby_worker
with standby_worker(wanted=True):
    print(launcher_words()[-1], flush=True)
    input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        pipe = Path(os.fsdecode(driver.stdout.readline().strip()))
        [process] = standbys(driver.pid)
        assert pipe.is_fifo()
        driver.kill()
    wait_for(lambda: not pipe.parent.exists())
    wait_for(lambda: not alive(process))


def test_an_inner_block_takes_over_the_process_or_dismisses_it():
    for wanted in (True, False):
        with standby_worker(wanted=True):
            [process] = standbys()
            with standby_worker(wanted=wanted):
                assert standbys() == [process] * wanted
            assert not process.is_running()


def test_a_refused_job_leaves_no_process_and_no_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert main(["dataset=file", "dataset.path=absent.jsonl"]) == 2
    assert "absent.jsonl" in capsys.readouterr().err
    assert not standbys()
    assert not list(tmp_path.iterdir())


def test_a_temporary_folder_that_takes_no_pipe_costs_only_time(monkeypatch, caplog):
    def refuse(path):
        raise PermissionError("Operation not permitted")

    caplog.set_level("INFO")
    monkeypatch.setattr(os, "mkfifo", refuse)
    with standby_worker(wanted=True):
        assert not launcher_words()
    assert "Operation not permitted" in caplog.text


@pytest.mark.parametrize(
    ("config", "variable", "used"),
    [
        (RayConfig(), "UNRELATED", True),
        (RayConfig(workers=1), "UNRELATED", True),
        (RayConfig(workers=2), "UNRELATED", False),
        (RayConfig(address="auto"), "UNRELATED", False),
        (ExecutorConfig(), "UNRELATED", False),
        (RayConfig(), "RAY_RUNTIME_ENV_HOOK", False),
        (RayConfig(), "RAY_JOB_CONFIG_JSON_ENV_VAR", False),
        (RayConfig(), "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
    ],
)
def test_only_a_plain_embedded_ray_takes_a_standby_process(monkeypatch, config, variable, used):
    monkeypatch.setenv(variable, "1")
    assert can_use_standby(config) == used
