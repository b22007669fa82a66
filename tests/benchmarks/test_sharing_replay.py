import numpy as np
import pytest

from benchmarks.cluster import sharing
from benchmarks.cluster.sharing import ISOLATED, NEIGHBOURS, ONE_FOR_ALL, POLICIES, REPLICATED, Cluster, replay
from drafters.simulator import Recorded
from tests.support.jobs import Jobs


@pytest.mark.long
def test_summaries_recover_more_of_the_gap_than_neighbours_with_no_more_tokens():
    random = np.random.default_rng(0)
    phrases = random.integers(50_000, size=(150, 6), dtype=np.int32)
    outputs = phrases[random.integers(len(phrases), size=(256, 12))].reshape(256, -1)
    rows = [[Recorded(np.zeros(1, np.int32), output, allowed=1000)] for output in outputs]
    cluster = Cluster(workers=64, sequences=1, max_draft=4, shrink=16)
    results = {policy: replay(rows, cluster, policy) for policy in POLICIES}
    assert {totals.tokens for totals in results.values()} == {outputs.size}
    speeds = [results[policy].tokens_per_step for policy in (ISOLATED, NEIGHBOURS, REPLICATED, ONE_FOR_ALL)]
    assert speeds == sorted(set(speeds))
    assert results[REPLICATED].received_tokens <= results[NEIGHBOURS].received_tokens <= 3 * outputs.size


def test_one_worker_replays_a_run_folder_as_the_run_went(tiny_model, tmp_path, capsys):
    rows = [{"prompt": "one two one two"}, {"prompt": "the rain in spain"}]
    keys = ["sampling.n=2", "sampling.temperature=0", "sampling.max_tokens=30", "engine.max_sequences=1"]
    run = Jobs(tiny_model, tmp_path).run(rows, *keys, "drafter.adaptive=false", "drafter.max_draft=4")
    capsys.readouterr()
    sharing.main([str(run.folder), "--workers", "1"])
    assert capsys.readouterr().out.count(f"| {run.summary['tokens_per_step']:.4f} | no gap |") == len(POLICIES)
