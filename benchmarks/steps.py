"""A CPU step's time by its rows, and the peak memory of loading: `python -m benchmarks.steps [MODEL]`."""

from __future__ import annotations

import resource
import sys
import time

import numpy as np
import psutil

from benchmarks.machine import measure_peaks
from benchmarks.stopwatch import PRODUCTS, Stopwatch
from pipeline.model.checkpoint import resolve
from pipeline.model.config import ModelConfig
from pipeline.model.decoder import Decoder
from pipeline.model.files import weight_files
from pipeline.model.weights import reader
from reprise_kernels.devices import open_kernels
from reprise_kernels.host import usable_cores
from reprise_kernels.interface import Limits
from reprise_kernels.steps import Piece, plain_step

ROWS = (1, 2, 4, 6, 12, 32, 80, 256, 512)
ROUNDS = 9


def main() -> None:
    checkpoint = resolve(ModelConfig(sys.argv[1]) if sys.argv[1:] else ModelConfig())
    model, most = checkpoint.architecture, max(ROWS)
    kernels = open_kernels("cpu", checkpoint.dtype, Limits(most, most, most, 16), usable_cores())
    before = psutil.Process().memory_info().rss
    decoder = Decoder(model, reader(weight_files(checkpoint.folder)), checkpoint.dtype, kernels)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    size = model.weight_bytes
    print(f"{checkpoint.name}: {size / 1e6:.0f} MB of weights. {kernels.name}.")
    print(
        f"Loading added {(peak - before) / size:.2f} times that at its peak, to {before / 1e6:.0f} MB of libraries.\n"
    )
    decoder.allocate_cache(most)
    steps = [plain_step([Piece([100 + i], [i]) for i in range(n)], temperature=0.7, seeds=range(n)) for n in ROWS]
    decoder.run(steps[-1])
    watch, peaks, beside, times = Stopwatch(decoder), [], np.empty((ROUNDS, 2)), np.empty((len(ROWS), ROUNDS, 2))
    for turn in range(ROUNDS):  # so that the machine's drift falls on all sizes, and on the peaks, alike
        if turn % 4 == 0:
            peaks.append(measure_peaks())
        beside[turn] = measure_peaks(tries=1)
        for step, measured in zip(steps, times, strict=True):
            watch.seconds.clear()
            began, count = time.perf_counter(), 0
            while (seconds := time.perf_counter() - began) < 0.1:
                decoder.run(step)
                count += 1
            measured[turn] = seconds / count, watch.seconds[PRODUCTS] / count
    flops, bandwidth = np.median(peaks, axis=0)
    print(f"The machine: {flops / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.1f} GB/s.\n")
    print("| Rows | Step, ms | Products, ms | GFLOP/s | GB/s | Share of the nearer limit | In the same round |")
    print("|--:" * 7 + "|")
    for rows, measured in zip(ROWS, times, strict=True):
        (whole, products), least = np.median(measured, axis=0), max(rows * size / flops, size / bandwidth)
        rates = f"{rows * size / products / 1e9:.0f} | {size / products / 1e9:.1f}"
        paired = ([rows * size, size] / beside).max(axis=1) / measured[:, 1]
        shares = f"{least / products:.0%} | {np.median(paired):.0%}"
        print(f"| {rows} | {1000 * whole:.1f} | {1000 * products:.1f} | {rates} | {shares} |")


if __name__ == "__main__":
    main()
