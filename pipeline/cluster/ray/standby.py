"""A process that imports torch while the driver checks the job and starts Ray, and then becomes Ray's first worker.

Those imports are half of a worker's start, and Ray cannot start a worker before it is up itself. So the raylet starts
each worker through `launcher.py`, which passes the first one's command line to this process, through a named pipe.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import logging
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import dropwhile
from pathlib import Path

from pipeline.cluster.process_settings import tune_worker_process
from pipeline.cluster.ray.environment import EMBEDDED_VARIABLES, stop_signals_blocked
from reprise_kernels.system import usable_cores

log = logging.getLogger(__name__)

# The path is the driver's from the first import on, so that both run the same code.
_PROGRAM = f"import sys; pipe, *sys.path[:] = sys.argv[1:]; import {__name__} as standby; standby.serve(pipe)"
_current: _Standby | None = None


class _Standby:
    """The driver's handle on the process."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="reprise-")
        self.pipe = os.path.join(self._folder.name, "launch")
        os.mkfifo(self.pipe)
        threads = {"OMP_NUM_THREADS": str(usable_cores())}  # Ray sets this for an actor, but torch reads it on import
        with stop_signals_blocked():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, self.pipe, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,  # a worker sends both to Ray's logs
                stderr=subprocess.DEVNULL,
                env=EMBEDDED_VARIABLES | threads | dict(os.environ),
                process_group=0,  # the raylet kills the group of a worker that has ended
            )
        threading.Thread(target=self._process.wait, name="standby", daemon=True).start()  # leaves no zombie

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        assert self._process.stdin
        self._process.stdin.close()
        self._folder.cleanup()


@contextlib.contextmanager
def standby_worker(*, wanted: bool) -> Iterator[None]:
    """An embedded Ray that starts within the block takes the process. An inner block takes over an outer one's."""
    global _current
    try:
        if not wanted:
            dismiss_standby()
        elif _current is None:
            try:
                _current = _Standby()
            except OSError as error:
                log.info("The worker starts only once Ray is up, as it cannot be started ahead: %s", error)
        yield
    finally:
        dismiss_standby()


def dismiss_standby() -> None:
    global _current
    standby, _current = _current, None
    if standby:
        standby.close()


def launcher_words() -> list[str]:
    """What goes between Python and Ray's script in the command for a worker."""
    return ["-I", "-S", str(Path(__file__).with_name("launcher.py")), _current.pipe] if _current else []


def serve(pipe: str) -> None:
    """The standby process's main function."""
    threading.Thread(target=_exit_with_the_driver, args=(pipe,), daemon=True).start()
    tune_worker_process()
    with ThreadPoolExecutor(1) as reader:
        launch = reader.submit(Path(pipe).read_bytes)  # the launcher passes over a pipe that has no reader
        importlib.import_module("pipeline.cluster.ray.actors")
        # On a thread, as in any worker: where imports are slow, Ray must not wait for them.
        threading.Thread(target=importlib.import_module, args=("pipeline.engine.build",), daemon=True).start()
        command, environment = json.loads(launch.result())
    os.environ.update(environment)
    sys.argv = list(dropwhile(lambda word: word.startswith("-"), command))  # Python's own options come first
    runpy.run_path(sys.argv[0], run_name="__main__")


def _exit_with_the_driver(pipe: str) -> None:
    os.read(sys.stdin.fileno(), 1)  # the driver never writes, so this returns when it has died
    shutil.rmtree(os.path.dirname(pipe), ignore_errors=True)
    os._exit(1)
