"""vLLM's offline engine, under vLLM's own interpreter. docs/peers.md gives the reason for each setting."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from ctypes.util import find_library
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.engines.runner import Answers, Task, serve

# vLLM reports its use to its makers, and finds its own address by aiming a socket at a public DNS server.
_PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_ENVIRONMENT = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}
_BEST = {
    "dtype": "float32",
    "max_model_len": 4096,
    "max_num_seqs": 80,
    "block_size": 32,
    "enable_chunked_prefill": False,
    "generation_config": "vllm",  # no filters from the checkpoint
}
_CACHE_TOKENS = 40_000  # every workload fits, so none is preempted
_DRAFTS = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 3, "prompt_lookup_max": 5}


def load(first: Task, options: dict[str, Any]) -> tuple[str, Callable[[Task], Callable[[], Answers]]]:
    """The options are arguments of `vllm.LLM`."""
    variables = {name: os.environ.get(name, value) for name, value in _ENVIRONMENT.items()}
    os.environ.update(variables | _PRIVATE)
    arguments = _BEST | {"kv_cache_memory_bytes": _CACHE_TOKENS * _token_bytes(first.folder)} | options
    if first.drafts is not None:  # each of the two would take minutes to compile
        arguments |= {"enforce_eager": True, "speculative_config": _DRAFTS if first.drafts else None}
    vllm = import_module("vllm")
    _mend_compile_cache()
    engine = vllm.LLM(first.folder, **arguments)

    def prepare(task: Task) -> Callable[[], Answers]:
        if not engine.reset_prefix_cache():
            raise RuntimeError("vLLM did not empty its prefix cache.")
        common = {"n": task.samples, "temperature": task.temperature, "max_tokens": task.max_tokens}
        common |= {"ignore_eos": task.ignore_eos}
        common |= {"logprobs": 0} if task.logprobs else {}
        prompts = [{"prompt_token_ids": prompt} for prompt in task.prompts]
        settings = [vllm.SamplingParams(seed=1 + row * task.samples, **common) for row in range(len(prompts))]
        group = max(task.in_flight // task.samples, 1)

        def generate() -> Answers:
            answers = []
            for at in range(0, len(prompts), group):
                answers += engine.generate(prompts[at : at + group], settings[at : at + group], use_tqdm=False)
            samples = [sample for answer in answers for sample in answer.outputs]
            outputs = [list(sample.token_ids) for sample in samples]
            return Answers(outputs, list(map(_logprobs, samples)) if task.logprobs else None)

        return generate

    preloaded = {"LD_PRELOAD": ":".join(Path(library).name for library in os.environ["LD_PRELOAD"].split(":"))}
    return " ".join([vllm.__version__, *(f"{k}={v}" for k, v in (arguments | variables | preloaded).items())]), prepare


def _logprobs(sample: Any) -> list[float]:
    return [listed[token].logprob for token, listed in zip(sample.token_ids, sample.logprobs, strict=True)]


def _mend_compile_cache() -> None:
    """0.32.0 calls a method that only its GPU back end's functions have, and on the error compiles again."""
    compiler = import_module("torch").compiler
    original = compiler.load_compiled_function

    def load_function(*arguments: Any, **keywords: Any) -> Any:
        loaded = original(*arguments, **keywords)
        if not hasattr(function := loaded._artifacts.compiled_fn, "finalize_loading"):
            function.finalize_loading = lambda config: None
        return loaded

    compiler.load_compiled_function = load_function


def _token_bytes(folder: str) -> int:
    """Of keys and values, in 32 bits."""
    config = import_module("transformers").AutoConfig.from_pretrained(folder)
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 8 * config.num_hidden_layers * config.num_key_value_heads * size


def _start_again_with_libraries() -> None:
    """The allocator and the OpenMP that vLLM asks for, from its environment's `lib` or else from the system."""
    found = [
        next(map(str, Path(sys.prefix, "lib").glob(f"lib{name}.so*")), None) or find_library(name)
        for name in ("tcmalloc_minimal", "iomp5")
    ]
    os.execve(sys.executable, sys.orig_argv, os.environ | {"LD_PRELOAD": ":".join(filter(None, found))})


if __name__ == "__main__":
    if "LD_PRELOAD" not in os.environ:
        _start_again_with_libraries()
    serve(load)
