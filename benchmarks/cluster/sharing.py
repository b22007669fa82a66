"""Replays real outputs over many simulated workers, to compare the ways of sharing their suffix caches.

The drafters, their links and the relay are the product's. Only the model and the network are left out. Each worker
stands for a GPU with 256 sequences and 12,000 tokens a second. If it has fewer sequences, its speed and what the relay
may send it shrink alike. So the bandwidth for each generated token, and the lag in tokens of a sequence, stay a GPU's.
"""

from __future__ import annotations

import argparse
import json
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.cluster.crowd import SEQUENCES, TOKENS_PER_S
from drafters.simulator import Batch, Recorded
from drafters.suffix import SuffixDrafter, cache, ngram_counter, shared_ngrams
from pipeline.cluster.replication import relay as limits
from pipeline.cluster.replication.relay import Relay
from pipeline.cluster.replication.replica import CacheLink
from pipeline.engine.speculation.drafter_config import SuffixConfig
from pipeline.replay import read

ISOLATED, NEIGHBOURS, REPLICATED, ONE_FOR_ALL = "isolated", "neighbours", "replicated", "one-for-all"
POLICIES = (ISOLATED, NEIGHBOURS, REPLICATED, ONE_FOR_ALL)  # NEIGHBOURS is a relay that never summarizes
_OUTPUTS_PER_SEQUENCE = 4  # by default, so that later outputs can draft from earlier ones as in a long job

Rows = Sequence[Sequence[Recorded]]  # the completions of each


@dataclass(frozen=True)
class Cluster:
    workers: int
    sequences: int  # in flight on each
    max_draft: int
    shrink: int = 1  # divides the size of every cache and table, so that few outputs fill them as a long job's would
    bandwidth: int = 1  # times the product's

    @property
    def max_tokens(self) -> int:
        return SuffixConfig().max_tokens // self.shrink


@dataclass
class Totals:
    tokens: int = 0
    passes: int = 0
    received_bytes: int = 0  # of the bodies of packets and summaries
    received_tokens: int = 0  # of the allowance
    relay_s: float = 0.0  # of CPU time

    @property
    def tokens_per_step(self) -> float:
        return self.tokens / self.passes


class Network:
    """Calls the relay for each worker when its pause is over. A reply arrives before the worker's next step."""

    def __init__(self, cluster: Cluster, drafters: Sequence[SuffixDrafter], policy: str, totals: Totals) -> None:
        scale = cluster.sequences / SEQUENCES
        self._totals, self._tokens_per_s = totals, cluster.workers * TOKENS_PER_S * scale
        summarize_above = limits.SUMMARIZE_ABOVE / cluster.bandwidth if policy == REPLICATED else math.inf
        self._relay = Relay(self._now, limits.TOKENS_PER_S * scale * cluster.bandwidth, summarize_above)
        self._links = [CacheLink(number, drafter, cluster.max_tokens) for number, drafter in enumerate(drafters)]
        self._due = [0.0] * cluster.workers
        for worker in range(cluster.workers):  # all have called once before the first token, and go on out of step
            self.poll(worker)
        self._due = [self._due[-1] * (worker + 1) / cluster.workers for worker in range(cluster.workers)]

    def _now(self) -> float:
        """Time passes only as tokens are generated, so the job's tail brings no spare bandwidth."""
        return self._totals.tokens / self._tokens_per_s

    def poll(self, worker: int) -> None:
        if self._now() < self._due[worker]:
            return
        link, totals = self._links[worker], self._totals
        request = link.next_request()
        began = time.process_time()
        reply = self._relay.sync(request)
        totals.relay_s += time.process_time() - began
        self._due[worker] += link.take_reply(request, reply)
        for received in (reply.packets, reply.summaries):
            totals.received_bytes += sum(len(item.body) for item in received)
            totals.received_tokens += sum(item.tokens for item in received)


def replay(rows: Rows, cluster: Cluster, policy: str, drafter: Callable[..., SuffixDrafter] = SuffixDrafter) -> Totals:
    with (
        patch.object(cache, "BUCKETS", max(shared_ngrams.BUCKETS // cluster.shrink, 1)),
        patch.object(ngram_counter, "BUCKETS", max(ngram_counter.BUCKETS // cluster.shrink, 1)),
        patch.object(ngram_counter, "AGE_TOKENS", ngram_counter.AGE_TOKENS // cluster.shrink),
    ):
        return _run(rows, cluster, policy, drafter)


def _run(rows: Rows, cluster: Cluster, policy: str, drafter: Callable[..., SuffixDrafter]) -> Totals:
    """The workers step in turn. One with room takes the next shard, so a row's completions stay on one worker."""
    workers, sequences, totals = cluster.workers, cluster.sequences, Totals()
    if policy == ONE_FOR_ALL:  # the same sequences in one engine's batch
        workers, sequences = 1, workers * sequences
    drafters = [drafter(sequences, max_tokens=cluster.max_tokens, tree=True) for _ in range(workers)]
    batches = [Batch(one, sequences, cluster.max_draft) for one in drafters]
    network = Network(cluster, drafters, policy, totals) if policy in (NEIGHBOURS, REPLICATED) else None
    shards = deque(_shards(rows, sequences))
    waiting = [deque[Recorded]() for _ in range(workers)]
    while shards or any(waiting) or any(batch.busy for batch in batches):
        for worker, batch in enumerate(batches):
            while batch.has_room and (waiting[worker] or shards):
                if not waiting[worker]:
                    waiting[worker].extend(shards.popleft())
                batch.start(waiting[worker].popleft())
            if batch.busy:
                made = batch.step()
                totals.tokens += sum(one.tokens for one in made)
                totals.passes += len(made)
            if network:
                network.poll(worker)
    return totals


def _shards(rows: Rows, completions: int) -> Iterator[list[Recorded]]:
    shard: list[Recorded] = []
    for row in rows:
        shard += row
        if len(shard) >= completions:
            yield shard
            shard = []
    if shard:
        yield shard


def load(path: str, model: str | None) -> Rows:
    """A run folder, or a JSON Lines file of `prompt` and `text`, in which a row is a run of equal prompts."""
    if not path.endswith(".jsonl"):
        return [[recorded for _, recorded in row] for _, row in groupby(read(path, model), lambda pair: pair[0])]
    if model is None:
        raise SystemExit(f"{path} holds text, so name a tokenizer with --model.")
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)

    def recorded(line: dict[str, str]) -> Recorded:
        prompt, text = (tokenizer.encode(line[key], add_special_tokens=False) for key in ("prompt", "text"))
        return Recorded(np.array(prompt, np.int32), np.array([*text, tokenizer.eos_token_id], np.int32), allowed=2**30)

    with Path(path).open(encoding="utf-8") as file:
        lines = map(json.loads, file)
        return [list(map(recorded, row)) for _, row in groupby(lines, lambda line: line["prompt"])]


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("outputs", nargs="+", help="run folders, or .jsonl files with the keys `prompt` and `text`")
    add("--model", help="a hub id or folder with the tokenizer")
    add("--workers", type=_positive, default=64)
    add("--sequences", type=_positive, help="on each worker; default: a quarter of its share of the completions")
    add("--max-draft", type=_positive, default=4)
    add("--shrink", type=_positive, default=1, help="divides the size of every cache and table")
    add("--bandwidth", type=_positive, default=1, help="multiplies what a worker may be sent")
    return parser


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def cluster_for(rows: Rows, options: argparse.Namespace) -> Cluster:
    fitting = sum(map(len, rows)) // (options.workers * _OUTPUTS_PER_SEQUENCE)
    sequences = options.sequences or min(max(fitting, 1), SEQUENCES)
    return Cluster(options.workers, sequences, options.max_draft, options.shrink, options.bandwidth)


def main(argv: Sequence[str] | None = None) -> None:
    options = argument_parser(__doc__).parse_args(argv)
    for path in options.outputs:
        rows = load(path, options.model)
        cluster = cluster_for(rows, options)
        results = {policy: replay(rows, cluster, policy) for policy in POLICIES}
        isolated = results[ISOLATED].tokens_per_step
        gap = results[ONE_FOR_ALL].tokens_per_step - isolated
        print(f"\n{path}: {sum(map(len, rows)):,} completions, {results[ISOLATED].tokens:,} tokens, {cluster}\n")
        print("| Caches | Tokens per step | Of the gap | Received: tokens | Bytes | Relay: µs |")
        print("|---" + "|--:" * 5 + "|")
        for policy, totals in results.items():
            recovered = f"{(totals.tokens_per_step - isolated) / gap:.1%}" if gap > 0 else "no gap"
            costs = (totals.received_tokens, totals.received_bytes, totals.relay_s * 1e6)
            each = " | ".join(f"{cost / totals.tokens:.2f}" for cost in costs)
            print(f"| {policy} | {totals.tokens_per_step:.4f} | {recovered} | {each} |")
        print("\nThe last three columns are for each generated token.", flush=True)


if __name__ == "__main__":
    main()
