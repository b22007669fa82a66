"""The suffix drafter's time and memory at a full cache: `python -m benchmarks.suffix_index [TOKENS...]`.

The text is synthetic: Zipf-distributed tokens from a vocabulary of 50,000, mixed with phrases of 2 to 40 tokens from a
large stock. Calls are for 256 sequences, each with a prompt and an output of 200 tokens, as an engine makes them.
"""

from __future__ import annotations

import sys
from time import perf_counter

import numpy as np

from drafters.protocol import Ints
from drafters.suffix import SuffixDrafter

SEQUENCES, LENGTH, VOCABULARY = 256, 200, 50_000


def zipf(random: np.random.Generator, kinds: int, count: int) -> Ints:
    return (kinds ** random.random(count)).astype(np.int32)


def synthetic_text(tokens: int) -> Ints:
    random = np.random.default_rng(0)
    stock, pieces = zipf(random, VOCABULARY, 4_000_000), tokens // 2
    lengths = np.where(random.random(pieces) < 0.7, 1, 1 + zipf(random, 40, pieces))
    sources = np.where(lengths == 1, random.integers(len(stock), size=pieces), 40 * zipf(random, 99_999, pieces))
    return stock[np.repeat(sources - np.cumsum(lengths) + lengths, lengths)[:tokens] + np.arange(tokens)]


def measure(tokens: int) -> dict[str, str]:
    steps = 2 * LENGTH
    text = synthetic_text(tokens + (steps + LENGTH) * SEQUENCES * 2).reshape(-1, LENGTH)
    drafter, outputs = SuffixDrafter(SEQUENCES, max_tokens=tokens, tree=True), iter(text)
    began = perf_counter()
    for _ in range(tokens // LENGTH):
        drafter.add(next(outputs))
    filling = (perf_counter() - began) / tokens

    seq_ids, starts = np.arange(SEQUENCES, dtype=np.int32), np.arange(SEQUENCES + 1, dtype=np.int32)
    limits, running = np.full(SEQUENCES, 16, np.int32), np.zeros((SEQUENCES, LENGTH), np.int32)
    min_probs = (0.0, 0.1, 0.3)
    turning, extending = 0.0, []
    proposing, drafted = ({min_prob: list[float]() for min_prob in min_probs} for _ in range(2))
    for step in range(steps):
        positions = (seq_ids + step) % LENGTH
        began = perf_counter()
        for seq_id in np.flatnonzero((positions == 0) | (step == 0)).tolist():
            if step:
                drafter.finish(seq_id)
            running[seq_id] = next(outputs)
            drafter.start(seq_id, next(outputs), 0, None)
        turning += (perf_counter() - began) * (step > 0) / steps
        gained, began = running[seq_ids, positions], perf_counter()
        drafter.extend(seq_ids, starts, gained)
        extending.append(perf_counter() - began)
        min_prob = min_probs[step % len(min_probs)]  # one call a step: a second would find its memory cached
        began = perf_counter()
        drafts = drafter.propose(seq_ids, limits, min_prob)
        proposing[min_prob].append(perf_counter() - began)
        drafted[min_prob].append(drafts.counts.sum())

    def settled(values: list[float]) -> float:
        return float(np.mean(values[len(values) // 2 :]))

    figures = {
        "Insert while filling, µs a token": f"{filling * 1e6:.2f}",
        "Insert and evict, µs a token": f"{settled(extending) / SEQUENCES * 1e6:.2f}",
        "Draft a tree of 16, µs a token": f"{settled(proposing[0]) / settled(drafted[0]) * 1e6:.2f}",
        "Bytes for a cached token": f"{drafter.cache.memory_bytes / drafter.cached_tokens:.0f}",
    }
    for min_prob in min_probs[1:]:
        step_ms = (turning + settled(extending) + settled(proposing[min_prob])) * 1e3
        figures[f"All calls of a step with probabilities from {min_prob}, ms (tokens drafted)"] = (
            f"{step_ms:.2f} ({settled(drafted[min_prob]):.0f})"
        )
    return figures


def doubled_bytes(tokens: int) -> float:
    """Text that occurs exactly twice needs the most entries. This is its peak over the second half of the filling."""
    drafter, sizes = SuffixDrafter(1, max_tokens=tokens, tree=True), []
    for output in np.random.default_rng(0).integers(VOCABULARY, size=(tokens // LENGTH // 2, LENGTH)):
        drafter.add(output)
        drafter.add(output)
        sizes.append(drafter.cache.memory_bytes / drafter.cached_tokens)
    return max(sizes[len(sizes) // 2 :])


def main() -> None:
    sizes = [int(argument) // LENGTH * LENGTH for argument in sys.argv[1:]] or [10**6, 10**7]
    measure(10 * LENGTH)  # compiles
    columns = [measure(size) for size in sizes]
    print("| Cached tokens |", " | ".join(f"{size:,}" for size in sizes), "|\n|---|" + "---|" * len(sizes))
    for name in columns[0]:
        print(f"| {name} |", " | ".join(column[name] for column in columns), "|")
    print(f"\nRandom outputs, each cached twice: at most {doubled_bytes(sizes[0]):.0f} bytes for a cached token.")


if __name__ == "__main__":
    main()
