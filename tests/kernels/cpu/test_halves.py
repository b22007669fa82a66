import torch

from tests.support.golden import awkward_halves, through_the_cache


def test_the_cache_rounds_to_nearest_even_and_saturates():
    values = awkward_halves()
    expected = values.clamp(-65504, 65504).half().float()
    torch.testing.assert_close(through_the_cache(values), expected, rtol=0, atol=0, equal_nan=True)
