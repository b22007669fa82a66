"""Sequences that begin with the same blocks read them together, and each keeps the bits that it has alone."""

import random

import numpy as np
import pytest
import torch

from reprise_kernels.cpu.backend import CpuKernels
from reprise_kernels.cpu.plan import plan_step
from reprise_kernels.interface import Heads, KVGroup
from reprise_kernels.steps import Piece, plain_step
from tests.support.kernel_suite import LIMITS, Layer, noise, same_bits

PREFIX_BLOCKS, OWN_BLOCKS = 9, 7


def chunks_of(pieces, threads=1):
    step, chunks = plain_step(pieces), np.zeros((LIMITS.tokens, 3), np.int32)
    _, count = plan_step(step.starts, step.cached, step.blocks, threads, chunks)
    return chunks[:count].tolist()


def child(index, rows=1, shared=4):
    return Piece([0] * rows, [*range(shared), *range(10 * index + 10, 10 * index + 20 - shared)], cached=100)


def test_neighbours_that_share_a_prefix_are_one_chunk_if_every_thread_has_work():
    children = [child(0), child(1, rows=3), child(2), child(3)]
    assert chunks_of(children) == [[0, 0, 6]]
    assert chunks_of(children, threads=2) == [[0, 0, 1], [1, 1, 3], [2, 4, 2]]


def test_a_short_prefix_and_the_end_of_a_prefill_join_nothing():
    assert chunks_of([child(0), child(1, shared=1)]) == [[0, 0, 1], [1, 1, 1]]
    assert chunks_of([child(0, rows=17), child(1)]) == [[0, 0, 16], [0, 16, 1], [1, 17, 1]]


@pytest.mark.parametrize(
    ("heads", "options"),
    [(Heads(9, 3, 64), {}), (Heads(2, 2, 24), {"sinks": True}), (Heads(4, 2, 16), {"window": 50})],
)
def test_a_child_has_the_bits_that_it_has_alone(heads, options):
    layer = Layer(CpuKernels(LIMITS, threads=1), heads, places=16, **options)
    layer.cache = layer.kernels.cache([KVGroup(2, heads)], PREFIX_BLOCKS + 8 * OWN_BLOCKS)
    layer.run(noise(0, 16 * PREFIX_BLOCKS, layer.width), Piece([0] * 16 * PREFIX_BLOCKS, range(PREFIX_BLOCKS)))
    draw, joined = random.Random(0), 0
    for trial in range(20):
        pieces, inputs = [], []
        for index in range(draw.randint(2, 8)):
            shared, own = draw.choice([3, 8, 9]), draw.choice([0, 1, 15, 16, 70])
            first_own = PREFIX_BLOCKS + index * OWN_BLOCKS
            blocks = [*range(shared), *range(first_own, first_own + OWN_BLOCKS)]
            parents = draw.choice([[-1], [-1], [-1, 0, 1], [-1, 0, 0, 2, 1]])
            rows = noise(10 * trial + index, own + len(parents), layer.width)
            if index == 1:
                rows[-1] = torch.nan  # which no other sequence may see
            if own:
                layer.run(rows[:own], Piece([0] * own, blocks, 16 * shared))
            pieces.append(Piece([0] * len(parents), blocks, 16 * shared + own, parents))
            inputs.append(rows[own:])
        alone = torch.cat([layer.run(rows, piece) for rows, piece in zip(inputs, pieces, strict=True)])
        together = layer.run(torch.cat(inputs), *pieces)
        assert same_bits(together.nan_to_num(7.0), alone.nan_to_num(7.0)), trial
        joined += len(pieces) - len(chunks_of(pieces))
    assert joined > 20
