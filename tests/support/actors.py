"""Worker actors with a quirk, to put in the place of the real one."""

import os
from dataclasses import replace
from pathlib import Path

from pipeline.cluster.ray_actors import WorkerActor

NOTES = "notes"  # a folder beside the run folder


def notes(plan):
    folder = Path(plan.folder.root.path).parent / NOTES
    folder.mkdir(exist_ok=True)
    return folder


class TellsItsDevice(WorkerActor):
    """The GPUs are only declared, so it computes on the CPU."""

    def __init__(self, number, plan, *more):
        (notes(plan) / str(number)).write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        super().__init__(number, replace(plan, engine=replace(plan.engine, device="cpu")), *more)
