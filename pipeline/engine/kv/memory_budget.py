"""How much memory a worker's caches get, and what to say when a model does not fit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pipeline.engine.kv.block_manager import CacheShape
from pipeline.engine.kv.recurrent_states import MIN_SLOTS
from pipeline.errors import UsageError
from pipeline.model.architecture import Architecture
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.layers.parameters import Shape
from pipeline.model.weights import Weights
from reprise_kernels.interface import Kernels

_GIB = 2**30
_SLOTS_PER_SEQUENCE = 3  # its own, and snapshots at the ends of its prompt and of its output
_CHECKS_WHILE_LOADING = 64
_HEAD_STATE_COPIES = 3  # as they are read, side by side, and without the rejected rows


def check_model_fits(checkpoint: Checkpoint, kernels: Kernels, device: str) -> None:
    """Before any weights are loaded."""
    model, free = checkpoint.architecture, max(kernels.cache_budget(0), 0)
    weights = checkpoint.weight_bytes
    if model.draft_head:
        matrices = {name: shape for name, shape in model.draft_head.shapes().items() if len(shape) > 1}
        weights += sum(checkpoint.bytes_of(name, shape) for name, shape in matrices.items())
    state = _least_cache_bytes([model], kernels) + _draft_input_bytes([model], kernels)
    if (short := weights + state - free) > 0:
        raise UsageError(
            f"{checkpoint.name} needs {_gib(weights)} for its weights and at least {_gib(state)} for its "
            f"cache, and the {device} device has {_gib(free)} free: {_gib(short)} too little. "
            f"Choose a smaller model{_or_rounding(checkpoint)}, or a device with more memory."
        )


def checking_room(weights: Weights, checkpoint: Checkpoint, kernels: Kernels) -> Weights:
    """The same weights, which stop loading once the rest of them no longer fits in a CPU's memory.

    Workers that start together each find all of it free, and the system kills a process that takes too much.
    """
    total, seen = checkpoint.weight_bytes, set()
    left = next_check = total

    def read(name: str, shape: Shape) -> Any:
        nonlocal left, next_check
        if name not in seen and len(shape) > 1:
            if left < next_check:
                next_check = left - total // _CHECKS_WHILE_LOADING
                if (short := left - kernels.cache_budget(0)) > 0:
                    raise UsageError(
                        f"{checkpoint.name} needs {_gib(total)} for its weights, and memory was taken while they "
                        f"loaded: {_gib(short)} too little is left for the last {_gib(left)}. Each worker holds "
                        "its own copy, so run fewer on this machine, or choose a smaller model"
                        f"{_or_rounding(checkpoint)}."
                    )
            seen.add(name)
            left -= checkpoint.bytes_of(name, shape)
        return weights(name, shape)

    return read


def _or_rounding(checkpoint: Checkpoint) -> str:
    return "" if checkpoint.exact or checkpoint.quantized else " or model.quantize=int8"


def cache_shapes(
    models: Sequence[Architecture], kernels: Kernels, kv_cache_gb: float | None, share: float
) -> list[CacheShape]:
    """For the target and any draft model, once both are loaded. They get room for as many tokens and sequences.

    The default follows the weights' size in 16 bits, since a quantised model's sequences need as much.
    Recurrent states take up to half of the budget, and KV blocks the rest.
    """
    limits, size = kernels.limits, kernels.block_size
    draft_inputs = _draft_input_bytes(models, kernels)
    free = max(kernels.cache_budget(0) - draft_inputs, 0)
    if kv_cache_gb is None:
        budget = min(kernels.cache_budget(models[0].weight_bytes), free) * share  # the two readings may differ
    else:
        budget = kv_cache_gb * _GIB
    _check_budget(budget, _least_cache_bytes(models, kernels), free)

    slots, slot_bytes = 0, sum(model.cache_layout.slot_bytes for model in models)
    block_bytes = size * sum(model.kv_bytes for model in models)  # one block in every group
    if slot_bytes:
        room = min(budget / 2, budget - block_bytes)
        slots = max(min(int(room // slot_bytes), _SLOTS_PER_SEQUENCE * limits.sequences), MIN_SLOTS)
    full_batch_blocks = limits.sequences * (limits.context // size + 2)
    # At most as much again for the prefix cache.
    blocks = min((budget - slots * slot_bytes) / block_bytes, 2 * full_batch_blocks)
    return [
        CacheShape(
            blocks=int(blocks * len(layout.groups)),
            block_size=size,
            windows=layout.windows,
            slots=slots if layout.slot_bytes else 0,
            step_tokens=limits.tokens,
        )
        for layout in (model.cache_layout for model in models)
    ]


def _check_budget(budget: float, least: int, free: int) -> None:
    if budget > free:
        problem = f"that is {_gib(budget - free)} more than the {_gib(free)} free beside the model"
    elif budget < least:
        problem = f"that is {_gib(least - budget)} less than the {_gib(least)} which one short sequence takes"
        problem += f", and {_gib(free)} is free beside the model"
    else:
        return
    raise UsageError(f"The KV cache cannot be {_gib(budget)}: {problem}. Change engine.kv_cache_gb, or the model.")


def _least_cache_bytes(models: Sequence[Architecture], kernels: Kernels) -> int:
    return sum(kernels.block_size * model.kv_bytes + MIN_SLOTS * model.cache_layout.slot_bytes for model in models)


def _draft_input_bytes(models: Sequence[Architecture], kernels: Kernels) -> int:
    """What recurrent layers keep of drafts, and a draft head's inputs. They are no part of the cache's budget."""
    recurrent = kernels.limits.kept_rows * sum(model.cache_layout.output_bytes for model in models)
    return recurrent + _head_step_bytes(models[0], kernels)


def _head_step_bytes(model: Architecture, kernels: Kernels) -> int:
    """The float32 tensors that a draft head makes in a full step: the target's states, and a row of logits each."""
    if not model.draft_head:
        return 0
    states = kernels.limits.tokens * max(len(model.draft_head.aux_layers), 1) * model.width
    logits = kernels.limits.sequences * model.vocabulary
    return 4 * (_HEAD_STATE_COPIES * states + logits)


def _gib(size: float) -> str:
    return f"{size / _GIB:,.1f} GiB" if size >= _GIB else f"{size / _GIB:.3g} GiB"
