"""The variants that jobs do not run by default, and the steps that skip the merge."""

import copy
from functools import partial

import pytest
import torch

from reprise_kernels import reference
from reprise_kernels.gpu import tiling
from reprise_kernels.gpu.backend import GpuKernels
from reprise_kernels.gpu.plan import SEGMENT
from reprise_kernels.gpu.variants import Variants
from reprise_kernels.interface import DeviceError, Heads, KVGroup, Limits, Rows
from reprise_kernels.steps import Piece, plain_step
from tests.kernels.gpu.test_invariance import watched
from tests.kernels.gpu.test_matmul import product, random_values
from tests.support.kernel_suite import LIMITS, Layer, noise, same_bits


@pytest.fixture
def open_with(engine_gpu, monkeypatch):
    """With four processors and short parts, a weight of 140 x 256 is spread up to 128 rows and folded beyond."""
    monkeypatch.setattr(tiling, "SHORTEST_PART", 64)

    def open_kernels(after_launch=lambda name, arguments: None, limits=LIMITS, **variants):
        gpu = copy.copy(engine_gpu)
        gpu.chip, gpu.variants, gpu.graphs = gpu.chip._replace(processors=4), Variants(**variants), False
        return GpuKernels(watched(gpu, after_launch), "bfloat16", limits)

    return open_kernels


@pytest.mark.parametrize(("activation", "tma"), [(None, False), ("silu", True)])
def test_a_split_k_is_right_and_has_the_same_bits_spread_or_folded(open_with, activation, tma):
    launches = []
    kernels = open_with(lambda name, arguments: launches.append(name), split_k=True, tma=tma)
    x, weight, bias = random_values(0, 131, 250), random_values(1, 140, 250) / 8, noise(2, 140)
    if activation:
        matrix, expected = kernels.gated_matrix(*weight.chunk(2)), reference.gated(x, *weight.chunk(2), activation)
    else:
        matrix, expected = kernels.matrix([weight], bias), reference.linear(x, weight, bias)
    folded = product(kernels, x, matrix, expected.shape[1], activation)
    assert launches[-1] == "matmul_kernel"
    spread = product(kernels, x[-5:], matrix, expected.shape[1], activation)
    assert launches[-1] == "add_parts_kernel"
    torch.testing.assert_close(folded.double(), expected, rtol=1e-4, atol=1e-3)
    assert same_bits(spread, folded[-5:])


def test_tma_changes_no_bit_even_beside_stale_rows_of_nan(open_with):
    x, weight, results = random_values(0, 5, 100), random_values(1, 140, 100), []
    for tma in (False, True):
        kernels = open_with(limits=Limits(16, 1, 1, 16), tma=tma)
        source, out = kernels.buffer(Rows.TOKENS, 100), kernels.buffer(Rows.TOKENS, 140, float32=True)
        kernels.write(source, torch.cat([x, torch.full((11, 100), torch.nan)]))
        kernels.run(plain_step([Piece([0] * 5)], []), partial(kernels.linear, source, kernels.matrix([weight]), out))
        results.append(kernels.read(out))
    assert same_bits(*results)


def test_a_gpu_that_adds_spread_parts_otherwise_is_refused(open_with):
    def spoil(name, arguments):
        if name == "add_parts_kernel":
            arguments["out"].view(torch.int32)[9, 4] ^= 1

    kernels = open_with(spoil, split_k=True)
    with pytest.raises(DeviceError, match=r"spread=True.* give different sums"):
        product(kernels, noise(0, 1, 256), kernels.matrix([noise(1, 140, 256).bfloat16()]), 140)


def test_decoding_in_short_tiles_has_a_prefills_bits_and_merges_only_what_was_split(open_with):
    launches = []
    kernels = open_with(lambda name, arguments: launches.append((name, arguments.get("LANES"))), short_attention=True)
    layer = Layer(kernels, Heads(3, 1, 16), places=SEGMENT + 16)
    layer.out = kernels.buffer(Rows.TOKENS, 48, float32=True)
    rows = noise(0, SEGMENT + 16, layer.width)
    chunks = [(rows[:SEGMENT], 0), (rows[SEGMENT:], SEGMENT)]
    prefilled = torch.cat([layer.run(chunk, Piece([0] * len(chunk), layer.blocks, start)) for chunk, start in chunks])
    assert launches[-2] != ("attend_kernel", 16)
    torch.testing.assert_close(prefilled.double(), layer.expected(rows), atol=0.04, rtol=0)
    for cached, count, merges in ((70, 7, False), (SEGMENT + 3, 1, True)):
        launches.clear()
        kernels.write(layer.qkv, rows[cached : cached + count])
        kernels.run(plain_step([Piece([0] * count, layer.blocks, cached)]), layer.forward)
        assert ("attend_kernel", 16) in launches
        assert (launches[-1][0] == "merge_kernel") == merges
        assert same_bits(kernels.read(layer.out), prefilled[cached : cached + count])


def test_a_gpu_whose_short_tile_differs_in_the_last_bit_of_a_sum_is_refused(open_with):
    def spoil(name, arguments):
        if name == "attend_kernel" and arguments["LANES"] == 16:
            arguments["partial_scales"].view(torch.int32)[0, 0, 1] ^= 1

    with pytest.raises(DeviceError, match=r"tiles of 16 and \d+ lanes give different sums"):
        open_with(spoil, short_attention=True).cache([KVGroup(1, Heads(2, 1, 16))], 1)


def test_the_numerics_name_exactly_the_variants_that_move_bits(open_with):
    plain = open_with().numerics
    names = {name: open_with(**Variants().flipped(name)._asdict()).numerics for name in Variants._fields}
    assert {name: found for name, found in names.items() if found != plain} == {
        "split_k": f"{plain}-split_k",
        "short_attention": f"{plain}-short_attention",
    }
