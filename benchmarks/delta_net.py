"""Gated DeltaNet's share of a CPU step, on random weights of Qwen3.5-0.8B's shape: `python -m benchmarks.delta_net`."""

from __future__ import annotations

import time

import numpy as np
import torch

from benchmarks.gpu.random_model import RandomModel
from benchmarks.gpu.shapes import QWEN3_5_08B
from benchmarks.stopwatch import DELTA_NET, PRODUCTS, Stopwatch
from pipeline.model.decoder import Decoder
from reprise_kernels.devices import open_kernels
from reprise_kernels.interface import Limits, Step
from reprise_kernels.steps import Piece, plain_step
from reprise_kernels.system import usable_cores

SEQUENCES = 32
PREFILL = 512
CONTEXT = 8  # of each decoding sequence. It is short, as a longer one adds only to attention's share.
DRAFT = 3
ROUNDS = 5


def _steps() -> dict[str, Step]:
    def batch(tokens: int, cached: int, drafted: int = 0) -> list[Piece]:
        return [Piece(range(i, i + tokens), [i], cached, state=i, drafted=drafted) for i in range(SEQUENCES)]

    def last_rows(tokens: int) -> range:
        return range(tokens - 1, SEQUENCES * tokens, tokens)

    drafts = plain_step(batch(1 + DRAFT, CONTEXT, DRAFT))
    slots = np.arange(SEQUENCES, dtype=np.int32)
    first_of_each_draft = drafts.states._replace(
        replay_reads=slots,
        replay_starts=np.arange(SEQUENCES + 1, dtype=np.int32),
        replay_outputs=slots * (1 + DRAFT) + 1,
        replay_writes=slots,
    )
    prompt = Piece(range(PREFILL), range(SEQUENCES, SEQUENCES + PREFILL // 16), state=SEQUENCES)
    return {
        f"Prefill, {SEQUENCES} prompts of {CONTEXT} tokens": plain_step(batch(CONTEXT, 0), last_rows(CONTEXT)),
        f"Prefill, one prompt of {PREFILL} tokens": plain_step([prompt], [PREFILL - 1]),
        f"Decoding, {SEQUENCES} sequences": plain_step(batch(1, CONTEXT)),
        f"The same with {DRAFT} drafted tokens each, one accepted": drafts._replace(states=first_of_each_draft),
    }


def main() -> None:
    model = RandomModel(QWEN3_5_08B, torch.device("cpu"), PREFILL)
    limits = Limits(PREFILL, SEQUENCES * (1 + DRAFT), SEQUENCES, PREFILL)
    kernels = open_kernels("cpu", "bfloat16", limits, usable_cores())
    decoder = Decoder(model.architecture, model.weights, "bfloat16", kernels)
    decoder.allocate_cache(SEQUENCES + PREFILL // 16, SEQUENCES + 1)
    steps = _steps()
    for step in steps.values():
        decoder.run(step)
    watch = Stopwatch(decoder)
    found: dict[str, list[tuple[float, float, float]]] = {name: [] for name in steps}
    for _ in range(ROUNDS):  # so that the machine's drift falls on all steps alike
        for name, step in steps.items():
            watch.seconds.clear()
            began = time.perf_counter()
            decoder.run(step)
            found[name].append((time.perf_counter() - began, watch.seconds[PRODUCTS], watch.seconds[DELTA_NET]))
    print(f"{kernels.name}. Medians of {ROUNDS} rounds.\n")
    print("| Step | Whole, ms | Products, ms | DeltaNet, ms | DeltaNet's share |\n|---|--:|--:|--:|--:|")
    for name, measured in found.items():
        whole, products, delta_net = 1000 * np.transpose(measured)
        times = " | ".join(f"{np.median(part):,.0f}" for part in (whole, products, delta_net))
        print(f"| {name} | {times} | {np.median(delta_net / whole):.1%} |")


if __name__ == "__main__":
    main()
