"""vLLM's offline engine, under vLLM's own interpreter. docs/peers.md gives the reason for each setting."""

from __future__ import annotations

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

from benchmarks.engines.protocol import Outputs, Task, serve

# vLLM reports its use to its makers, and finds its own address by aiming a socket at a public DNS server.
_PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_ENVIRONMENT = {"VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}
_BEST = {
    "dtype": "float32",
    "max_model_len": 4096,
    "max_num_seqs": 80,
    "kv_cache_memory_bytes": 4 << 30,
    "enable_chunked_prefill": False,
    "generation_config": "vllm",  # no filters from the checkpoint
}
_DRAFTS = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 3, "prompt_lookup_max": 5}


def load(first: Task, options: dict[str, Any]) -> tuple[str, Callable[[Task], Callable[[], Outputs]]]:
    """The options are arguments of `vllm.LLM`."""
    variables = {name: os.environ.get(name, value) for name, value in _ENVIRONMENT.items()}
    arguments = _BEST | options
    if first.drafts:
        arguments["speculative_config"] = _DRAFTS
    os.environ.update(variables | _PRIVATE)
    vllm = import_module("vllm")
    engine = vllm.LLM(first.folder, **arguments)

    def prepare(task: Task) -> Callable[[], Outputs]:
        if not engine.reset_prefix_cache():
            raise RuntimeError("vLLM did not empty its prefix cache.")
        common = {"n": task.samples, "temperature": task.temperature, "max_tokens": task.max_tokens}
        prompts = [{"prompt_token_ids": prompt} for prompt in task.prompts]
        settings = [vllm.SamplingParams(seed=1 + row * task.samples, **common) for row in range(len(prompts))]
        group = max(task.in_flight // task.samples, 1)

        def generate() -> Outputs:
            answers = []
            for at in range(0, len(prompts), group):
                answers += engine.generate(prompts[at : at + group], settings[at : at + group], use_tqdm=False)
            return [list(sample.token_ids) for answer in answers for sample in answer.outputs]

        return generate

    return " ".join([vllm.__version__, *(f"{k}={v}" for k, v in (arguments | variables).items())]), prepare


if __name__ == "__main__":
    serve(load)
