"""`grader=python`, and what becomes of a grader that fails."""

import psutil
import pytest

from pipeline.errors import UsageError
from pipeline.grading.grader_config import ExactConfig, PythonConfig
from pipeline.job.grading import check_grader
from tests.support.grading import column, graded, stored_run, summary_of
from tests.support.jobs import Driver, alive, wait_for

REWARDS = """
import os, signal, subprocess, sys, time

def score(record, row):
    print("noise on stdout")
    weight = row.pop("weight")
    if record.text == "raise":
        raise KeyError("gold")
    if record.text == "exit":
        sys.exit(0)
    if record.text == "die":
        os._exit(7)
    if record.text == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if record.text == "hang":
        sleeper = subprocess.Popen(["sleep", "600"])
        with open(row["pids"], "w") as file:
            print(os.getpid(), sleeper.pid, file=file)
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        time.sleep(600)
    others = {"none": None, "text": "1", "nan": float("nan"), "true": True}
    return others.get(record.text, weight * record.child)

calls = []
def leaks(record, row):
    calls.append(record)
    return 1 if len(calls) < 3 else os._exit(1)

def of_one(record): ...
async def later(record, row): ...
constant = 1
"""


@pytest.fixture
def rewards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rewards.py").write_text(REWARDS)


def has_ended(pids):
    return not any(psutil.pid_exists(pid) and alive(psutil.Process(pid)) for pid in map(int, pids.read_text().split()))


def test_a_failure_costs_only_its_own_answers_score(rewards, tmp_path, capfd):
    texts = ["raise", "ok", "exit", "die", "kill", "ok", "hang", "none", "text", "nan", "true", "ok"]
    run = stored_run(tmp_path / "run", [({"weight": 0.5, "pids": str(tmp_path / "pids")}, texts)])
    graded(run, PythonConfig(function="rewards:score", timeout_s=2))
    assert column(run, "score") == [None, 0.5, None, None, None, 2.5, None, None, None, None, 1, 5.5]
    summary = summary_of(run)
    assert summary["ungraded_by_cause"] == {"raised": 2, "crashed": 2, "timeout": 1, "no_number": 3}
    assert [entry["message"] for entry in summary["first_ungraded"][:4]] == [
        "KeyError: 'gold'",
        "SystemExit: 0",
        "its process ended with exit code 7.",
        "its process ended with signal 9.",
    ]
    assert capfd.readouterr().out == ""
    wait_for(lambda: has_ended(tmp_path / "pids"), 10)


def test_a_death_that_is_not_the_answers_doing_costs_no_score(rewards, tmp_path):
    run = stored_run(tmp_path / "run", [({}, ["a", "b", "c", "d"])])
    assert column(graded(run, PythonConfig(function="rewards:leaks")), "score") == [1] * 4


def test_a_pattern_that_backtracks_for_ever_is_stopped(tmp_path):
    stored_run(tmp_path, [({"answer": "aa"}, ["a" * 60 + "!", "aa"])])
    assert column(graded(tmp_path, ExactConfig(extract="(?:a+)+$", timeout_s=1)), "score") == [None, 1]


def test_a_hung_grader_does_not_outlive_a_killed_command(rewards, tmp_path):
    pids = tmp_path / "pids"
    run = stored_run(tmp_path / "run", [({"weight": 1, "pids": str(pids)}, ["hang"])])
    words = [str(run), "grader=python", "grader.function=rewards.py:score", "grader.timeout_s=600"]
    with Driver(words, tmp_path / "log", module="pipeline.grade") as driver:
        driver.until(lambda: pids.exists() and pids.read_text())
        driver.process.kill()
        wait_for(lambda: has_ended(pids), 10)
    assert not (run / "grades.json").exists()


@pytest.mark.parametrize(
    ("function", "said"),
    [
        ("absent:score", "No module named 'absent'"),
        ("rewards:absent", "has no attribute 'absent'"),
        ("absent.py:score", "FileNotFoundError"),
        ("rewards:of_one", "two arguments"),
        ("rewards:later", "plain function"),
        ("rewards:constant", "plain function"),
        ("dies:score", "did not start, as its process ended with exit code 5"),
        ("json.py:score", "another module has the name"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused(rewards, tmp_path, function, said):
    (tmp_path / "dies.py").write_text("import os; os._exit(5)")
    (tmp_path / "json.py").write_text(REWARDS)
    with pytest.raises(UsageError, match=said):
        check_grader(PythonConfig(function=function), [])
