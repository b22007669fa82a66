"""OpenVINO GenAI's continuous batching, under OpenVINO's own interpreter."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.engines.runner import Answers, Task, gguf_name, serve

_CACHE_GIB = 3  # every workload fits, so none is preempted
_STEP_TOKENS = 512


def _find(task: Task, options: dict[str, Any]) -> Path:
    """`models` is the folder of exported models, and with `gguf` llama.cpp's file is taken from `gguf_dir`."""
    exports, files = options.pop("models"), options.pop("gguf_dir")
    if options.pop("gguf", False):
        folder, option, name = files, "--gguf-dir", gguf_name(task)
    else:
        folder, option, name = exports, "--openvino-dir", Path(task.model).name + ("-int8" if task.bits == 8 else "")
    if not folder or not Path(folder, name).exists():
        raise SystemExit(f"Set {option} to a folder that holds {name}.")
    return Path(folder, name)


def load(first: Task, options: dict[str, Any]) -> tuple[str, Callable[[Task], Callable[[], Answers]]]:
    """The options that `_find` leaves are OpenVINO's properties, in lower case.

    The process serves one task, since its prefix cache cannot be emptied.
    """
    if find_spec("openvino_telemetry"):
        raise SystemExit("Uninstall openvino-telemetry, which reports to Intel when OpenVINO is imported.")
    weights = _find(first, options)
    openvino, genai = import_module("openvino"), import_module("openvino_genai")
    scheduler = genai.SchedulerConfig()
    scheduler.max_num_seqs, scheduler.max_num_batched_tokens = first.in_flight, _STEP_TOKENS
    scheduler.cache_size, scheduler.enable_prefix_caching = _CACHE_GIB, True
    properties = {"INFERENCE_NUM_THREADS": first.threads} | {name.upper(): value for name, value in options.items()}
    engine = genai.ContinuousBatchingPipeline(str(weights), scheduler, "CPU", properties)
    ends = {engine.get_tokenizer().get_eos_token_id()}

    def generate(task: Task) -> Answers:
        prompts = [prompt for prompt in task.prompts for _ in range(task.samples)]
        stops = set() if task.ignore_eos else ends
        common = {"do_sample": True, "temperature": task.temperature, "max_new_tokens": task.max_tokens}
        common |= {"ignore_eos": task.ignore_eos}
        requests = []
        for at in range(0, len(prompts), task.in_flight):
            for row in range(at, min(at + task.in_flight, len(prompts))):
                settings = genai.GenerationConfig(rng_seed=1 + row, stop_token_ids=stops, **common)
                requests.append(engine.add_request(row, openvino.Tensor(np.array([prompts[row]])), settings))
            while engine.has_non_finished_requests():
                engine.step()
        samples = [request.read_all()[0] for request in requests]
        logprobs = [list(sample.generated_log_probs) for sample in samples] if task.logprobs else None
        return Answers([list(sample.generated_ids) for sample in samples], logprobs)

    setting = " ".join([genai.__version__, weights.name, *(f"{name}={value}" for name, value in properties.items())])
    return setting, lambda task: lambda: generate(task)


if __name__ == "__main__":
    serve(load)
