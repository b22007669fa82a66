import numpy as np
import pytest

from reprise_kernels.interface import Heads, KVGroup
from reprise_kernels.steps import Piece, plain_step
from tests.support.kernel_suite import noise


@pytest.mark.parametrize("slots", [16, 4096])
def test_copies_apply_in_every_layer_as_if_one_after_another(kernels, slots):
    cache = kernels.cache([KVGroup(2, Heads(2, 2, 24))], slots // kernels.block_size)
    expected = noise(0, *cache.planes.shape).bfloat16()
    cache.planes.copy_(expected)
    copies = np.random.default_rng(slots).integers(0, slots, (75, 2)).tolist()
    for source, target in copies:
        expected[:, target] = expected[:, source]
    kernels.run(plain_step([Piece([0])], [], copies), lambda: kernels.copy_slots(cache))
    assert cache.planes.cpu().equal(expected)
