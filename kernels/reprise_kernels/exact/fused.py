"""A true fused multiply-add for float32, which numpy lacks."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from reprise_kernels.interface import Floats


def fma(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Floats:
    """a * b + c, rounded once. The arguments are rounded to float32 first.

    The product is exact in float64, but the sum is not, and to round twice is wrong near a tie. So an inexact sum
    is moved to its odd neighbour, which is never a tie.
    """
    a, b, c = (np.asarray(x, np.float32).astype(np.float64) for x in (a, b, c))
    with np.errstate(invalid="ignore", over="ignore"):
        product = a * b
        total = np.asarray(product + c)
        from_c = total - product
        error = (product - (total - from_c)) + (c - from_c)  # Knuth's two-sum
        to_move = (np.abs(error) > 0) & (total.view(np.int64) % 2 == 0)
        return np.where(to_move, np.nextafter(total, np.copysign(np.inf, error)), total).astype(np.float32)
