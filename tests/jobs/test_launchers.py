import configparser
import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.jobs import ROOT, wait_for
from tests.support.keys import compose_job

JOBS = ROOT / "jobs"


class Stage:
    """A job that ends with each of the given codes in turn, or waits for a signal; and a false `scontrol`."""

    def __init__(self, folder, *codes):
        self._folder = folder
        (folder / "codes").write_text("".join(f"{code}\n" for code in codes))
        job = """trap 'exit 143' TERM; echo "$*" >> calls; code=$(sed -n "$(wc -l < calls)p" codes)
            while [ "$code" = wait ]; do sleep 0.02; done; exit "$code" """
        for name, script in {"python": job, "scontrol": 'echo "$*" >> requeued'}.items():
            (folder / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / name).chmod(0o755)

    def start(self, *command, **variables):
        ours = {"REPRISE_PYTHON": str(self._folder / "python"), "REPRISE_PAUSE_S": "0", "SLURM_JOB_ID": "7"}
        ours["PATH"] = f"{self._folder}:{os.environ['PATH']}"
        return subprocess.Popen(command, cwd=self._folder, env=os.environ | ours | variables)

    def notes(self, name="calls"):
        return (self._folder / name).read_text().splitlines() if (self._folder / name).exists() else []


@pytest.mark.parametrize("codes", [[0], [2], [3], [1, 137, 0], [1, 3], [1, 1, 1]])
def test_a_scheduled_job_is_retried_on_its_date_unless_another_try_cannot_help(tmp_path, codes):
    stage = Stage(tmp_path, *codes, 0)
    assert stage.start(JOBS / "scheduled.sh", "a.yaml", "seed=1", REPRISE_DATE="2026-01-02").wait() == codes[-1]
    assert stage.notes() == ["-m pipeline.run job=a.yaml date=2026-01-02 seed=1"] * len(codes)


def test_a_scheduled_job_that_is_stopped_stays_stopped(tmp_path):
    stage = Stage(tmp_path, "wait", 0)
    launcher = stage.start(JOBS / "scheduled.sh", "a.yaml")
    wait_for(stage.notes)
    launcher.terminate()
    assert (launcher.wait(60), len(stage.notes())) == (143, 1)


@pytest.mark.parametrize(
    ("code", "sent", "restarts", "requeued"),
    [
        (0, None, 0, False),
        (2, None, 0, False),
        (3, None, 0, False),
        (1, None, 8, True),
        (1, None, 9, False),
        (143, signal.SIGUSR1, 0, True),
        (143, signal.SIGTERM, 0, False),
    ],
)
def test_slurm_is_asked_to_requeue_after_a_failure_or_near_the_time_limit(tmp_path, code, sent, restarts, requeued):
    stage = Stage(tmp_path, "wait" if sent else code)
    script = stage.start(JOBS / "slurm.sbatch", "a.yaml", "2026-01-02", SLURM_RESTART_COUNT=str(restarts))
    if sent:
        wait_for(stage.notes)
        script.send_signal(sent)
    assert (script.wait(60), stage.notes("requeued")) == (code, ["requeue 7"] * requeued)
    assert stage.notes() == ["-m pipeline.run job=a.yaml date=2026-01-02 engine.device=cuda"]


def test_cron_systemd_and_kuberay_name_files_that_exist(tmp_path):
    stage = Stage(tmp_path, 0, 0)
    for line in (JOBS / "crontab").read_text().splitlines():
        if line[:1].isdigit():
            assert stage.start("sh", "-c", line.split(maxsplit=5)[5], REPRISE=str(ROOT), WORK=str(tmp_path)).wait() == 0
    assert [Path(call.split()[2].removeprefix("job=")).is_file() for call in stage.notes()] == [True, True]

    unit = configparser.ConfigParser(interpolation=None)
    unit.read(JOBS / "systemd/reprise@.service")
    started = unit["Service"]["ExecStart"].replace("/opt/reprise", str(ROOT)).replace("%i", "weekly-eval")
    assert all(map(os.path.isfile, started.split()))

    entrypoint = yaml.safe_load((JOBS / "kuberay/rayjob.yaml").read_text())["spec"]["entrypoint"]
    _, _, script, job, *words = shlex.split(entrypoint.replace("/opt/reprise", shlex.quote(str(ROOT))))
    assert os.access(script, os.X_OK)
    assert compose_job([f"job={job}", *words]).executor.address == "auto"


@pytest.mark.parametrize("codes", [[0], [2], [1, 3]])
def test_a_job_for_ray_keeps_its_words_its_folder_and_its_exit_code(tmp_path, codes):
    """With a stand-in that, like `ray job submit`, runs a command in the upload and fails with 1 for any code."""
    stage, jobs = Stage(tmp_path, *codes), shutil.copytree(JOBS, tmp_path / "jobs")
    (tmp_path / "ray").write_text('#!/bin/sh\ncd "$6" && shift 7 && "$@" 2>&1 || exit 1\n')
    (tmp_path / "ray").chmod(0o755)
    word = "dataset.system=it's $HOME; {{ a }}"
    launcher = stage.start(jobs / "ray-submit.sh", jobs / "nightly-batch.yaml", word, REPRISE_DATE="2026-01-02")
    assert launcher.wait(60) == codes[-1]
    words = [call.partition("job.yaml ")[2] for call in stage.notes()]
    assert words == [f"date=2026-01-02 executor=ray executor.address=auto {word}"] * len(codes)
