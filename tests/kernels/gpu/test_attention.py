import numpy as np
import pytest
import torch

from reprise_kernels.gpu import attention
from reprise_kernels.gpu.backend import GpuKernels
from reprise_kernels.gpu.plan import SEGMENT
from reprise_kernels.interface import Heads, Rows
from reprise_kernels.steps import Piece
from tests.support.kernel_suite import LIMITS, Layer, noise, same_bits


def open_layer(gpu, heads, **options):
    """With a float32 output, so that rounding cannot hide a change in the order of a sum."""
    layer = Layer(GpuKernels(gpu, "bfloat16", LIMITS), heads, **options)
    layer.out = layer.kernels.buffer(Rows.TOKENS, heads.query * heads.size, float32=True)
    return layer


def prefill(layer, rows, blocks):
    starts = range(0, len(rows), LIMITS.tokens)
    chunks = zip(rows.split(LIMITS.tokens), starts, strict=True)
    return torch.cat([layer.run(chunk, Piece([0] * len(chunk), blocks, start)) for chunk, start in chunks])


def merges(layer):
    return int(layer.kernels._transfer.words[attention.r.MERGES.value])


@pytest.mark.parametrize(("window", "sinks"), [(0, False), (300, False), (70, True)])
@pytest.mark.long
def test_segments_folded_by_one_program_or_by_many_give_the_same_bits(gpu, monkeypatch, window, sinks):
    rows = noise(0, 2 * SEGMENT + 90, 5 * 16)
    with monkeypatch.context() as patch:
        patch.setattr(attention, "PARTIALS", 1)  # too few to split any task
        whole = open_layer(gpu, Heads(3, 1, 16), window=window, sinks=sinks, places=len(rows))
    expected = prefill(whole, rows, whole.blocks)
    assert merges(whole) == 0
    torch.testing.assert_close(expected.double(), whole.expected(rows), atol=0.04, rtol=0)

    split = open_layer(gpu, Heads(3, 1, 16), window=window, sinks=sinks, places=len(rows))
    split.cache.planes.copy_(whole.cache.planes)
    for cached, count in ((SEGMENT, 1), (SEGMENT - 3, 7), (2 * SEGMENT - 1, 1), (2 * SEGMENT - 9, 30), (601, 1)):
        found = split.run(rows[cached : cached + count], Piece([0] * count, split.blocks, cached))
        assert merges(split) == count
        assert same_bits(found, expected[cached : cached + count]), cached


@pytest.mark.parametrize(("cached", "window", "partials"), [(60, 0, 1), (SEGMENT - 4, 0, 1), (SEGMENT - 4, 5, 4096)])
def test_a_tree_across_tiles_segments_and_tasks_has_the_bits_of_its_paths(gpu, monkeypatch, cached, window, partials):
    monkeypatch.setattr(attention, "PARTIALS", partials)
    random = np.random.default_rng(cached)
    layer = open_layer(gpu, Heads(4, 1, 16), window=window, places=SEGMENT + 64)
    parents = [-1, *(int(random.integers(max(node - 3, 0), node + 1)) for node in range(39))]
    nodes = noise(1, len(parents), layer.width)
    prefill(layer, noise(0, cached, layer.width), layer.blocks)
    tree = layer.run(nodes, Piece([0] * len(parents), layer.blocks, cached, parents))
    assert (merges(layer) > 0) == (partials > 1)
    for leaf in set(range(len(parents))) - set(parents):
        path = [leaf]
        while parents[path[0]] >= 0:
            path.insert(0, parents[path[0]])
        assert same_bits(layer.run(nodes[path], Piece([0] * len(path), layer.blocks, cached)), tree[path]), leaf


@pytest.mark.parametrize(
    ("heads", "pairs"),
    [(Heads(2, 2, 96), 36), (Heads(2, 1, 256), 128), (Heads(71, 1, 8), 4), (Heads(2, 1, 5), 0), (Heads(3, 3, 2), 1)],
)
def test_unusual_heads_are_right_and_decode_as_they_prefill(gpu, heads, pairs):
    layer = open_layer(gpu, heads, pairs=pairs, norms=True, places=80)
    rows = noise(0, 12 if heads.query > 64 else 70, layer.width)
    whole = prefill(layer, rows, layer.blocks)
    torch.testing.assert_close(whole.double(), layer.expected(rows), atol=0.06, rtol=0)
    assert same_bits(layer.run(rows[-1:], Piece([0], layer.blocks, len(rows) - 1)), whole[-1:])


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_only_the_tokens_that_attend_to_it(gpu, fault):
    layer = open_layer(gpu, Heads(2, 1, 16), window=4, places=32)
    rows = noise(0, 20, layer.width)
    sound = prefill(layer, rows, layer.blocks)
    rows[9, -3] = fault
    found = prefill(layer, rows, layer.blocks)
    assert found[9:13].isnan().all()
    assert same_bits(found[:9], sound[:9])
    assert same_bits(found[13:], sound[13:])
