import contextlib
import os
import socket
import subprocess
import sys
import urllib.request

import psutil
import pytest

from tests.support.jobs import wait_for


class Server:
    """A real `mlflow server` on loopback."""

    def __init__(self, folder):
        self._folder, self._process = folder, None
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self._port = probe.getsockname()[1]
        self.uri = f"http://127.0.0.1:{self._port}"

    def start(self):
        if self._process:
            return
        quiet = {
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            "MLFLOW_MODEL_CATALOG_URI": "",
        }
        options = ["--host=127.0.0.1", f"--port={self._port}", "--workers=1", "--backend-store-uri=sqlite:///mlflow.db"]
        with open(self._folder / "log", "w") as log:
            self._process = psutil.Popen(
                [sys.executable, "-m", "mlflow", "server", *options],
                cwd=self._folder,
                env=os.environ | quiet,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        wait_for(self._answers)

    def signal(self, action):
        """`action` is suspend, resume or kill."""
        for process in [*self._process.children(recursive=True), self._process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(process, action)()

    def stop(self):
        if self._process:
            self.signal("kill")
            self._process.wait()
            self._process = None

    def _answers(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        try:
            return urllib.request.urlopen(f"{self.uri}/health", timeout=60).status == 200
        except OSError:
            return False


@pytest.fixture(scope="session")
def _server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("mlflow"))
    yield server
    server.stop()


@pytest.fixture
def server(_server):
    _server.start()
    return _server
