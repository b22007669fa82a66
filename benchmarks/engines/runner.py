"""What the benchmark asks of an engine. Peers' interpreters import this, so it needs the standard library only."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

Outputs = list[list[int]]  # the token ids of each sample, end token included, in the order of prompts and samples


class Task(NamedTuple):
    model: str  # a hub id or a folder
    folder: str  # where its files are
    chats: list[list[dict[str, str]]]
    prompts: list[list[int]]  # one for each chat
    samples: int
    in_flight: int
    max_tokens: int
    temperature: float
    threads: int
    drafts: bool | None = None  # speculate or not; None: whichever is the engine's best setting
    bits: int = 16  # of the weights
    logprobs: bool = False  # give each sampled token's
    ignore_eos: bool = False


class Answers(NamedTuple):
    outputs: Outputs
    logprobs: list[list[float]] | None = None  # if the task asks for them


class Timed(NamedTuple):
    """The clock covers prefill and decoding, and leaves out loading and a short warm-up."""

    outputs: Outputs
    seconds: float
    memory: int  # the peak of all the engine's processes, in bytes
    setting: str  # the engine's version and options
    aside: float | None = None  # CPU seconds that its processes took meanwhile, other than the one that generates
    logprobs: list[list[float]] | None = None


class Missing(Exception):
    """The engine is not installed, or the benchmark has not been told where."""


class Failed(Exception):
    """The engine is there, but did not do the task."""


class Runner(Protocol):
    def run(self, task: Task) -> Timed:
        """Nothing is cached from earlier tasks, and nothing of the engine takes CPU time afterwards."""

    def close(self) -> None: ...


def warm_up(task: Task) -> Task:
    """A few tokens for prompts that share no prefix with the task's."""
    prompts = [prompt[::-1][:8] for prompt in task.prompts[:2]]
    return task._replace(prompts=prompts, samples=1, max_tokens=4)


def gguf_name(task: Task) -> str:
    return f"{Path(task.model).name}{'-Q8_0' if task.bits == 8 else ''}.gguf"


def last_lines(log: str, count: int = 15) -> str:
    return "\n".join(log.strip().splitlines()[-count:])


def serve(load: Callable[[Task, dict[str, Any]], tuple[str, Callable[[Task], Callable[[], Answers]]]]) -> None:
    """The main function of an engine's process: a task on each line of stdin, and its answer on a line of a pipe.

    `load` gets the first task and the user's options. It gives a description of the setting, and a function that
    empties the engine's caches and returns the call to time.
    """
    options = {name: value for name, value in json.loads(sys.argv[2]).items() if not name.isupper()}
    os.set_inheritable(int(sys.argv[1]), False)  # or the engine's own children would keep it open after a crash
    with open(int(sys.argv[1]), "w") as answers:
        setting, prepare = "", None
        for line in sys.stdin:
            task = Task(*json.loads(line))
            if prepare is None:
                setting, prepare = load(task, options)
            prepare(warm_up(task))()
            generate = prepare(task)
            began = time.perf_counter()
            generated = generate()
            print(json.dumps([*generated, time.perf_counter() - began, setting]), file=answers, flush=True)
