"""Drivers that start in a fraction of a second: forks of a process that has run a job, and so has loaded everything."""

import multiprocessing
import os
import tempfile
from pathlib import Path
from unittest.mock import patch

import psutil

from tests.support import witness
from tests.support.jobs import ROOT, Driver, Jobs, questions

_FORKS = multiprocessing.get_context("forkserver")


def start_server(model):
    """Returns when its job has ended, which may have had to compile the kernels."""
    _FORKS.set_forkserver_preload([__name__])
    environment = {"WARM_UP_ON": str(model), "PYTHONPATH": f"{ROOT}:{ROOT}/kernels", "TOKENIZERS_PARALLELISM": "false"}
    with patch.dict(os.environ, environment):
        first = _FORKS.Process()
        first.start()
        first.join()


class ForkedDriver(Driver):
    """Its job runs under the witness, with one kernel thread."""

    def __init__(self, words, log, env):
        self.words, self._log, self._family = [*words, "engine.threads=1"], Path(log), set()
        self._log.touch()
        self._fork = _FORKS.Process(target=_run, args=(self.words, log, env))
        self._fork.start()
        self.process = psutil.Process(self._fork.pid)

    @property
    def ended(self):
        return self._fork.exitcode is not None

    def wait(self, seconds=180):
        self._fork.join(seconds)
        assert self.ended, f"waited for {seconds} s:\n{self.stderr}"
        return self._fork.exitcode


def _run(words, log, env):
    os.environ.update(env)
    os.dup2(os.open(f"{log}.out", os.O_WRONLY | os.O_CREAT), 1)
    os.dup2(os.open(log, os.O_WRONLY), 2)
    witness.run(words)


if model := os.environ.pop("WARM_UP_ON", None):
    with tempfile.TemporaryDirectory() as scratch:
        Jobs(model, scratch).run(questions(4, turns=2), "sampling.logprobs=1", "sampling.n=2", "engine.threads=1")
