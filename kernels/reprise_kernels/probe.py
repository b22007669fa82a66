"""A worker's proof of its numerics: the hashes of small passes through the kinds of kernel that its model runs."""

from __future__ import annotations

import hashlib
from collections.abc import Callable

import numpy as np
import torch

from reprise_kernels.interface import (
    EXACT,
    Buffer,
    DeltaHeads,
    DeltaWeights,
    Dtype,
    ExpertWeights,
    Heads,
    Kernels,
    KVGroup,
    Limits,
    Mixture,
    Rows,
)
from reprise_kernels.steps import Piece, plain_step

_LONG_CONTEXT = 512
LIMITS = Limits(tokens=24, outputs=24, sequences=1, context=_LONG_CONTEXT + 1)
_FEW_TOKENS = 5
Probe = Callable[[Kernels, Dtype], str]  # on a device that was opened with `LIMITS`


class _Inputs:
    """Numbers that are the same on every machine."""

    def __init__(self, dtype: Dtype) -> None:
        self._bits, self._dtype = np.random.PCG64(0), getattr(torch, dtype)

    def values(self, *shape: int) -> torch.Tensor:
        return torch.from_numpy((self._bits.random_raw(shape) % 2039).astype(np.float32) - 1019) / 4096

    def weights(self, *shape: int) -> torch.Tensor:
        return self.values(*shape).to(self._dtype)


def dense(kernels: Kernels, dtype: Dtype) -> str:
    """Products, norms, attention and the sampler, which every model runs."""
    inputs = _Inputs(dtype)
    values, weights = inputs.values, inputs.weights
    width, heads, vocabulary, tokens = 128, Heads(2, 1, 64), 200, LIMITS.tokens
    embedding, projection = kernels.matrix([weights(vocabulary, width)]), kernels.matrix([weights(2 * width, width)])
    mlp = kernels.gated_matrix(weights(width, width), weights(width, width))
    norm, rotary = kernels.table(values(width) + 1), kernels.table(4 * values(LIMITS.context, 2, 32))
    blocks = -(-tokens // kernels.block_size)
    cache = kernels.cache([KVGroup(1, heads)], blocks)
    residual = kernels.buffer(Rows.TOKENS, width, float32=True)
    x, y, qkv = (kernels.buffer(Rows.TOKENS, size) for size in (width, width, 2 * width))
    last, logits = kernels.buffer(Rows.OUTPUTS, width), kernels.buffer(Rows.OUTPUTS, vocabulary, float32=True)

    def forward() -> None:
        kernels.embed(embedding, 1.0, residual)
        kernels.add_norm(residual, None, None, norm, 1e-5, x)
        kernels.linear(x, projection, qkv)
        kernels.rotate_store(qkv, cache, 0, rotary, None, 1e-5)
        kernels.attend(qkv, cache, 0, 0.125, 0, x)
        kernels.gated(x, mlp, "silu", y)
        kernels.add_norm(residual, y, None, norm, 1e-5, x)
        kernels.take(x, last)
        kernels.linear(last, embedding, logits)
        kernels.sample(logits)

    pieces = [Piece(range(0, 7 * tokens, 7), range(blocks))]
    # The known hashes are stored in run folders, so their probes cannot grow.
    if kernels.numerics != "cpu-1":
        # On a GPU this second step is replayed as a graph, and its attention is split into segments and merged.
        # Its context is the first block, over and over.
        table = [0] * (_LONG_CONTEXT // kernels.block_size) + [1]
        pieces.append(Piece([3], table, _LONG_CONTEXT))
    digest = hashlib.sha256()
    for piece in pieces:
        step = plain_step([piece], temperature=1.5, seeds=2**62 + 1, indices=range(len(piece.tokens)), logprobs=0)
        output = kernels.run(step, forward)
        digest.update(output.tokens.tobytes() + output.logprobs.tobytes())
    return digest.hexdigest()[:16]


def experts(kernels: Kernels, dtype: Dtype) -> str:
    inputs, mixture = _Inputs(dtype), Mixture(experts=4, top_k=2, width=64, inner=64, activation="silu", normalise=True)
    weights = [
        ExpertWeights(inputs.weights(64, 64), inputs.weights(64, 64), inputs.weights(64, 64))
        for _ in range(mixture.experts)
    ]
    layer = kernels.experts(mixture, weights)
    x, out = kernels.buffer(Rows.TOKENS, mixture.width), kernels.buffer(Rows.TOKENS, mixture.width)
    logits = kernels.buffer(Rows.TOKENS, mixture.experts, float32=True)
    kernels.write(x, 4 * inputs.values(_FEW_TOKENS, mixture.width))
    kernels.write(logits, 4 * inputs.values(_FEW_TOKENS, mixture.experts))
    return _hash_after(kernels, lambda: kernels.mix_experts(x, logits, layer, None, out), out)


def delta_net(kernels: Kernels, dtype: Dtype) -> str:
    values, heads = _Inputs(dtype).values, DeltaHeads(key=1, value=2, key_size=32, value_size=32, taps=4)
    weights = DeltaWeights(
        convolution=4 * values(heads.taps, heads.channels),
        log_rates=values(heads.value),
        step_biases=values(heads.value),
        norm=values(heads.value_size) + 1,
    )
    recurrence, states = kernels.recurrence(heads, weights), kernels.recurrent_states(1, heads)
    width = heads.value * heads.value_size
    x, out = kernels.buffer(Rows.TOKENS, heads.inputs + width), kernels.buffer(Rows.TOKENS, width)
    kernels.write(x, 4 * values(_FEW_TOKENS, heads.inputs + width))
    return _hash_after(kernels, lambda: kernels.delta_net(x, recurrence, states, 1e-5, out), out)


def _hash_after(kernels: Kernels, forward: Callable[[], None], out: Buffer) -> str:
    kernels.run(plain_step([Piece([0] * _FEW_TOKENS)], []), forward)
    return hashlib.sha256(kernels.read(out).cpu().numpy().tobytes()).hexdigest()[:16]


# What each probe must give under the numerics that are the same on all their hardware.
KNOWN: dict[tuple[Probe, str, Dtype], str] = {
    (dense, "cpu-1", "bfloat16"): "49882b3b0e735ec2",
    (dense, "cpu-1", "float16"): "49d4b1fed12309ef",
    (experts, "cpu-1", "bfloat16"): "f9d0d23c3ada1ed9",
    (experts, "cpu-1", "float16"): "a3a0dc76d401dc34",
    (delta_net, "cpu-1", "bfloat16"): "632670c1b6cac427",
    (delta_net, "cpu-1", "float16"): "632670c1b6cac427",
    (dense, EXACT, "bfloat16"): "6cdc1f15a1dc71ef",
    (dense, EXACT, "float16"): "e4a2e9cbfe322229",
    (experts, EXACT, "bfloat16"): "4f4faa530f1f096c",
    (experts, EXACT, "float16"): "3b2f10db8d70b5bd",
    (delta_net, EXACT, "bfloat16"): "632670c1b6cac427",
    (delta_net, EXACT, "float16"): "632670c1b6cac427",
}
