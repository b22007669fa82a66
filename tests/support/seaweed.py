"""A real S3 server, SeaweedFS, that checks signatures."""

import contextlib
import json
import shutil
import socket
import subprocess

import pytest

from tests.support.jobs import wait_for

KEY, SECRET, BUCKET = "reprisekey", "very/secret+value", "jobs"
needs_seaweed = pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS (conda-forge: seaweedfs)")


def free_ports(number):
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(number)]


def environment(endpoint):
    return {
        "AWS_ENDPOINT_URL": f"http://{endpoint}",
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def client(endpoint):
    from pyarrow import fs

    login = {"access_key": KEY, "secret_key": SECRET, "region": "us-east-1"}
    return fs.S3FileSystem(**login, endpoint_override=endpoint, scheme="http", allow_bucket_creation=True)


@contextlib.contextmanager
def seaweed(folder, host="127.0.0.1"):
    """Gives HOST:PORT, with BUCKET made and ready for writing."""
    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    options = {"dir": folder, "ip": host, "ip.bind": host, "s3": "true", "s3.config": folder / "s3.json", **ports}
    options |= {"master.telemetry": "false", "s3.port.iceberg": 0, "master.volumeSizeLimitMB": 64, "volume.max": 32}
    options |= {"master.raftHashicorp": "true", "master.electionTimeout": "1s", "volume.minFreeSpace": "0"}
    command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
    endpoint = f"{host}:{ports['s3.port']}"
    with open(folder / "log", "w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:

        def ready():
            assert server.poll() is None, (folder / "log").read_text()
            with contextlib.suppress(OSError):
                socket.create_connection((host, ports["s3.port"])).close()
                client(endpoint).create_dir(BUCKET)
                with client(endpoint).open_output_stream(f"{BUCKET}/ready") as file:
                    return file.write(b"yes")
            return False

        try:
            wait_for(ready)
            yield endpoint
        finally:
            server.kill()


def upload(endpoint, file):
    with client(endpoint).open_output_stream(f"{BUCKET}/in/{file.name}") as stream:
        stream.write(file.read_bytes())
    return f"{BUCKET}/in/{file.name}"


def download(endpoint, prefix, folder):
    from pyarrow import fs

    files = client(endpoint)
    for entry in files.get_file_info(fs.FileSelector(prefix, recursive=True)):
        if entry.is_file:
            target = folder / entry.path.removeprefix(f"{prefix}/")
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(files.open_input_file(entry.path).read())
    return folder
