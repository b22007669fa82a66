import numpy as np

from pipeline.model.layers.rotary import read_rotary, rotary_table


def test_the_table_is_exact_to_float32_at_far_positions():
    table = rotary_table(read_rotary({"rope_theta": 1e6}, 16, 131_072), 131_072)
    angles = np.arange(131_072)[:, None] * 1e6 ** (-np.arange(8) / 8)
    np.testing.assert_allclose(table, np.stack([np.cos(angles), np.sin(angles)], 1), atol=4e-8, rtol=0)
