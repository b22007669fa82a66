"""Jobs on Azurite, Microsoft's emulator of Azure's store. Needs `azurite-blob` (npm: azurite) on PATH."""

import base64
import contextlib
import hmac
import json
import os
import shutil
import socket
import subprocess
from urllib.parse import urlencode

import pytest
from pyarrow import fs

from pipeline import cli
from pipeline.data.store import claim
from pipeline.data.store.claim import Claim, running_driver
from pipeline.data.store.folder import RunFolder
from pipeline.data.store.location import Location
from tests.support.jobs import Jobs, questions, wait_for
from tests.support.seaweed import free_ports
from tests.support.stopping import generating

pytestmark = pytest.mark.skipif(not shutil.which("azurite-blob"), reason="needs Azurite (npm: azurite)")
ACCOUNT, KEY = "reprise", b"a key for tests"
EXPIRY, VERSION = "2099-01-01T00:00:00Z", "2019-12-12"


def signed_query(fields, signed_lines, key):
    """A SAS. With one the client looks for no other credentials, and so asks no metadata address."""
    signature = base64.b64encode(hmac.digest(key, "\n".join(signed_lines).encode(), "sha256"))
    return urlencode(fields | {"se": EXPIRY, "sv": VERSION, "sig": signature, "enable_tls": "false"})


def account_sas():
    """It can make a container. Azurite does not let it delete in batches, as deleting a folder does."""
    lines = [ACCOUNT, "rwdlac", "b", "sco", "", EXPIRY, "", "", VERSION, ""]
    return signed_query({"sp": "rwdlac", "ss": "b", "srt": "sco"}, lines, KEY)


def container_sas(key):
    lines = ["racwdl", "", EXPIRY, f"/blob/{ACCOUNT}/jobs", "", "", "", VERSION, "c", *[""] * 6]
    return signed_query({"sp": "racwdl", "sr": "c"}, lines, key)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Gives the address of a path in a container."""
    (port,) = free_ports(1)
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port), "--inMemoryPersistence"]
    command += ["--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    env = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{base64.b64encode(KEY).decode()}"}

    def address(path, key=KEY):
        return f"abfs://{ACCOUNT}@127.0.0.1:{port}/jobs/{path}?{container_sas(key)}"

    def listening():
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(command, cwd=tmp_path_factory.mktemp("azurite"), env=env) as server:
        try:
            wait_for(listening)
            fs.FileSystem.from_uri(f"abfs://{ACCOUNT}@127.0.0.1:{port}/jobs?{account_sas()}")[0].create_dir("jobs")
            yield address
        finally:
            server.kill()


def test_a_file_is_empty_while_it_is_written(url):
    """What the code assumes of this store."""
    file, (files, path) = Location.of(url("file")), fs.FileSystem.from_uri(url("file"))
    file.write(b"old")
    with files.open_output_stream(path) as stream:
        stream.write(b"new")
        assert (file.read(), file.is_written()) == (b"", False)
    assert (file.read(), file.is_written()) == (b"new", True)


def test_a_stopped_job_resumes_to_the_bytes_of_a_local_one_past_the_empty_files_of_killed_writers(
    url, tiny_model, tmp_path, capsys
):
    jobs, address = Jobs(tiny_model, tmp_path), url("run")
    job = questions(3), "sampling.n=20", "output.shard_rows=1", "engine.max_sequences=2", "output.export=messages"
    local, folder = jobs.run(*job), RunFolder.at(address)
    (folder.root / "manifest.json").write(b"")
    with generating(stop_after=25) as first:
        jobs.run(*job, folder=address, expect=143)
    folder.part(2).write(b"")
    assert cli.main(["verify", address, "--partial"]) == 0
    capsys.readouterr()
    assert cli.main(["status", address, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["saved"] == len(first) - 20
    with generating() as rest:
        jobs.run(*job, folder=address)
    assert len(first + rest) == 60
    assert [folder.part(shard).read() for shard in range(3)] == list(local.parts.values())
    export = folder.root / "exports/messages.jsonl"
    export.write(b"")
    jobs.run(*job, folder=address)
    assert export.read() == (local.folder / "exports/messages.jsonl").read_bytes()
    assert not [name for name in folder.root.names() if name.startswith(".")]


def test_a_driver_on_another_host_is_seen_at_every_moment_of_its_heartbeat(url, monkeypatch):
    monkeypatch.setattr(claim, "HEARTBEAT_S", 0.01)
    folder = RunFolder.at(url("claimed"))
    with Claim(folder):
        expected = f"process {os.getpid()} on {socket.gethostname()}"
        monkeypatch.setattr(claim, "_host_lock", lambda _: "/no/such/lock")
        assert {running_driver(folder) for _ in range(20)} == {expected}


def test_a_wrong_signature_is_refused_and_not_shown(url, capsys):
    address = url("run", key=b"another")
    assert cli.main(["status", address]) == 2
    assert address.partition("sig=")[2][:12] not in capsys.readouterr().err
