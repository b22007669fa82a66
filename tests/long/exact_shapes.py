"""The kernels of exact-1 that hold chains in registers, compiled at the shapes of published models."""

import pytest
import torch

from reprise_kernels.interface import DeltaHeads, DeltaWeights, Heads, KVGroup, Limits, Rows

pytest.importorskip("triton")

from reprise_kernels.gpu.backend import GpuKernels
from tests.support.compiler import H100, L4, NotingGpu

LIMITS = Limits(tokens=8192, outputs=1024, sequences=256, context=32768)


def check_fits(chip, forward):
    gpu = NotingGpu(chip)
    kernels = GpuKernels(gpu, "bfloat16", LIMITS, exact=True)
    kernels._launch(lambda: forward(kernels), (4096, 16))  # a prefill, which launches both tiles of attention
    assert gpu.launches
    for launch in gpu.launches:
        compiled = gpu.compile(launch)
        assert compiled.shared_bytes <= chip.shared_bytes, launch.settings
        assert compiled.spilled_bytes <= 32, launch.settings


@pytest.mark.parametrize(
    ("chip", "heads"),
    [(H100, Heads(32, 8, 128)), (H100, Heads(64, 8, 64)), (H100, Heads(32, 32, 96)), (L4, Heads(16, 2, 512))],
    ids=["llama", "gpt-oss", "phi", "gemma"],
)
def test_attention_fits(chip, heads):
    def forward(kernels):
        qkv, out = (kernels.buffer(Rows.TOKENS, (heads.query + more) * heads.size) for more in (2 * heads.kv, 0))
        kernels.attend(qkv, kernels.cache([KVGroup(2, heads)], 1024), 0, 0.1, 0, out)

    check_fits(chip, forward)


def test_the_recurrence_the_norm_and_the_sampler_fit():
    def forward(kernels):
        heads = DeltaHeads(key=16, value=32, key_size=128, value_size=128, taps=4)
        shapes = (heads.taps, heads.channels), heads.value, heads.value, heads.value_size
        recurrence = kernels.recurrence(heads, DeltaWeights(*(torch.empty(shape, device="meta") for shape in shapes)))
        x, read, residual = (kernels.buffer(Rows.TOKENS, width) for width in (heads.inputs + 4096, 4096, 4096))
        kernels.delta_net(x, recurrence, kernels.recurrent_states(4, heads), 1e-6, read)
        weight = kernels.table(torch.empty(4096, device="meta"))
        kernels.add_norm(residual, read, weight, weight, 1e-6, read)
        kernels.sample(kernels.buffer(Rows.OUTPUTS, 248_320))

    check_fits(H100, forward)
