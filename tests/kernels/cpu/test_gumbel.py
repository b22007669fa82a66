import numba
import numpy as np
import pytest
from scipy import stats

from reprise_kernels import noise as definition
from reprise_kernels import reference
from reprise_kernels.cpu import gumbel
from reprise_kernels.cpu.simd import greatest, words


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # the known answers that Random123 publishes
        ([0] * 4, 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, 2**64 - 1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_the_reference_is_philox(counter, key, expected):
    assert [
        int(word[0]) for word in reference.philox([np.array([word], np.uint64) for word in counter], key)
    ] == expected


@pytest.mark.parametrize(("seed", "index"), [(0, 0), (2**63 - 1, 70_000)])
def test_noise_is_the_reference_and_is_gumbel(seed, index):
    found = gumbel.noise(seed, index, 300_001)
    np.testing.assert_allclose(found, reference.gumbel(seed, index, len(found)), atol=3e-6)
    assert stats.kstest(found, stats.gumbel_r.cdf).pvalue > 0.001


def test_the_extreme_words_give_finite_and_distinct_noise():
    at = numba.njit(lambda word: greatest(gumbel._gumbel(gumbel._uniform(words(word)))))
    assert definition.LARGEST > at(0) > at(1) > at(2) > at(255) > 16.6
    assert -2.9 < at(2**32 - 1) < -2.8
