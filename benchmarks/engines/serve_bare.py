"""Reprise's engine alone, on a job's defaults and with a job's seeds: no Ray, MLflow or Parquet."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from benchmarks.engines.reprise_job import QUANTIZE
from benchmarks.engines.runner import Answers, Task, serve
from pipeline.data.seeds import completion_seed
from pipeline.engine.build import load_engine
from pipeline.engine.engine_config import EngineConfig
from pipeline.engine.request import Request
from pipeline.engine.sampling.params import SamplingParams
from pipeline.engine.speculation.drafter_config import SuffixConfig
from pipeline.model.checkpoint import resolve
from pipeline.model.model_config import ModelConfig
from pipeline.model.tokenizer import load_tokenizer


def job_seed(row: int, child: int) -> int:
    """The seed that a job with `seed=0` gives the first turn of a row that has no id."""
    return completion_seed(0, str(row), None, child, 0)


def load(first: Task, options: dict[str, Any]) -> tuple[str, Callable[[Task], Callable[[], Answers]]]:
    """The options are `engine` keys. The process serves one task, since its caches cannot be emptied."""
    checkpoint = resolve(ModelConfig(first.folder, quantize=QUANTIZE[first.bits]))
    config = replace(EngineConfig(max_sequences=first.in_flight), **options)
    engine = load_engine(checkpoint, load_tokenizer(checkpoint.folder), config, SuffixConfig())

    def generate(task: Task) -> Answers:
        params = SamplingParams(temperature=task.temperature, max_tokens=task.max_tokens, ignore_eos=task.ignore_eos)
        for row, prompt in enumerate(task.prompts):
            for child in range(task.samples):
                engine.submit(Request((row, child), prompt, job_seed(row, child), params))
        done = []
        while not engine.idle:
            done += engine.step()
        done.sort(key=lambda one: cast(tuple[int, int], one.key))
        return Answers([completion.token_ids for completion in done])

    return engine.description, lambda task: lambda: generate(task)


if __name__ == "__main__":
    serve(load)
