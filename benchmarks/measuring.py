"""Carries out one step of the benchmark, and adds what it finds to the results."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Mapping
from functools import cache
from typing import Any

from benchmarks.engines.reprise_job import QUANTIZE, Reprise
from benchmarks.engines.runner import Failed, Missing, Outputs, Runner, Task, Timed
from benchmarks.results import Distance, Problem, Results, Run, Stability
from benchmarks.roofline import need
from benchmarks.schedule import Step
from benchmarks.workloads import WORKLOADS, Workload
from pipeline.model.checkpoint import Checkpoint, resolve
from pipeline.model.model_config import ModelConfig
from pipeline.model.tokenizer import load_tokenizer

_STABILITY = Workload(stride=5, samples=1, in_flight=16, max_tokens=64)
_DISTANCE = Workload(stride=2, samples=1, in_flight=40, max_tokens=128)
_FIRST_TOKEN = ("dataset.limit=1", "dataset.turns=1", "sampling.max_tokens=1")


@cache
def open_model(name: str, quantize: str = "none") -> tuple[Checkpoint, Any]:
    checkpoint = resolve(ModelConfig(name, quantize=quantize), "model")
    return checkpoint, load_tokenizer(checkpoint.folder)


def measure(step: Step, runners: Mapping[str, Runner], results: Results) -> str:
    """A line for the log. An engine that is missing or fails leaves a problem in the results, and raises nothing."""
    runner = runners[step.engine]
    try:
        if step.case.workload in WORKLOADS:
            return _throughput(step, runner, results)
        if step.case.workload == "stability":
            return _stability(step, runner, results)
        if step.case.workload == "distance":
            return _distance(step, runner, results)
        assert isinstance(runner, Reprise)
        model = [f"model.name={step.case.model}", f"model.quantize={QUANTIZE[results.bits]}"]
        if step.case.workload == "first-token":
            job = runner.job([*model, *_FIRST_TOKEN])
            results.first_token_s.append(job.ended - job.launched)
            return f"{results.first_token_s[-1]:.1f} s"
        limit = [
            f"dataset.limit={max(80 // results.shrink, 1)}",
            f"sampling.max_tokens={max(1024 // results.shrink, 1)}",
        ]
        job = runner.job([*model, *(limit if results.shrink > 1 else ())])
        results.main_job_memory = job.watch.peak
        return f"{job.watch.peak / 1e9:.2f} GB, {job.summary['tokens_per_s']:.1f} tokens a second"
    except (Missing, Failed, OSError) as error:
        kind = "missing" if isinstance(error, Missing) else "failed"
        results.problems.append(Problem(*step.case, step.engine, kind, str(error)))
        return f"{kind}: {error}"


def _task(workload: Workload, model: str, results: Results) -> Task:
    return task_of(workload.shrunk(results.shrink), model, results.threads)._replace(bits=results.bits)


def task_of(workload: Workload, model: str, threads: int) -> Task:
    checkpoint, tokenizer = open_model(model)
    chats, prompts = workload.chats(tokenizer), workload.prompts(tokenizer)[:: workload.samples]
    folder = str(checkpoint.folder)
    return Task(
        model, folder, chats, prompts, workload.samples, workload.in_flight, threads=threads, **workload.sampling()
    )


def _checked(runner: Runner, task: Task) -> Timed:
    timed, wanted = runner.run(task), len(task.prompts) * task.samples
    lengths, least = [len(output) for output in timed.outputs], task.max_tokens if task.ignore_eos else 1
    if len(lengths) != wanted or not all(least <= length <= task.max_tokens for length in lengths):
        raise Failed(f"It was asked for {wanted} outputs of {least} to {task.max_tokens} tokens, and gave {lengths}.")
    return timed


def _throughput(step: Step, runner: Runner, results: Results) -> str:
    workload = WORKLOADS[step.case.workload]
    task, began = _task(workload, step.case.model, results), time.time()
    timed = _checked(runner, task)
    prompts = [prompt for prompt in task.prompts for _ in range(task.samples)]
    lengths = [len(output) for output in timed.outputs]
    needed = need(open_model(task.model)[0].architecture, prompts, lengths, task.in_flight)
    run = Run(
        *step.case,
        engine=step.engine,
        tokens=workload.counted_tokens(sum(map(len, prompts)), sum(lengths)),
        seconds=timed.seconds,
        flops=needed.flops,
        traffic=needed.traffic,
        memory=timed.memory,
        aside=timed.aside,
        digest=hashlib.sha256(json.dumps(timed.outputs).encode()).hexdigest()[:16],
        setting=timed.setting,
        began=began,
        took=time.time() - began,
    )
    results.runs.append(run)
    return f"{run.tokens:,} tokens in {run.seconds:.1f} s, {run.rate:.1f} a second"


def _distance(step: Step, runner: Runner, results: Results) -> str:
    from benchmarks.accuracy import float32_scorer, sampled_distance  # it imports transformers

    task = _task(_DISTANCE, step.case.model, results)._replace(temperature=1.0, logprobs=True)
    timed = _checked(runner, task)
    assert timed.logprobs
    divergence = sampled_distance(float32_scorer(task.folder), task.prompts, timed.outputs, timed.logprobs)
    results.distances.append(Distance(task.model, step.engine, sum(map(len, timed.outputs)), divergence))
    return f"a mean KL divergence of {divergence:.2g} from float32"


def _stability(step: Step, runner: Runner, results: Results) -> str:
    task = _task(_STABILITY, step.case.model, results)
    large, small = len(task.prompts), max(len(task.prompts) // 4, 1)
    task = task._replace(in_flight=large, drafts=False)
    plain = _checked(runner, task).outputs

    def kept(outputs: Outputs) -> int:
        return sum(one == other for one, other in zip(plain, outputs, strict=True))

    batches = kept(_checked(runner, task._replace(in_flight=small)).outputs)
    offered = not step.engine.startswith("transformers")  # it speculates only for a batch of one
    drafts = kept(_checked(runner, task._replace(drafts=True)).outputs) if offered else None
    results.stability.append(
        Stability(task.model, step.engine, large, task.max_tokens, [large, small], batches, drafts)
    )
    return f"of {large} outputs, {batches} kept across batch sizes and {drafts} across speculation"
