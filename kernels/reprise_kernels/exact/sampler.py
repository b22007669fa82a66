"""The draw that `SamplingMetadata` describes, and log-probabilities, for one row of logits."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from reprise_kernels import noise
from reprise_kernels.exact.arithmetic import exp, lane_sum, log, log_of_parts
from reprise_kernels.interface import NOT_FINITE, NOTHING_ALLOWED, Floats, SamplingMetadata
from reprise_kernels.reference import philox


def gumbel(seed: int, index: int, size: int) -> Floats:
    """The G of `noise.py`, for the first `size` tokens."""
    token = np.arange(size, dtype=np.uint64)
    zeros = np.zeros_like(token)
    words = np.stack(philox([token // 64 * 16 + token % 16, zeros + index, zeros, zeros], seed))
    w = np.minimum((words[token // 16 % 4, token].astype(np.float32) + 0.5) * 2.0**-32, noise.BELOW_ONE)
    inner = np.where(w < noise.SMALL, log_of_parts(-w, np.zeros_like(w)), log(1 - w))
    return -log(-inner)


def ranking(x: Floats) -> NDArray[np.intp]:
    """The tokens, best first, and the lowest id first among ties."""
    return np.argsort(-x, kind="stable")


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max()
    return shifted - log(lane_sum(exp(shifted)))


def edited(logits: Floats, sampling: SamplingMetadata, row: int) -> Floats:
    edits = slice(sampling.edit_starts[row], sampling.edit_starts[row + 1])
    tokens, (bias, repetition, penalty) = sampling.edit_tokens[edits], sampling.edit_values[edits].T
    x, biased = logits.copy(), logits[tokens] + bias
    x[tokens] = np.where(biased > 0, biased / repetition, biased * repetition) - penalty
    if sampling.mask_rows[row] >= 0:
        allowed = np.unpackbits(sampling.masks[sampling.mask_rows[row]].view(np.uint8), bitorder="little")
        x[allowed[: len(x)] == 0] = -np.inf
    return x


def pick(logits: Floats, sampling: SamplingMetadata, row: int) -> int:
    x = edited(logits, sampling, row)
    if not np.isfinite(logits).all() or x.max() == np.inf:
        return NOT_FINITE
    if x.max() == -np.inf:
        return NOTHING_ALLOWED
    if sampling.temperature[row] == 0:
        return int(x.argmax())

    z = (x - x.max()) * (1 / sampling.temperature[row])
    weights, rank = exp(z), np.argsort(ranking(x))
    kept = (weights >= sampling.min_p[row]) & (rank < (sampling.top_k[row] or len(x)))
    scores = z + gumbel(int(sampling.seeds[row]), int(sampling.indices[row]), len(x))
    nucleus = sampling.top_p[row] * lane_sum(np.where(kept, weights, 0))
    # The best score inside the nucleus. A winner outside it is dropped, with all that rank after it.
    while True:
        winner = int(np.where(kept, scores, -np.inf).argmax())
        kept &= rank < rank[winner]
        mass_before = lane_sum(np.where(kept, weights, 0))
        if sampling.top_p[row] >= 1 or mass_before < nucleus or mass_before == 0:
            return winner
