import copy
import re

import numpy as np
import pytest
import torch

from reprise_kernels import probe
from reprise_kernels.gpu import records
from reprise_kernels.gpu.backend import GpuKernels, buckets
from reprise_kernels.interface import DeviceError, Heads, KVGroup, Limits, Rows
from reprise_kernels.steps import Piece, plain_step
from tests.support.kernel_suite import LIMITS, KernelSuite, Layer, noise, same_bits


class TestBfloat16(KernelSuite):
    tolerance = 2**-8
    attention_tolerance = 2e-2
    row_counts = (1, 17, 65, 193)
    draw_rows = 200 if torch.cuda.is_available() else 40

    @pytest.fixture(autouse=True)
    def _gpu(self, gpu):
        self.gpu = gpu

    def open(self, limits):
        return GpuKernels(self.gpu, str(self.dtype).removeprefix("torch."), limits)


class TestFloat16(TestBfloat16):
    dtype = torch.float16
    tolerance = 2**-11
    attention_tolerance = 3e-3
    test_mixed_draws_match_the_reference = None  # logits are float32 under either dtype
    if not torch.cuda.is_available():  # one small case, as the interpreter is slow

        def test_attention_is_right_however_it_is_chunked_and_paged(self, kernels):
            super().test_attention_is_right_however_it_is_chunked_and_paged(kernels, Heads(2, 2, 24), {"norms": True})


def test_a_replayed_graph_calls_no_python_and_has_the_bits_of_plain_launches(gpu):
    plain = copy.copy(gpu)
    plain.graphs = False
    results, calls = [], []
    for device in (gpu, plain):
        layer = Layer(GpuKernels(device, "bfloat16", LIMITS), Heads(4, 2, 16))
        rows, cached, found = noise(0, 70, layer.width), 0, []
        for count in (3, 1, 40, 9, 17):
            layer.kernels.write(layer.qkv, rows[cached : cached + count])
            if cached > 3:
                layer.store = lambda store=layer.store, device=device: (calls.append(device), store())
            layer.kernels.run(plain_step([Piece([0] * count, layer.blocks, cached)], []), layer.forward)
            found.append(layer.kernels.read(layer.out))
            cached += count
        results.append(torch.cat(found))
    assert same_bits(*results)
    assert set(calls) == {plain}


def test_passes_that_take_turns_are_each_recorded(gpu):
    kernels, step, calls = GpuKernels(gpu, "bfloat16", Limits(1, 1, 1, 8)), plain_step([Piece([0])], []), []
    kernels.gpu = copy.copy(gpu)
    kernels.gpu.capture = lambda launches: lambda: None
    passes = [lambda: calls.append("target"), lambda: calls.append("head")]
    for forward in passes * 3:
        kernels.run(step, forward)
    assert calls == ["target", "head"]


@pytest.mark.parametrize("limits", [Limits(1, 1, 1, 8), Limits(24, 7, 2, 8), Limits(100, 100, 2, 8)])
def test_every_step_within_the_limits_has_a_recorded_bucket(gpu, limits):
    kernels = GpuKernels(gpu, "bfloat16", limits)
    counts = [count for count in (0, 1, 7, 16, 17, 24, 33, 64, 65, 100) if count <= limits.tokens]

    def forward():
        pass

    kernels.gpu = copy.copy(gpu)
    replayed = set()
    kernels.gpu.capture = lambda launches: lambda: replayed.add(launches)
    for tokens in [1, *counts[1:]]:
        for outputs in (count for count in counts if count <= min(tokens, limits.outputs)):
            kernels.run(plain_step([Piece([0] * tokens, range(7))], range(outputs)), forward)
    assert len(replayed) == len(buckets(limits))


def test_a_step_that_outgrows_the_upload_is_still_right_under_graphs(gpu):
    kernels, size = GpuKernels(gpu, "bfloat16", Limits(1, 1, 1, 16)), 700
    logits = kernels.buffer(Rows.OUTPUTS, size, float32=True)

    def forward():
        kernels.sample(logits)

    for banned in (1, 2, 3, 600, 4, 5):
        kernels.write(logits, -torch.arange(size)[None].float())
        edits = {"edit_starts": [0, banned], "edit_tokens": range(banned), "edit_values": [[-np.inf, 1, 0]] * banned}
        assert kernels.run(plain_step([Piece([0])], **edits), forward).tokens.tolist() == [banned]


def test_a_step_beyond_the_limits_is_refused(kernels):
    with pytest.raises(ValueError, match="257 tokens"):
        kernels.run(plain_step([Piece([0] * 257, range(17))], []), lambda: None)


def test_the_probe_repeats_and_the_numerics_name_what_it_depends_on(gpu):
    opened = [GpuKernels(gpu, dtype, probe.LIMITS) for dtype in ("bfloat16", "bfloat16", "float16")]
    hashes = list(map(probe.dense, opened, ("bfloat16", "bfloat16", "float16")))
    assert hashes[0] == hashes[1] != hashes[2]
    assert opened[2].numerics.startswith(f"{gpu.kind}-1-sm{gpu.chip.architecture}-float16-triton3.")
    assert re.search(r"-ptxas\d+\.\d+$", opened[2].numerics)


def test_the_probe_replays_a_graph_and_merges_segments(gpu):
    kernels = GpuKernels(gpu, "bfloat16", probe.LIMITS)
    probe.dense(kernels, "bfloat16")
    assert kernels._graphs
    assert kernels._transfer.words[records.MERGES.value] == 1


def test_what_does_not_fit_is_refused_with_the_sizes(kernels):
    with pytest.raises(DeviceError, match=r"KV cache of 2048\.00 GiB: .* has [\d.]+ of its [\d.]+ GiB .*kv_cache_gb"):
        kernels.cache([KVGroup(32, Heads(32, 8, 128))], 2**20)
    with pytest.raises(DeviceError, match=r"256 rows of activations of 1024\.00 GiB.*max_step_tokens"):
        kernels.buffer(Rows.TOKENS, 2**31)
    with pytest.raises(DeviceError, match=r"weight matrix of 2048\.00 GiB.*smaller model"):
        kernels.matrix([torch.zeros(1, 1, dtype=torch.bfloat16).expand(2**20, 2**20)])
