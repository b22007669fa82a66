"""The arithmetic of a tensor core with 16-bit inputs and float32 sums, bit for bit.

One instruction adds a group of products to the accumulator. The products are exact. They and the accumulator are
aligned to the largest exponent among them, cut to a fixed number of bits, and added exactly. That sum is cut to
float32. Both cuts go towards zero. The rule and its constants are those of MMA-Sim (Xie et al.).
"""

from typing import NamedTuple

import numba
import numpy as np

_FLOAT32_TINY = 2.0**-126


class Rule(NamedTuple):
    group: int  # products that are added at once
    fraction_bits: int  # kept below the largest exponent
    lowest_exponent: int  # terms are never aligned to less


AMPERE, HOPPER = Rule(8, 24, -132), Rule(16, 25, -133)


def _leading_bits(x, tiny):
    """2**exponent of each value as the hardware reads it: a subnormal has the lowest exponent, and 0 has none."""
    powers = (x.view(np.int32) & 0x7F800000).view(np.float32).astype(np.float64)
    return np.where(x == 0, 0.0, np.maximum(powers, tiny))


@numba.njit(cache=True, error_model="numpy")
def _add_group(a, a_leads, b, b_leads, total, fraction_bits, lowest_lead):
    """Add one row's group of products to its float32 accumulators, in place."""
    columns = len(total)
    leads = (total.view(np.int32) & np.int32(0x7F800000)).view(np.float32).astype(np.float64)
    for column in range(columns):
        leads[column] = max(leads[column], _FLOAT32_TINY if total[column] else lowest_lead)
    for k in range(len(a)):
        for column in range(columns):
            leads[column] = max(leads[column], a_leads[k] * b_leads[k, column])
    scales = 2.0**fraction_bits / np.minimum(leads, 2.0**300)  # an infinity must stay one
    sums = np.trunc(total * scales)
    for k in range(len(a)):
        for column in range(columns):
            sums[column] += np.trunc(a[k] * b[k, column] * scales[column])
    bits = total.view(np.int32)
    for column in range(columns):
        exact = sums[column] / scales[column]
        total[column] = exact
        if abs(total[column]) > abs(exact) and abs(exact) < 2.0**128:
            bits[column] -= 1
        total[column] += np.float32(0)  # never -0


@numba.njit(cache=True)
def _dot(a, a_leads, b, b_leads, total, group, fraction_bits, lowest_lead):
    for row in range(len(a)):
        for start in range(0, len(b), group):
            k = slice(start, start + group)
            _add_group(a[row, k], a_leads[row, k], b[k], b_leads[k], total[row], fraction_bits, lowest_lead)
    return total


def dot(a, b, total, rule, *, float16):
    """a @ b + total. All are float32 arrays; `a` and `b` hold float16 or bfloat16 values."""
    tiny = 2.0**-14 if float16 else _FLOAT32_TINY
    a, b = np.ascontiguousarray(a), np.ascontiguousarray(b)
    left, right = ((x.astype(np.float64), _leading_bits(x, tiny)) for x in (a, b))
    return _dot(*left, *right, total.copy(), rule.group, rule.fraction_bits, 2.0**rule.lowest_exponent)
