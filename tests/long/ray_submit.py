"""jobs/ray-submit.sh against a real Ray job server. Run it with `python -m pytest tests/long/ray_submit.py`."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.jobs import ROOT, Result, wait_for
from tests.support.seaweed import free_ports

JOBS = ROOT / "jobs"


@pytest.fixture
def cluster(tmp_path):
    """The environment for a Ray head with its job server, on loopback."""
    home, (port, head_port, agent_port) = tmp_path / "home", free_ports(3)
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
            "port": head_port,
            "dashboard-port": port,
            "dashboard-agent-listen-port": agent_port,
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
