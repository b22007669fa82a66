"""CPU kernels in numba, with the same bits on every processor."""
