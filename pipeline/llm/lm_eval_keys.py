"""From lm-eval's `--model_args`, `--batch_size` and `--device` to an LLM's keys."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from pipeline.errors import UsageError, require

log = logging.getLogger(__name__)

_KEYS_BY_ARGUMENT = {  # the names that lm-eval's other back ends have
    "revision": "model.revision",
    "dtype": "model.dtype",
    "peft": "model.adapter",
    "max_length": "model.max_context",
    "chat_template_args": "model.template_args",
    "enable_thinking": "model.template_args.enable_thinking",
}
_GROUPS = ("model", "engine", "drafter", "sampling")
_TAKE_THE_WORD_NONE = ("drafter", "model.quantize")  # which lm-eval reads as None
_DEVICES = {"cpu": "cpu", "cuda": "cuda", "auto": "auto", "cuda:0": "auto"}  # the last is lm-eval's default anywhere


def llm_keys(model_args: Mapping[str, Any]) -> dict[str, Any]:
    """A key of our own, such as `engine.max_sequences`, holds over the argument that stands for it."""
    arguments = dict(model_args)
    arguments.pop("trust_remote_code", None)  # lm-eval's flag for datasets adds it; no checkpoint's code is ever run
    device = arguments.pop("device", "auto")
    require(device in _DEVICES, "--device", device, "cpu or cuda; CUDA_VISIBLE_DEVICES chooses among GPUs")
    max_sequences = _max_sequences(arguments.pop("batch_size", "auto"), arguments.pop("max_batch_size", None))
    keys: dict[str, Any] = {"engine.device": _DEVICES[device], "engine.max_sequences": max_sequences}
    keys |= {key: arguments.pop(name) for name, key in _KEYS_BY_ARGUMENT.items() if name in arguments}
    for key, value in arguments.items():
        if key.partition(".")[0] not in _GROUPS:
            raise UsageError(
                f"The back end reprise has no argument {key}. It takes pretrained, seed, max_gen_toks, add_bos_token, "
                f"prefix_token_id, think_end_token, {', '.join(_KEYS_BY_ARGUMENT)}, and the keys of "
                f"{', '.join(_GROUPS)}."
            )
        keys[key] = "none" if value is None and key in _TAKE_THE_WORD_NONE else value
    if keys["engine.max_sequences"] == 1:
        log.warning("The batch size is 1, lm-eval's default. --batch_size auto is faster, and gives the same bits.")
    return keys


def _max_sequences(batch_size: int | str, max_batch_size: int | None) -> int | None:
    if str(batch_size).startswith("auto"):
        return max_batch_size
    require(str(batch_size).isdecimal(), "--batch_size", batch_size, "a number or auto")
    return int(batch_size)
