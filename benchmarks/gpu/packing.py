"""The host's time to plan and pack a step for the GPU, which needs no GPU: `python -m benchmarks.gpu.packing`."""

from __future__ import annotations

import statistics
import timeit
from functools import partial

import numpy as np

from reprise_kernels.gpu.transfer import Division, pack
from reprise_kernels.interface import Ints, Step
from reprise_kernels.steps import Piece, plain_step

SEQUENCES = 256
LLAMA_8B_ON_H100 = Division(task_rows=16, lanes=33, partials=4096)


def _step(cached: int, parents: list[int], copies: int = 0) -> Step:
    width = (cached + len(parents)) // 16 + 1
    pieces = [Piece([0] * len(parents), range(s * width, (s + 1) * width), cached, parents) for s in range(SEQUENCES)]
    return plain_step(pieces, None, [(2 * copy, 2 * copy + 1) for copy in range(copies)], temperature=1)


def _penalised(step: Step, edits: int) -> Step:
    sampling = step.sampling._replace(
        edit_starts=np.arange(SEQUENCES + 1, dtype=np.int32) * edits,
        edit_tokens=np.tile(np.arange(edits, dtype=np.int32), SEQUENCES),
        edit_values=np.ones((SEQUENCES * edits, 3), np.float32),
    )
    return step._replace(sampling=sampling)


def _stage(step: Step, words: Ints) -> None:
    sections = pack(step, LLAMA_8B_ON_H100)
    np.concatenate(sections, axis=None, out=words[: sum(section.size for section in sections)])


def main() -> None:
    steps = {
        "Decoding at 300 tokens": _step(300, [-1]),
        "Decoding at 4,000 tokens": _step(4000, [-1]),
        "Decoding at 300 tokens, with a penalty on 200": _penalised(_step(300, [-1]), 200),
        "A path of 3 drafted tokens each": _step(300, [-1, 0, 1, 2]),
        "A tree of 3 drafted tokens each, and 256 KV copies": _step(300, [-1, 0, 0, 1], SEQUENCES),
    }
    print(f"| Step of {SEQUENCES} sequences | µs |\n|---|--:|")
    for name, step in steps.items():
        times = timeit.repeat(partial(_stage, step, np.zeros(2**20, np.int32)), number=1, repeat=2000)
        print(f"| {name} | {statistics.median(times) * 1e6:.0f} |")


if __name__ == "__main__":
    main()
