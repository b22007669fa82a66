"""Runs an engine that is a Python library, in a process of its own under any interpreter."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.engines.runner import Failed, Missing, Task, Timed, last_lines
from benchmarks.engines.watch import Watch

_ROOT = Path(__file__).parents[2]
# Every engine is given a folder, so none has a reason to reach the network.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


class _Process:
    """It leads a process group. Should the benchmark be killed while that is stopped, the system hangs it up."""

    def __init__(self, python: str, module: str, options: Mapping[str, Any]) -> None:
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        reading, writing = os.pipe()
        self._answers = os.fdopen(reading)
        try:
            self._process = subprocess.Popen(
                [python, "-m", module, str(writing), json.dumps(options)],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[writing],
                cwd=_ROOT,
                env=os.environ | {name: str(value) for name, value in options.items() if name.isupper()} | _OFFLINE,
                process_group=0,
            )
        finally:
            os.close(writing)

    def ask(self, task: Task) -> Timed:
        assert self._process.stdin
        self._signal(signal.SIGCONT)
        with Watch(self._process.pid) as watch:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(json.dumps(task).encode() + b"\n")
                self._process.stdin.flush()
            answer = self._answers.readline()
        if not answer:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(10)  # its traceback comes after the pipe has closed
            self._log.seek(0)
            raise Failed(last_lines(self._log.read()) or f"It ended with {self._process.returncode}, and said nothing.")
        self._signal(signal.SIGSTOP)  # an idle engine's threads may spin
        outputs, logprobs, seconds, setting = json.loads(answer)
        return Timed(outputs, seconds, watch.peak, setting, logprobs=logprobs)

    def end(self) -> None:
        self._signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=5)  # the end of its input lets it free its shared memory
        self._signal(signal.SIGKILL)
        self._process.wait()
        self._answers.close()
        self._log.close()

    def _signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


class Served:
    """An engine that is `kept` is loaded once for a model, and stopped between tasks.

    `module` calls `runner.serve`. An option in capitals is an environment variable.
    """

    def __init__(self, python: str | None, hint: str, module: str, options: Mapping[str, Any], *, kept: bool) -> None:
        self._python, self._hint, self._module, self._options, self._kept = python, hint, module, options, kept
        self._processes: dict[str, _Process] = {}

    def run(self, task: Task) -> Timed:
        python = shutil.which(self._python or "")
        if python is None:
            raise Missing(f"{self._python} is no program: check {self._hint}" if self._python else f"set {self._hint}")
        kept = self._kept and task.drafts is None  # speculation is chosen on loading
        process = self._processes.pop(task.model, None) if kept else None
        process = process or _Process(os.path.abspath(python), self._module, self._options)
        try:
            timed = process.ask(task)
        except BaseException:
            process.end()
            raise
        if kept:
            self._processes[task.model] = process
        else:
            process.end()
        return timed

    def close(self) -> None:
        while self._processes:
            self._processes.popitem()[1].end()
