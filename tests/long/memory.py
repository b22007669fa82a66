"""Memory follows the batch, and not the shard."""

import pytest

from benchmarks.memory import WARM_UP, large_cell, million_tokens, peak_megabytes


@pytest.mark.parametrize(
    ("small", "large"),
    [
        (large_cell(1, 100), large_cell(1, 1000)),
        (large_cell(9, 16), large_cell(9, 256)),
        (million_tokens(0), million_tokens(20)),
    ],
    ids=["1 MB", "9 MB", "logprobs"],
)
def test_peak_memory_grows_by_under_a_fifth(tiny_model, small, large):
    peak_megabytes(tiny_model, WARM_UP)
    before, after = peak_megabytes(tiny_model, small), peak_megabytes(tiny_model, large)
    print(f"{before:.0f} MB, then {after:.0f} MB")
    assert after < 1.2 * before
