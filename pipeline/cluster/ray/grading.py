"""Grade a large run as Ray tasks, each of which takes a few shards."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import ray

from pipeline.data.store.grades import Grade
from pipeline.data.store.reader import Run
from pipeline.errors import JobError, UsageError
from pipeline.grading.grader_config import GraderConfig
from pipeline.grading.shards import Graded, grade_shards
from pipeline.signals import raise_if_stopped

_TASKS_PER_CPU = 2  # in flight; results are taken in order, so more would only pile up behind a slow task
_REMEDY = "The completions are kept. `reprise grade` with executor=local grades them on this host."


def grade_on_ray(run: Run, config: GraderConfig, working_folder: str, wait_s: float) -> Generator[Graded]:
    """What `grade_shards` gives for the whole run. Ray runs a task again if it loses its process or its node."""
    shards = run.shards
    per_task = -(-config.TASK_COMPLETIONS * len(shards) // run.manifest.completions)
    task = ray.remote(_grade).options(num_cpus=1, enable_task_events=False)
    shared_run = ray.put(run)
    running: deque[ray.ObjectRef] = deque()
    try:
        for start in range(0, len(shards), per_task):
            running.append(task.remote(shared_run, shards[start : start + per_task], config, working_folder))
            while len(running) > _TASKS_PER_CPU * max(_cpus(), 1):
                yield from _result(running[0], wait_s)
                running.popleft()
        while running:
            yield from _result(running[0], wait_s)
            running.popleft()
    finally:
        for call in running if ray.is_initialized() else ():
            ray.cancel(call, force=True)


def _grade(run: Run, shards: Sequence[int], config: GraderConfig, working_folder: str) -> list[Any] | str:
    """Plain tuples, which pickle much faster than named ones. Or a foreseen failure's message, with no traceback."""
    run.folder.root.expect_reachable()
    try:
        return [(tuple(grade), *rest) for grade, *rest in grade_shards(run, shards, config, working_folder)]
    except (UsageError, JobError) as error:
        return str(error)


def _result(call: ray.ObjectRef, wait_s: float) -> Iterator[Graded]:
    had_cpus_at = time.monotonic()
    while not ray.wait([call], timeout=1.0)[0]:
        raise_if_stopped()
        if _cpus() >= 1:
            had_cpus_at = time.monotonic()
        elif time.monotonic() > had_cpus_at + wait_s:
            raise JobError(f"After executor.wait_s={wait_s:g} seconds the cluster has no CPU to grade on. {_REMEDY}")
    try:
        result = ray.get(call)
    except ray.exceptions.RayError as error:
        result = str(error).strip().splitlines()[-1]
    if isinstance(result, str):
        raise JobError(f"A Ray worker cannot grade: {result.rstrip('.')}. {_REMEDY}")
    return (Graded(Grade(*grade), *rest) for grade, *rest in result)


def _cpus() -> float:
    return float(ray.cluster_resources().get("CPU", 0))
