"""Faults during and after the start of a default job, whose one worker is the standby process of an embedded Ray."""

import contextlib
import json
import re
import signal

import psutil
import pytest

from tests.support.jobs import Jobs, Result, alive, questions, wait_for

JOB = (
    "executor=ray",
    "tracking=mlflow",
    "sampling.max_tokens=200",
    "sampling.ignore_eos=true",
    "engine.max_sequences=1",
)
ROWS = questions(40)


@pytest.fixture
def jobs(tiny_model, tmp_path):
    return Jobs(tiny_model, tmp_path)


def named(driver, word):
    found = []
    for process in driver.family():
        with contextlib.suppress(psutil.Error):
            if word in " ".join(process.cmdline()):
                found.append(process)
    return found


def first_worker(driver):
    ready = driver.until(lambda: re.search(r"worker-0 is ready \(process (\d+)", driver.stderr))
    return psutil.Process(int(ready[1]))


def test_the_first_worker_is_the_standby_process_and_its_loss_changes_no_byte(jobs):
    folder = jobs.new_folder()
    with jobs.start(ROWS, *JOB, folder=folder) as driver:
        [standby] = driver.until(lambda: named(driver, "standby.serve"))
        assert first_worker(driver) == standby
        standby.kill()
        assert driver.wait() == 0
    assert "worker-1 is ready" in driver.stderr
    assert Result(folder).parts == jobs.run(ROWS, *JOB[2:]).parts


@pytest.mark.parametrize(
    ("moment", "number"),
    [
        ("standby.serve", signal.SIGINT),
        ("gcs_server", signal.SIGTERM),
        ("raylet_socket_name", signal.SIGINT),
        ("ray::WorkerActor", signal.SIGTERM),
    ],
)
def test_a_signal_to_every_process_during_the_start_stops_the_job_and_leaves_none(jobs, moment, number):
    with jobs.start(ROWS, *JOB, folder=jobs.new_folder()) as driver:
        driver.until(lambda: named(driver, moment))
        for process in [driver.process, *driver.family()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        assert driver.wait() == 128 + number
        assert "Stopped. To resume" in driver.stderr
        assert "Traceback" not in driver.stderr
        wait_for(lambda: not driver.family())


def test_a_killed_driver_leaves_no_process(jobs):
    with jobs.start(ROWS, *JOB, folder=jobs.new_folder()) as driver:
        worker = first_worker(driver)
        driver.process.kill()
        wait_for(lambda: not driver.family())
        assert not alive(worker)


def test_a_runtime_environment_that_is_given_to_ray_reaches_the_worker(jobs):
    given = json.dumps({"runtime_env": {"env_vars": {"GIVEN": "to the worker"}}})
    with jobs.start(ROWS, *JOB, folder=jobs.new_folder(), env={"RAY_JOB_CONFIG_JSON_ENV_VAR": given}) as driver:
        assert first_worker(driver).environ()["GIVEN"] == "to the worker"
