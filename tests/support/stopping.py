"""Watch the engine of a job that runs in this process, and stop the job at a chosen point."""

import contextlib
import os
import signal
from unittest.mock import patch

from pipeline.cluster.worker import Worker
from pipeline.engine.engine import Engine
from tests.support.jobs import wait_for


@contextlib.contextmanager
def generating(stop_after=None, number=signal.SIGTERM):
    """Gives a list of the row, child and turn of each completion. After so many, this process gets the signal."""
    keys, workers = [], []

    def start(worker, real=Worker.start):
        workers.append(worker)
        real(worker)

    def step(engine, real=Engine.step):
        completions = real(engine)
        keys.extend(completion.key[1:] for completion in completions if completion.key)
        if stop_after is not None and len(keys) >= stop_after:
            os.kill(os.getpid(), number)
            wait_for(lambda: workers[-1]._stopping)
        return completions

    with patch.object(Engine, "step", step), patch.object(Worker, "start", start):
        yield keys
