"""What this machine's cores and memory can do, on all threads."""

from __future__ import annotations

import platform
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np

from reprise_kernels.cpu.simd import LANES, data_of, floats, fma, load, total
from reprise_kernels.system import usable_cores

_ROUNDS = 20_000_000
_BUFFER_BYTES = 1 << 30  # far beyond any cache
_TRIES = 8


class Peaks(NamedTuple):
    flops: float  # a second, in 32-bit fused multiply-adds, each counted as two
    bandwidth: float  # bytes read in a second


@numba.njit(nogil=True)
def _six_chains(rounds: int, scale: float) -> float:
    """Twelve of AVX2's registers, or 24 of NEON's: enough to hide the latency, and none spills."""
    x = floats(scale)
    a, b, c, d, e, f = x + 1, x + 2, x + 3, x + 4, x + 5, x + 6
    for _ in range(rounds):
        a, b, c, d, e, f = fma(a, x, x), fma(b, x, x), fma(c, x, x), fma(d, x, x), fma(e, x, x), fma(f, x, x)
    return total(a + b + c + d + e + f)


@numba.njit(nogil=True)
def _twelve_chains(rounds: int, scale: float) -> float:
    """For AVX-512, where a vector is one register."""
    x = floats(scale)
    a, b, c, d, e, f = x + 1, x + 2, x + 3, x + 4, x + 5, x + 6
    g, h, i, j, k, m = x + 7, x + 8, x + 9, x + 10, x + 11, x + 12
    for _ in range(rounds):
        a, b, c, d, e, f = fma(a, x, x), fma(b, x, x), fma(c, x, x), fma(d, x, x), fma(e, x, x), fma(f, x, x)
        g, h, i, j, k, m = fma(g, x, x), fma(h, x, x), fma(i, x, x), fma(j, x, x), fma(k, x, x), fma(m, x, x)
    return total(a + b + c + d + e + f + g + h + i + j + k + m)


_CHAINS = {6: _six_chains, 12: _twelve_chains}


@numba.njit(nogil=True)
def _read(values: np.ndarray, streams: int) -> float:
    """Reads at several places at once, since one stream may not keep enough cache misses in flight."""
    pointer, length = data_of(values), len(values) // (2 * LANES * streams) * 2 * LANES
    a, b = floats(0), floats(0)
    for offset in range(0, length, 2 * LANES):
        for stream in range(streams):
            a = a + load(pointer, stream * length + offset)
            b = b + load(pointer, stream * length + offset + LANES)
    return total(a + b)


def describe() -> str:
    info = Path("/proc/cpuinfo")
    fields = dict(
        line.split(":", 1) for line in (info.read_text() if info.is_file() else "").splitlines() if ":" in line
    )
    fields = {name.strip(): value.strip() for name, value in fields.items()}
    vectors = [name for name in ("avx512f", "avx2") if name in fields.get("flags", "").split()]
    return ", ".join([fields.get("model name", platform.machine()), *vectors[:1], f"{usable_cores()} threads"])


class Gauge:
    """Finds the fastest loop of each kind, and its best rate in several tries. It holds a gigabyte."""

    def __init__(self) -> None:
        self._parts = np.array_split(np.ones(_BUFFER_BYTES // 4, np.float32), usable_cores())
        self._pool = ThreadPoolExecutor(len(self._parts))
        flops, self._chains = max((self._flops(chains), chains) for chains in _CHAINS for _ in range(_TRIES))
        bandwidth, self._streams = max((self._bandwidth(count), count) for count in (1, 3, 7) for _ in range(_TRIES))
        self.peaks = Peaks(flops, bandwidth)

    def now(self) -> Peaks:
        """One try of those loops: what the machine gives at this moment."""
        return Peaks(self._flops(self._chains), self._bandwidth(self._streams))

    def _flops(self, chains: int) -> float:
        rounds = [_ROUNDS] * len(self._parts)
        return 2 * LANES * chains * sum(rounds) / self._seconds(_CHAINS[chains], rounds, 0.5)

    def _bandwidth(self, streams: int) -> float:
        return _BUFFER_BYTES / self._seconds(_read, self._parts, streams)

    def _seconds(self, function: Callable[..., Any], firsts: list[Any], second: Any) -> float:
        began = time.perf_counter()
        list(self._pool.map(function, firsts, [second] * len(firsts)))
        return time.perf_counter() - began


def measure_peaks() -> Peaks:
    return Gauge().peaks
