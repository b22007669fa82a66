"""OpenVINO GenAI's continuous batching, under OpenVINO's own interpreter."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.engines.runner import Outputs, Task, serve

_CACHE_GIB = 3  # every workload fits, so none is preempted
_STEP_TOKENS = 512


def load(first: Task, options: dict[str, Any]) -> tuple[str, Callable[[Task], Callable[[], Outputs]]]:
    """`models` is the folder of exported models. The other options are OpenVINO's properties, in lower case.

    The process serves one task, since its prefix cache cannot be emptied.
    """
    if find_spec("openvino_telemetry"):
        raise SystemExit("Uninstall openvino-telemetry, which reports to Intel when OpenVINO is imported.")
    models = options.pop("models")
    folder = Path(models or "", Path(first.model).name)
    if not models or not folder.is_dir():
        raise SystemExit(f"Set --openvino-dir to a folder that holds the export {folder.name}.")
    openvino, genai = import_module("openvino"), import_module("openvino_genai")
    scheduler = genai.SchedulerConfig()
    scheduler.max_num_seqs, scheduler.max_num_batched_tokens = first.in_flight, _STEP_TOKENS
    scheduler.cache_size, scheduler.enable_prefix_caching = _CACHE_GIB, True
    properties = {"INFERENCE_NUM_THREADS": first.threads} | {name.upper(): value for name, value in options.items()}
    engine = genai.ContinuousBatchingPipeline(str(folder), scheduler, "CPU", properties)
    ends = {engine.get_tokenizer().get_eos_token_id()}

    def generate(task: Task) -> Outputs:
        prompts = [prompt for prompt in task.prompts for _ in range(task.samples)]
        common = {"do_sample": True, "temperature": task.temperature, "max_new_tokens": task.max_tokens}
        outputs: Outputs = []
        for at in range(0, len(prompts), task.in_flight):
            rows = range(at, min(at + task.in_flight, len(prompts)))
            tokens = [openvino.Tensor(np.array([prompts[row]])) for row in rows]
            settings = [genai.GenerationConfig(rng_seed=1 + row, stop_token_ids=ends, **common) for row in rows]
            outputs += [list(answer.m_generation_ids[0]) for answer in engine.generate(tokens, settings)]
        return outputs

    setting = " ".join([genai.__version__, *(f"{name}={value}" for name, value in properties.items())])
    return setting, lambda task: lambda: generate(task)


if __name__ == "__main__":
    serve(load)
