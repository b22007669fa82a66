"""One job through a worker's shard routine under several schedules, which must all write the same Parquet bytes."""

from __future__ import annotations

import copy
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.gpu.random_model import RandomModel
from benchmarks.gpu.shapes import Scale
from pipeline.data.sample import Sample
from pipeline.data.store.folder import RunFolder
from pipeline.data.store.spool import Spool
from pipeline.engine.engine_config import EngineConfig
from pipeline.engine.kv.recurrent_states import MIN_SLOTS
from pipeline.engine.request import EngineStats
from pipeline.engine.speculation.drafter_config import DrafterConfig, SuffixConfig
from pipeline.generation.shard_routine import ShardRoutine
from pipeline.generation.task import JobSpec
from pipeline.model.model_config import ModelConfig
from reprise_kernels.gpu.device import Gpu

# Between two bfloat16 implementations. Against a wrong model the mean distance is about 1.
LOGPROB_TOLERANCE = 0.2
_SETTINGS: tuple[dict[str, Any], ...] = (
    {"temperature": 1},
    {"temperature": 0, "logprobs": 5},
    {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.2},
    {"top_p": 0.5, "min_p": 0.01, "presence_penalty": 0.5, "logit_bias": {"7": 5}},
)


def _samples(model: RandomModel, scale: Scale) -> list[Sample]:
    """The second half repeats the first, seeds too, so that a drafter has something to find."""
    random = np.random.default_rng(0)
    lengths = [scale.long_prompt, *random.integers(1, 2 * scale.prompt, scale.samples // 2 - 1)]
    texts = [" ".join(f"w{x}" for x in random.integers(2, model.architecture.vocabulary, size)) for size in lengths]
    rows = [(text, seed, _SETTINGS[seed % len(_SETTINGS)]) for seed, text in enumerate(texts)] * 2
    return [Sample(str(row), text=text, seed=seed, sampling=own) for row, (text, seed, own) in enumerate(rows)]


def run_job(
    model: RandomModel, gpu: Gpu, scale: Scale, engine: EngineConfig, drafter: DrafterConfig
) -> tuple[list[bytes], EngineStats]:
    samples = _samples(model, scale)
    sampling = {"n": 2, "max_tokens": min(scale.output, 32), "ignore_eos": True, "logprobs": 1}
    with tempfile.TemporaryDirectory() as root, Spool(pa.string()) as spool:
        folder = RunFolder.at(root)
        spool.append(samples, pa.array([sample.id for sample in samples]))
        spool.publish(folder, len(samples) // 2, range(2))
        loaded = model.engine(gpu, engine, drafter)
        routine = ShardRoutine(
            JobSpec(folder, 0, sampling, ModelConfig(), engine, drafter), loaded, model.tokenizer, "gpu"
        )
        try:
            errors = [stats.first_errors for stats in routine.run(range(2)) if stats.errors]
        finally:
            routine.close()
        if errors:
            raise RuntimeError(f"Rows failed: {errors}")
        return [part.read_bytes() for part in sorted(Path(root).glob("data/*.parquet"))], loaded.counters


def _distance_from_transformers(model: RandomModel, gpu: Gpu, part: bytes) -> float:
    peer, distances = model.in_transformers(), []
    for row in pq.read_table(pa.BufferReader(part)).to_pylist()[:8]:
        tokens = torch.tensor([model.tokenizer.encode(row["prompt"]) + row["token_ids"]], device=gpu.device)
        with torch.no_grad():
            logits = peer(tokens[:, :-1], logits_to_keep=len(row["token_ids"])).logits[0]
        expected = logits.float().log_softmax(1).cpu().numpy()[range(len(logits)), row["token_ids"]]
        distances += np.abs(expected - row["logprobs"]).tolist()
    return float(np.mean(distances))


def check_contract(gpu: Gpu, scale: Scale) -> list[str]:
    """Print each model's results, and return what failed."""
    failures = []
    for name, config in {"Dense": scale.config, **scale.other_models}.items():
        print(f"\n### {name}: {config['model_type']}\n")
        model = RandomModel(config, gpu.device, scale.context)
        failures += [f"{name}: {failure}" for failure in _check_model(model, gpu, scale)]
    return failures


def _check_model(model: RandomModel, gpu: Gpu, scale: Scale) -> list[str]:
    eager = copy.copy(gpu)
    eager.graphs = False
    # Room for the longest completion and little else, so that sequences are preempted.
    tight = (scale.long_prompt + 2 * scale.prompt + 64) * model.architecture.kv_bytes / 2**30
    if slot_bytes := model.architecture.cache_layout.slot_bytes:  # recurrent states take up to half of a budget
        tight += max(tight, MIN_SLOTS * slot_bytes / 2**30)
    schedules = {
        "one batch, graphs": (gpu, EngineConfig("cuda"), DrafterConfig()),
        "small chunks and cache, no graphs": (
            eager,
            EngineConfig("cuda", max_sequences=9, max_step_tokens=scale.prompt - 3, kv_cache_gb=tight),
            SuffixConfig(adaptive=False),
        ),
        "two sequences, drafts, graphs": (
            gpu,
            EngineConfig("cuda", max_sequences=2, max_step_tokens=2 * scale.prompt, prefix_cache=False),
            SuffixConfig(adaptive=False),
        ),
    }
    failures: list[str] = []
    first: list[bytes] = []
    accepted = 0
    for name, (device, engine, drafter) in schedules.items():
        parts, counters = run_job(model, device, scale, engine, drafter)
        first, accepted = first or parts, accepted + counters.accepted_tokens
        print(
            f"{name}: {'equal' if parts == first else 'DIFFERENT'}; {counters.steps} steps, "
            f"{counters.accepted_tokens} of {counters.draft_tokens} drafted tokens accepted, "
            f"{counters.preemptions} preemptions"
        )
        if parts != first:
            failures.append(f"the Parquet files differ under '{name}'")
    if not accepted:
        failures.append("no draft was accepted, so speculation went unchecked")
    distance = _distance_from_transformers(model, gpu, first[0])
    print(f"Mean distance of the log-probabilities from transformers': {distance:.4f}")
    if not distance < LOGPROB_TOLERANCE:
        failures.append(f"log-probabilities are {distance:.3f} from transformers'")
    return failures
