"""`make two-nodes`: a Ray cluster of two hosts, made of network namespaces, with input and output on S3. Needs root.

The hosts are joined to each other and to the S3 server by a bridge, and have no route to anywhere else.
"""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.jobs import ROOT, Driver, Jobs, Result, alive, questions, wait_for
from tests.support.seaweed import BUCKET, client, download, environment, seaweed, upload

STORE, HEAD, OTHER = "10.231.7.1", "10.231.7.2", "10.231.7.3"
JOB = ("sampling.n=2", "sampling.logprobs=1", "sampling.max_tokens=48", "output.shard_rows=4")


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture
def hosts():
    """The namespace of each address. Its cable into the bridge has the same name."""
    tag = f"rp{secrets.token_hex(3)}"
    names = {HEAD: f"{tag}a", OTHER: f"{tag}b"}
    with contextlib.ExitStack() as made:
        ip(f"link add {tag} type bridge")
        made.callback(ip, f"link del {tag}")
        ip(f"addr add {STORE}/24 dev {tag}")
        ip(f"link set {tag} up")
        for address, name in names.items():
            ip(f"netns add {name}")
            made.callback(ip, f"netns del {name}")
            ip(f"link add {name} master {tag} up type veth peer name eth0 netns {name}")
            for command in (f"addr add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                ip(f"-n {name} {command}")
        yield names


@contextlib.contextmanager
def ray_node(namespace, address, options, env, log):
    """Gives a function that kills the node."""
    command = ["ip", "netns", "exec", namespace, Path(sys.executable).with_name("ray"), "start", "--block"]
    command += [f"--node-ip-address={address}", "--num-cpus=1", "--object-store-memory=100000000", *options]
    with open(log, "w") as file:
        node = psutil.Popen(command, env=os.environ | env, stdout=file, stderr=file)

    def kill():
        for process in [*node.children(recursive=True), node] if alive(node) else []:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    try:
        wait_for(lambda: "Ray runtime started" in log.read_text() or not alive(node))
        assert alive(node), log.read_text()
        yield kill
    finally:
        kill()
        node.wait()


@pytest.mark.timeout(1200)
def test_a_node_joins_works_and_is_removed_and_the_digest_is_a_local_runs(tiny_model, tmp_path, hosts, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    jobs, prefix = Jobs(tiny_model, tmp_path), f"{BUCKET}/run"
    file = jobs.write(questions(300, turns=2))
    for name in ("s3", "home"):
        (tmp_path / name).mkdir()
    (tmp_path / "home/ray_bootstrap_config.yaml").write_text("{}")  # or the head would ask for cloud metadata
    with contextlib.ExitStack() as running:
        endpoint = running.enter_context(seaweed(tmp_path / "s3", STORE))
        ray_files = tempfile.mkdtemp(prefix="ray")  # a socket's path must be short
        running.callback(shutil.rmtree, ray_files, ignore_errors=True)
        env = environment(endpoint) | {
            "HOME": str(tmp_path / "home"),
            "PYTHONPATH": f"{ROOT}:{ROOT}/kernels",
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            "RAY_worker_niceness": "0",
            "RAY_health_check_period_ms": "1000",  # or backup copies may end the job before Ray misses the node
            "RAY_health_check_timeout_ms": "3000",
            "RAY_health_check_failure_threshold": "3",
            "PYTHONUNBUFFERED": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
        }
        options = ["--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={ray_files}"]
        running.enter_context(ray_node(hosts[HEAD], HEAD, options, env, tmp_path / "head.log"))
        words = jobs.words(f"s3://{upload(endpoint, file)}", *JOB, folder=f"s3://{prefix}")
        words += ["executor=ray", f"executor.address={HEAD}:6379", "engine.max_sequences=1"]
        driver = running.enter_context(
            Driver(words, tmp_path / "driver.log", env, ["ip", "netns", "exec", hosts[HEAD]])
        )
        driver.until(lambda: "worker-0 is ready" in driver.stderr)

        options = [f"--address={HEAD}:6379"]
        kill = running.enter_context(ray_node(hosts[OTHER], OTHER, options, env, tmp_path / "other.log"))
        files, seen = client(endpoint), []

        def next_shard_is_the_newcomers():
            with contextlib.suppress(FileNotFoundError):
                seen.append(files.open_input_file(f"{prefix}/stats/part-{len(seen):08d}.json").read())
            return sum(b'"worker-1"' in stats for stats in seen) >= 3

        driver.until(lambda: "worker-1 is ready" in driver.stderr, 300)
        driver.until(next_shard_is_the_newcomers)
        ip(f"link set {hosts[OTHER]} down")
        kill()
        assert driver.wait(600) == 0, driver.stderr
        print(driver.stderr, driver.stdout)
        run = Result(download(endpoint, prefix, jobs.new_folder()))

    assert "worker-1 is lost: its node is gone" in driver.stderr
    assert run.summary["replication"]["snapshot_tokens"] > 0
    local = jobs.run(file, *JOB)
    assert run.summary["digest"] == local.summary["digest"]
    assert run.parts == local.parts
