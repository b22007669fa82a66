"""Worker actors with a quirk, to put in the place of the real one."""

import os
import signal
from dataclasses import replace
from pathlib import Path

from pipeline.cluster.ray.actors import WorkerActor
from tests.support.witness import watch_engines

NOTES = "notes"  # a folder beside the run folder
POISON_SEED = 666


class TellsItsDevice(WorkerActor):
    """The GPUs are only declared, so it computes on the CPU."""

    def __init__(self, number, spec, *more):
        notes = Path(spec.folder.root.path).parent / NOTES
        notes.mkdir(exist_ok=True)
        (notes / str(number)).write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        super().__init__(number, replace(spec, engine=replace(spec.engine, device="cpu")), *more)


class DiesOfPoison(WorkerActor):
    """Its process is killed as soon as its engine is given a request with POISON_SEED."""

    def __init__(self, *arguments):
        from pipeline.engine.engine import Engine

        submit = Engine.submit

        def submit_or_die(engine, request, **options):
            if request.seed == POISON_SEED:
                os.kill(os.getpid(), signal.SIGKILL)
            submit(engine, request, **options)

        Engine.submit = submit_or_die
        super().__init__(*arguments)


class Witnessed(WorkerActor):
    def __init__(self, *arguments):
        watch_engines()
        super().__init__(*arguments)
