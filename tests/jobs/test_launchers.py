import configparser
import contextlib
import json
import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import yaml

from pipeline.job.compose import compose_job
from tests.support.jobs import ROOT, Result, wait_for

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


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def cluster(tmp_path):
    """The environment for a Ray head with its job server, on loopback."""
    home, port = tmp_path / "home", free_port()
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # without it a head queries the clouds' metadata addresses
    variables = os.environ | {
        "HOME": str(home),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": f"{ROOT}:{ROOT / 'kernels'}",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # or any other load on the machine starves the job
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    with tempfile.TemporaryDirectory() as scratch, open(tmp_path / "head.log", "w") as log:  # short, for its sockets
        options = {
            "port": free_port(),
            "dashboard-port": port,
            "dashboard-agent-listen-port": free_port(),
            "node-ip-address": "127.0.0.1",
            "num-cpus": 1,
            "object-store-memory": 100 << 20,
            "temp-dir": scratch,
        }
        command = ["ray", "start", "--head", "--block", *(f"--{name}={value}" for name, value in options.items())]
        head = psutil.Popen(command, env=variables, stdout=log, stderr=log)
        try:
            wait_for(lambda: head.poll() is not None or "This command will now block" in Path(log.name).read_text())
            assert head.poll() is None, Path(log.name).read_text()
            yield variables | {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{port}"}
        finally:
            family = [*head.children(recursive=True), head] if head.poll() is None else []
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(family, 2)


def test_ray_job_submit_runs_the_nightly_batch_and_a_repeat_ends_with_the_same_code(cluster, tiny_model, tmp_path):
    work = tmp_path / "it's $here"
    (work / "requests").mkdir(parents=True)
    urls = {"good": "/v1/completions", "bad": "/v1/embeddings"}
    requests = [{"custom_id": name, "url": url, "body": {"prompt": "Hi"}} for name, url in urls.items()]
    (work / "requests/2026-01-02.jsonl").write_text("\n".join(map(json.dumps, requests)))

    def submit():
        words = [f"model.name={tiny_model}", "engine.device=cpu", "tracking=none"]
        done = subprocess.run(
            [JOBS / "ray-submit.sh", JOBS / "nightly-batch.yaml", *words],
            cwd=work,
            env=cluster | {"REPRISE_DATE": "2026-01-02", "REPRISE_PAUSE_S": "0"},
            capture_output=True,
            text=True,
        )
        assert (done.returncode, "Try 1" in done.stdout) == (3, False), done.stdout + done.stderr
        return done.stdout

    assert "Finished: 2 completions" in submit()
    run = Result(work / "outputs/nightly-batch/2026-01-02")
    files = run.files
    assert files["exports/openai-batch.jsonl"][0].count(b"\n") == 2
    assert "Already finished" in submit()
    assert run.files == files
