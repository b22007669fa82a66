"""`python -m tests.support.witness [key=value ...]`: a job whose engines are slow, and note each completion.

The notes do not come from the code that saves completions, so they show which ones a job generates twice.
"""

import contextlib
import json
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

from pipeline.command import leave
from pipeline.run import main


class Note(NamedTuple):
    time: float
    pid: int
    row: int
    child: int
    turn: int


def settings(notes, step_s=0.0, save_s=None):
    """The environment of a job that appends to the file `notes`, and waits `step_s` in each step."""
    return {"WITNESS": json.dumps([str(notes), step_s, save_s])}


def read_notes(file):
    lines = Path(file).read_text().split("\n")[:-1] if Path(file).exists() else []
    return [Note(*json.loads(line)) for line in lines]


def watch_engines():
    from pipeline.engine.engine import Engine
    from pipeline.generation import record_buffer

    notes, step_s, save_s = json.loads(os.environ["WITNESS"])
    file = os.open(notes, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    record_buffer.SAVE_S = save_s or record_buffer.SAVE_S

    def step(engine, real=Engine.step):
        time.sleep(step_s)
        completions = real(engine)
        for key in filter(None, (completion.key for completion in completions)):  # the warm-up's has none
            note = Note(time.time(), os.getpid(), key.row, key.child, key.turn)
            os.write(file, json.dumps(note).encode() + b"\n")
        return completions

    Engine.step = step


def run(words):
    from pipeline.cluster.ray import session

    @contextlib.contextmanager
    def ray_session(config, real=session.ray_session):
        with real(config):  # Ray is imported only now, with the settings that keep it on loopback
            from pipeline.cluster.ray import actor_pool
            from tests.support.actors import Witnessed

            actor_pool.WorkerActor = Witnessed
            yield

    if "executor=ray" in words:
        session.ray_session = ray_session
    else:
        watch_engines()
    leave(main(words))


if __name__ == "__main__":
    run(sys.argv[1:])
