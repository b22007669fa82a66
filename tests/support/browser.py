"""Headless Chromium, kept off the network, and driven over its DevTools pipe."""

import contextlib
import json
import os
import shutil
import signal
import subprocess

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_chromium = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium on PATH")
_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--remote-debugging-pipe",
    *["--no-sandbox"] * (os.geteuid() == 0),  # it does not start as root otherwise
]


class Tab:
    def __init__(self, process):
        self.events, self._process, self._session, self._unread = [], process, {}, b""
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        self._process.stdin.write(json.dumps({"id": 1, "method": method, "params": params} | self._session).encode())
        self._process.stdin.write(b"\0")
        self._process.stdin.flush()
        while "id" not in (message := self._receive()):
            self.events.append(message)
        assert "result" in message, message
        return message["result"]

    def open(self, file):
        self.events.clear()
        self.call("Page.navigate", url=file.as_uri())
        while not self.seen("Page.loadEventFired"):
            self.events.append(self._receive())

    def seen(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def value(self, expression):
        return self.call("Runtime.evaluate", expression=expression, returnByValue=True)["result"].get("value")

    def texts(self, selector):
        return self.value(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => e.textContent)")

    def _receive(self):
        while b"\0" not in self._unread:
            more = self._process.stdout.read1()
            assert more, "Chromium has ended"
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)


@contextlib.contextmanager
def chromium(profile):
    assert CHROMIUM, "Chromium is not on PATH"
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", CHROMIUM, *_FLAGS, f"--user-data-dir={profile}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, start_new_session=True) as process:
        try:
            yield Tab(process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
