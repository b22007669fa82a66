import copy

import pytest
import torch

from reprise_kernels.gpu.backend import GpuKernels, buckets
from reprise_kernels.interface import DeviceError, Heads, KVGroup, Limits, Rows
from reprise_kernels.steps import Piece, plain_step
from tests.support.kernel_suite import noise

LIMITS = Limits(tokens=8192, outputs=8192, sequences=8, context=1024)


def watched(gpu, after_launch):
    """The same GPU, which calls `after_launch` with each kernel's name and its arguments by name."""

    def launch(kernel, grid, *args, **options):
        gpu.launch(kernel, grid, *args, **options)
        after_launch(kernel.fn.__name__, dict(zip(kernel.arg_names, args, strict=False)) | options)

    twin = copy.copy(gpu)
    twin.launch = launch
    return twin


def run_one_row(kernels, activation, float32):
    weight = noise(0, 300, 70).bfloat16()
    x, out = kernels.buffer(Rows.TOKENS, 70), kernels.buffer(Rows.TOKENS, 300, float32=float32)
    matrix = kernels.gated_matrix(weight, weight) if activation else kernels.matrix([weight])

    def forward():
        kernels.gated(x, matrix, activation, out) if activation else kernels.linear(x, matrix, out)

    kernels.run(plain_step([Piece([0])], []), forward)
    return forward


def test_the_first_step_runs_every_variant_of_a_product_that_any_bucket_launches(gpu):
    variants = set()

    def note(name, arguments):
        variants.add(tuple((key, value) for key, value in arguments.items() if key.isupper() or "num_" in key))

    kernels = GpuKernels(watched(gpu, note), "bfloat16", LIMITS)
    forward = run_one_row(kernels, "silu", False)
    proven = set(variants)
    variants.clear()
    for tokens in {tokens for tokens, _ in buckets(LIMITS)}:
        kernels._launch(forward, (tokens, 0))
    assert variants == proven
    assert len(proven) > 2


@pytest.mark.parametrize(("activation", "float32"), [(None, False), (None, True), ("silu", False)])
def test_a_gpu_whose_tiles_sum_differently_is_refused(gpu, activation, float32):
    def flip_a_bit(name, arguments):
        if arguments["HEIGHT"] == 128:
            arguments["out"].view(torch.int16)[9, 4] ^= 1

    with pytest.raises(DeviceError, match=r"the matmul's .* give different sums"):
        run_one_row(GpuKernels(watched(gpu, flip_a_bit), "bfloat16", LIMITS), activation, float32)


def test_a_gpu_whose_merge_differs_from_its_fold_is_refused(gpu):
    def spoil_a_segment(name, arguments):
        if name == "attend_kernel":
            arguments["partial_totals"][0] *= 1.01

    with pytest.raises(DeviceError, match="attention's prefill and its decoding give different sums"):
        GpuKernels(watched(gpu, spoil_a_segment), "bfloat16", LIMITS).cache([KVGroup(1, Heads(2, 1, 16))], 1)
