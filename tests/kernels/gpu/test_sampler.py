"""Vocabularies with several tokens to a lane, which the shared suite's are too small for."""

import numpy as np
import pytest
import torch

from reprise_kernels import reference
from reprise_kernels.interface import NOT_FINITE
from tests.support.kernel_suite import sample

SIZE = 3 * 4096 + 77


def spread_logits(kind):
    logits = torch.randn(SIZE, generator=torch.Generator().manual_seed(0))
    if kind == "crowded":  # the best tokens share a few lanes
        logits[torch.arange(SIZE) % 4096 < 9] += 6
    return {"tied": logits.round(), "zeros": logits * 0}.get(kind, logits)  # zeros of both signs


@pytest.mark.parametrize("kind", ["plain", "crowded", "tied", "zeros"])
@pytest.mark.parametrize("k", [1, 20, 700, 5000])
def test_top_k_keeps_the_kth_token_and_not_the_next(kernels, kind, k):
    logits = spread_logits(kind)
    order = logits.sort(descending=True, stable=True).indices[: k + 1].numpy()
    # At this temperature the noise alone decides, so find seeds under which each of the two would win.
    seeds = [lucky_seed(order, len(order) - 2), lucky_seed(order, len(order) - 1)]
    sampler_output, sampling = sample(kernels, logits.expand(2, -1), seeds=seeds, temperature=1e30, top_k=k)
    assert sampler_output.tokens[0] == order[-2]
    assert sampler_output.tokens[1] == reference.pick(logits, sampling, 1) != order[-1]


def lucky_seed(tokens, winner):
    """A seed under which `tokens[winner]` has the most noise among `tokens`, which is to say the least word."""
    seeds, token = np.arange(2**16, dtype=np.uint64), int(tokens[winner])
    zero = seeds * 0
    words = reference.philox([zero + (token // 64 * 16 + token % 16), zero, zero, zero], seeds)[token // 16 % 4]
    return next(int(s) for s in words.argsort() if reference.gumbel(int(s), 0, SIZE)[tokens].argmax() == winner)


@pytest.mark.parametrize("kind", ["plain", "crowded", "tied"])
def test_filters_edits_masks_and_alternatives_together_match_the_reference(kernels, kind):
    random, logits, edits = np.random.default_rng(1), spread_logits(kind) * 2, 1300
    sampler_output, sampling = sample(
        kernels,
        logits.expand(4, -1),
        seeds=[5, 6, 7, 8],
        temperature=[1, 0.7, 2, 0],
        top_k=[0, 50, 9000, 0],
        top_p=[0.2, 0.9, 0.5, 1],
        min_p=[0, 0, 0.01, 0],
        logprobs=[20, 0, 3, 1],
        edit_starts=[0, 0, edits, edits, 2 * edits],
        edit_tokens=np.concatenate([random.permutation(SIZE)[:edits] for _ in range(2)]),
        edit_values=[[20, 1.5, 0.25]] * 2 * edits,
        mask_rows=[-1, -1, 0, 0],
        masks=random.integers(-(2**31), 2**31, (1, -(-SIZE // 32))),
    )
    assert sampler_output.tokens.tolist() == [reference.pick(logits, sampling, row) for row in range(4)]
    logprobs = logits.double().log_softmax(0)
    assert sampler_output.logprobs == pytest.approx(logprobs[sampler_output.tokens.tolist()].numpy(), abs=1e-5)
    assert sampler_output.top_tokens[0].tolist() == logprobs.sort(descending=True, stable=True).indices[:20].tolist()


def test_an_edit_that_overflows_fails_its_row(kernels):
    edits = {"edit_starts": [0, 2], "edit_tokens": [3, 9], "edit_values": [[100, 1e-38, 0]] * 2}
    sampler_output, _ = sample(kernels, torch.zeros(1, 20), temperature=1, top_p=0.4, **edits)
    assert sampler_output.tokens.tolist() == [NOT_FINITE]
