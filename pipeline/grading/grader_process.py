"""A grader in a process of its own, which may hang or die on an answer at the cost of only that answer's score."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import select
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from pipeline.errors import UsageError
from pipeline.grading.grader_config import GraderConfig
from pipeline.grading.outcome import Outcome, Submission, ungraded

_MIN_START_S = 120.0  # a user's module may load a model
_STDERR = 2
# It leads the process group, and kills all of it if its pipe from us breaks: then a hung grader cannot outlive us.
_WATCHER = ("sh", "-c", "read -r _; kill -KILL 0")


class GraderProcess:
    """Starts the process when it is needed, and anew after each loss. Leaving the `with` block ends it."""

    def __init__(self, config: GraderConfig, working_folder: str) -> None:
        self._config, self._working_folder = config, working_folder
        self._child: _Child | None = None

    def __enter__(self) -> GraderProcess:
        return self

    def __exit__(self, *_: Any) -> None:
        self._stop()

    def start(self) -> _Child:
        """Raises UsageError if the grader cannot be made."""
        if self._child is None:
            self._child = _Child()
            try:
                self._child.send((self._config, self._working_folder))
                refusal = self._child.receive(max(self._config.timeout_s, _MIN_START_S))
            except _Lost as lost:
                refusal = f"The grader did not start, as {lost.message} Check what its module does on import."
            if refusal:
                self._stop()
                raise UsageError(refusal)
        return self._child

    def grade(self, submissions: Sequence[Submission]) -> Iterator[Outcome]:
        """One outcome for each, in order."""
        done = 0
        while done < len(submissions):
            child = self.start()
            try:
                child.send(submissions[done:])
                while done < len(submissions):
                    outcome = Outcome(*child.receive(self._config.timeout_s))
                    child.has_graded = True
                    yield outcome
                    done += 1
            except _Lost as lost:
                self._stop()
                if lost.cause == "crashed" and child.has_graded:
                    continue  # a leak or a signal may be to blame, so the answer gets a fresh process
                yield ungraded(lost.cause, lost.message)
                done += 1

    def _stop(self) -> None:
        if self._child:
            self._child.kill()
            self._child = None


class _Lost(Exception):
    def __init__(self, cause: str, message: str) -> None:
        self.cause, self.message = cause, message


class _Child:
    def __init__(self) -> None:
        self.has_graded = False
        self._watcher = subprocess.Popen(_WATCHER, stdin=subprocess.PIPE, process_group=0)
        their_requests, requests = os.pipe()
        self._replies, their_replies = os.pipe()
        self._requests = open(requests, "wb")  # noqa: SIM115
        # A fixed hash seed gives sets one order in every run.
        environment = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONHASHSEED": "0"}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "pipeline.grading.grader_main", str(their_requests), str(their_replies)],
            stdin=subprocess.DEVNULL,
            stdout=_STDERR,  # ours is for results
            pass_fds=(their_requests, their_replies),
            env=os.environ | environment,
            process_group=self._watcher.pid,
        )
        os.close(their_requests)
        os.close(their_replies)
        self._readable = select.poll()
        self._readable.register(self._replies, select.POLLIN)
        self._lines: deque[bytes] = deque()
        self._partial_line = b""

    def send(self, value: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` tells of its death
            self._requests.write(pickle.dumps(value))
            self._requests.flush()

    def receive(self, timeout_s: float) -> Any:
        """Raises _Lost."""
        while not self._lines:
            if not self._readable.poll(timeout_s * 1000):
                raise _Lost("timeout", f"it took over {timeout_s:g} s. grader.timeout_s sets the limit.")
            if not (data := os.read(self._replies, 1 << 16)):
                raise _Lost("crashed", f"its process ended with {self._exit_status()}.")
            *lines, self._partial_line = (self._partial_line + data).split(b"\n")
            self._lines.extend(lines)
        return json.loads(self._lines.popleft().decode())

    def kill(self) -> None:
        """Also what the grader has started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS raises the second for a dead group
            os.killpg(self._watcher.pid, signal.SIGKILL)
        self._process.kill()  # it may have left the group
        self._process.wait()
        self._watcher.communicate()
        os.close(self._replies)
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()

    def _exit_status(self) -> str:
        try:
            code = self._process.wait(5)
        except subprocess.TimeoutExpired:
            return "its pipe closed"
        return f"signal {-code}" if code < 0 else f"exit code {code}"
