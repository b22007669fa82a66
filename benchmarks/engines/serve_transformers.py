"""transformers' `generate`, on padded batches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers

from benchmarks.engines.runner import Answers, Outputs, Task, serve

_BEST = {"dtype": "float32", "batch": 40}


def load(first: Task, options: dict[str, Any]) -> tuple[str, Callable[[Task], Callable[[], Answers]]]:
    """The options are `dtype`, `batch` (the most sequences in one), and any argument of `generate`."""
    chosen: dict[str, Any] = _BEST | options
    arguments = {name: value for name, value in chosen.items() if name not in _BEST}
    torch.set_num_threads(first.threads)
    model = transformers.AutoModelForCausalLM.from_pretrained(first.folder, dtype=getattr(torch, chosen["dtype"]))
    ends = torch.tensor(model.generation_config.eos_token_id).flatten().tolist()
    model.generation_config = transformers.GenerationConfig(  # no filters from the checkpoint
        do_sample=True, top_k=0, eos_token_id=ends, pad_token_id=ends[0]
    )

    def complete(task: Task, prompts: list[list[int]], seed: int) -> Outputs:
        width = max(map(len, prompts))
        tokens = torch.tensor([[ends[0]] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.arange(width) >= torch.tensor([[width - len(prompt)] for prompt in prompts])
        torch.manual_seed(seed)  # there is no seed for a single request
        rows = model.generate(
            tokens,
            attention_mask=mask.long(),
            max_new_tokens=task.max_tokens,
            min_new_tokens=task.max_tokens if task.ignore_eos else 0,
            temperature=task.temperature,
            **arguments,
        )[:, width:].tolist()
        return [row[: next((at + 1 for at, token in enumerate(row) if token in ends), len(row))] for row in rows]

    def generate(task: Task) -> Answers:
        prompts = [prompt for prompt in task.prompts for _ in range(task.samples)]
        order = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))  # for the least padding
        size, outputs = min(task.in_flight, chosen["batch"]), dict[int, list[int]]()
        for at in range(0, len(order), size):
            rows = order[at : at + size]
            outputs.update(zip(rows, complete(task, [prompts[row] for row in rows], rows[0]), strict=True))
        return Answers([outputs[row] for row in range(len(prompts))])

    setting = " ".join([transformers.__version__, *(f"{name}={value}" for name, value in chosen.items())])
    return setting, lambda task: lambda: generate(task)


if __name__ == "__main__":
    serve(load)
