"""The model of the tensor cores that the interpreter computes with."""

import numpy as np
import pytest
import torch
from mmasim.nv_ptx.sim import MMA

from tests.support import tensor_core


@pytest.mark.parametrize(("chip", "rule"), [("Ampere", tensor_core.AMPERE), ("Hopper", tensor_core.HOPPER)])
@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "f16")])
@pytest.mark.parametrize(("spread", "scale"), [(1, 1), (12, 1), (6, 2**-20), (6, 2**-68)])
def test_it_has_the_bits_of_mmasim(chip, rule, dtype, name, spread, scale):
    generator = torch.Generator().manual_seed(spread)

    def values(*shape):
        sizes = 2.0 ** torch.randint(-spread, spread, shape, generator=generator)
        return torch.randn(shape, generator=generator) * sizes * scale * (torch.rand(shape, generator=generator) < 0.8)

    a, b, c = values(16, 16).to(dtype), values(16, 8).to(dtype), values(16, 8) * scale
    expected = MMA(chip, f"m16n8k16.f32.{name}.{name}.f32")(a, b, c)
    found = tensor_core.dot(a.float().numpy(), b.float().numpy(), c.numpy(), rule, float16=dtype == torch.float16)
    assert np.array_equal(found.view(np.int32), expected.numpy().view(np.int32))


def test_infinities_and_nan_survive():
    a, total = np.ones((4, 16), np.float32), np.zeros((4, 2), np.float32)
    a[0, 3], a[1, 3], total[2] = np.inf, np.nan, -np.inf
    b = np.tile(np.array([1, 0], np.float32), (16, 1))
    found = tensor_core.dot(a, b, total, tensor_core.HOPPER, float16=False)
    np.testing.assert_array_equal(found, [[np.inf, np.nan], [np.nan, np.nan], [-np.inf, -np.inf], [16, 0]])
