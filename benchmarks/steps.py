"""A CPU step's time by its rows, and the peak memory of loading: `python -m benchmarks.steps [MODEL]`."""

from __future__ import annotations

import resource
import statistics
import sys
import time

import psutil

from pipeline.model.checkpoint import resolve
from pipeline.model.config import ModelConfig
from pipeline.model.decoder import Decoder
from pipeline.model.files import weight_files
from pipeline.model.weights import reader
from reprise_kernels.devices import open_kernels
from reprise_kernels.interface import Limits
from reprise_kernels.steps import Piece, plain_step

ROWS = (1, 2, 4, 6, 8, 12, 32, 80, 256)


def main() -> None:
    checkpoint = resolve(ModelConfig(sys.argv[1]) if sys.argv[1:] else ModelConfig())
    model, most = checkpoint.architecture, max(ROWS)
    kernels = open_kernels("cpu", checkpoint.dtype, Limits(most, most, most, 16), psutil.cpu_count(logical=False) or 1)
    before = psutil.Process().memory_info().rss
    decoder = Decoder(model, reader(weight_files(checkpoint.folder)), checkpoint.dtype, kernels)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    size = model.weight_bytes
    print(f"{checkpoint.name}: {size / 1e6:.0f} MB of weights. {kernels.name}.")
    print(
        f"Loading added {(peak - before) / size:.2f} times that at its peak, to {before / 1e6:.0f} MB of libraries.\n"
    )
    decoder.allocate_cache(most)
    print("| Rows | ms | GFLOP/s | GB/s |\n|---|---|---|---|")
    for rows in ROWS:
        step = plain_step([Piece([100 + row], [row]) for row in range(rows)], temperature=0.7, seeds=range(rows))
        times: list[float] = []
        while sum(times) < 0.7:
            began = time.perf_counter()
            decoder.run(step)
            times.append(time.perf_counter() - began)
        seconds = statistics.median(times)
        print(f"| {rows} | {1000 * seconds:.1f} | {rows * size / seconds / 1e9:.0f} | {size / seconds / 1e9:.1f} |")


if __name__ == "__main__":
    main()
