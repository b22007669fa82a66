"""What the host costs a GPU, measured with a stand-in for it. `benchmarks.gpu.packing` has the back end's share.

The first table is the engine's own time to advance 256 sequences by one pass: all of a step but the decoder.
The second is how busy the whole shard routine keeps a device that takes 7 ms for a step.
"""

from __future__ import annotations

import tempfile
import time

import numpy as np
import pyarrow as pa

from benchmarks.measuring import open_model
from benchmarks.pretend_device import PretendDevice
from pipeline.cluster.process_settings import tune_worker_process
from pipeline.data.sample import Sample
from pipeline.data.store.folder import RunFolder
from pipeline.data.store.spool import Spool
from pipeline.engine.build import load_engine
from pipeline.engine.engine_config import EngineConfig
from pipeline.engine.request import Request
from pipeline.engine.sampling.params import SamplingParams
from pipeline.engine.speculation.drafter_config import DRAFTERS
from pipeline.generation.shard_routine import ShardRoutine
from pipeline.generation.task import JobSpec, ShardTask
from pipeline.model.model_config import ModelConfig

SEQUENCES, PROMPT, OUTPUT, REQUESTS = 256, 200, 200, 768
JOB_SHARDS, SHARD_ROWS, JOB_STEP_S = 8, 1024, 0.007


def max_tokens(random: np.random.Generator) -> int:
    return int(random.integers(OUTPUT // 2, 3 * OUTPUT // 2))


def time_passes(drafter: str) -> None:
    """The device takes as long as an 8B model's step might, so that the budget drafts as it would there."""
    checkpoint, tokenizer = open_model(ModelConfig().name)
    config = EngineConfig("cpu", max_sequences=SEQUENCES, max_step_tokens=8192, kv_cache_gb=3)
    engine, random = load_engine(checkpoint, tokenizer, config, DRAFTERS[drafter]()), np.random.default_rng(0)
    device = PretendDevice(random, REQUESTS, 2 * OUTPUT, lambda rows: 0.008 + 2e-5 * rows, spin=True)
    engine.decoder.submit = device.submit  # type: ignore[method-assign]
    for key in range(REQUESTS):
        params = SamplingParams(max_tokens=max_tokens(random))
        engine.submit(Request(key, random.integers(100, 40_000, PROMPT).tolist(), key, params))
    times = []
    while not engine.room:
        began = time.perf_counter() - device.waited_seconds
        engine.step()
        times.append(1000 * (time.perf_counter() - device.waited_seconds - began))
    steady, gain = times[20:], engine.counters.output_tokens / engine.counters.passes
    print(f"| {drafter} | {np.median(steady):.2f} | {np.mean(steady):.2f} | {gain:.2f} |")


def time_job(sequences: int, split_from: int, *, overlap: bool) -> None:
    """From chats in a run folder to Parquet, with the suffix drafter."""
    checkpoint, tokenizer = open_model(ModelConfig().name)
    config = EngineConfig(
        "cpu", max_sequences=sequences, max_step_tokens=8192, kv_cache_gb=6, overlap=overlap, split_from=split_from
    )
    drafting, random = DRAFTERS["suffix"](), np.random.default_rng(0)
    engine, rows = load_engine(checkpoint, tokenizer, config, drafting), JOB_SHARDS * SHARD_ROWS
    device = PretendDevice(random, rows, 2 * OUTPUT, lambda rows: JOB_STEP_S, spin=False)
    engine.decoder.submit = device.submit  # type: ignore[method-assign]
    questions = tokenizer.backend_tokenizer.decode_batch(random.integers(100, 40_000, (rows, PROMPT - 50)).tolist())
    samples = [
        Sample(str(row), turns=[[{"role": "user", "content": question}]], sampling={"max_tokens": max_tokens(random)})
        for row, question in enumerate(questions)
    ]
    with tempfile.TemporaryDirectory() as root, Spool(pa.string()) as spool:
        folder = RunFolder.at(root)
        spool.append(samples, pa.array([sample.id for sample in samples]))
        spool.publish(folder, SHARD_ROWS, range(JOB_SHARDS))
        routine = ShardRoutine(JobSpec(folder, 0, {}, ModelConfig(), config, drafting), engine, tokenizer, "host")
        tasks: list[ShardTask] = []
        while routine.busy or len(tasks) < JOB_SHARDS:
            if routine.demand and len(tasks) < JOB_SHARDS:  # as the driver hands them out
                tasks.append(ShardTask(len(tasks), len(tasks)))
                routine.assign(tasks)
            routine.step()
        routine.close()
    seconds = device.free_at - device.first_began
    busy, rate = device.busy_seconds / seconds, engine.counters.output_tokens / seconds
    schedule = "off" if not overlap else "half-batches" if sequences >= split_from else "whole batches"
    print(f"| {sequences} | {schedule} | {busy:.1%} | {rate:,.0f} |")


def main() -> None:
    print("| Drafter | Median, ms | Mean, ms | Tokens per step |\n|---|---|---|---|")
    for drafter in ("none", "suffix"):
        time_passes(drafter)
    tune_worker_process()
    print("\n| Sequences | Overlap | The device is busy | Tokens a second |\n|---|---|---|---|")
    for sequences in (SEQUENCES, 2 * SEQUENCES):
        time_job(sequences, 2, overlap=True)
        time_job(sequences, sequences + 1, overlap=True)
        time_job(sequences, 2, overlap=False)


if __name__ == "__main__":
    main()
