"""A CPU step's time by its rows, and the peak memory of loading: `python -m benchmarks.step_time [MODEL]`."""

from __future__ import annotations

import argparse
import resource
import sys
import time

import numpy as np
import psutil

from benchmarks.machine import Gauge
from benchmarks.stopwatch import PRODUCTS, Stopwatch
from pipeline.model.checkpoint import resolve
from pipeline.model.decoder import Decoder
from pipeline.model.model_config import ModelConfig
from reprise_kernels.devices import open_kernels
from reprise_kernels.interface import Limits
from reprise_kernels.steps import Piece, plain_step
from reprise_kernels.system import usable_cores

ROWS = (1, 2, 4, 6, 12, 32, 80, 256, 512)
ROUNDS = 15


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=ModelConfig().name)
    parser.add_argument("--quantize", choices=("none", "int8"), default="none")
    args = parser.parse_args()

    checkpoint = resolve(ModelConfig(args.model, quantize=args.quantize))
    model, most = checkpoint.architecture, max(ROWS)
    kernels = open_kernels(
        "cpu", checkpoint.dtype, Limits(most, most, most, 16), usable_cores(), exact=checkpoint.exact
    )
    before = psutil.Process().memory_info().rss
    decoder = Decoder(model, checkpoint.reader(), checkpoint.dtype, kernels)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    size = checkpoint.weight_bytes
    print(f"{checkpoint.name}: {size / 1e6:.0f} MB of weights. {kernels.name}.")
    print(
        f"Loading added {(peak - before) / size:.2f} times that at its peak, to {before / 1e6:.0f} MB of libraries.\n"
    )
    row_flops = model.weight_bytes  # two operations for each weight of two bytes
    products_in_a_lane = 2 if checkpoint.exact else 1
    groups, pieces = len(model.cache_layout.groups), [Piece([100 + i], [i], state=i) for i in range(most)]
    decoder.allocate_cache(most * groups, most)
    steps = [plain_step(pieces[:n], groups=groups, temperature=0.7, seeds=range(n)) for n in ROWS]
    decoder.run(steps[-1])
    watch, gauge = Stopwatch(decoder), Gauge()
    found: list[list[tuple[float, ...]]] = [[] for _ in ROWS]
    for _ in range(ROUNDS):  # so that the machine's drift falls on all sizes alike
        for rows, step, measured in zip(ROWS, steps, found, strict=True):
            for _ in range(4 if rows < 10 else 1):  # a short step varies more
                now = gauge.now()
                watch.seconds.clear()
                began = time.perf_counter()
                decoder.run(step)
                measured.append((time.perf_counter() - began, watch.seconds[PRODUCTS], *now))
    peaks = np.max([one[2:] for measured in found for one in measured], axis=0)
    print(f"The machine at its best: {peaks[0] / 1e9:.0f} GFLOP/s and {peaks[1] / 1e9:.1f} GB/s.\n")
    print("| Rows | Step, ms | Products, ms | GFLOP/s | GB/s | Share of the limit at its best | At the time |")
    print("|--:" * 7 + "|")
    for rows, measured in zip(ROWS, found, strict=True):
        whole, products, *limits = np.transpose(measured)
        best, paired = (
            np.median(np.maximum(rows * row_flops / (products_in_a_lane * flops), size / bandwidth) / products)
            for flops, bandwidth in (peaks, limits)
        )
        seconds = np.median(products)
        rates = f"{rows * row_flops / seconds / 1e9:.0f} | {size / seconds / 1e9:.1f}"
        print(
            f"| {rows} | {1000 * np.median(whole):.1f} | {1000 * seconds:.1f} | {rates} | {best:.0%} | {paired:.0%} |"
        )


if __name__ == "__main__":
    main()
