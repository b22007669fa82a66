import numpy as np
import pytest

from pipeline.engine.output_lengths import EDGES, LengthCounter
from pipeline.tracking.observer import Progress
from pipeline.tracking.time_left import TimeLeft
from tests.support.engines import generate, make_engine, request

LIMIT = 256


def simulate(rows, turns, batch, step_s, spread, workers=1, copied=0):
    """The progress after each step of equal workers, which take `step_s` seconds and one for each token.

    With each completion, `copied` others come from an earlier run.
    """
    waiting = np.random.default_rng(0).lognormal(4.4, spread, (rows, turns)).clip(2, LIMIT).astype(int).tolist()
    counter, running, steps, tokens, done = LengthCounter(), [], 0, 0, 0
    counter.start(LIMIT)
    while waiting or running:
        running += [[0, waiting.pop()] for _ in range(min(batch - len(running), len(waiting)))]
        steps, tokens = steps + 1, tokens + len(running)
        for chat in running:
            chat[0] += 1
            if chat[0] == chat[1][0]:
                counter.end(chat[1].pop(0))
                chat[0], done = 0, done + 1
        running = [chat for chat in running if chat[1]]
        counters = {"steps": steps, "passes": tokens, "output_tokens": tokens, "prefill_tokens": 0}
        if steps % 8 == 0 or not running:
            yield Progress(
                seconds=steps * step_s + tokens,
                completions=7 + done * workers * (1 + copied),
                earlier=7,
                total=7 + rows * turns * workers * (1 + copied),
                counters={name: count * workers for name, count in counters.items()},
                workers=dict.fromkeys(range(workers), counters),
                kv_use=0,
                replication={},
                lengths=[counter.snapshot(np.array([length for length, _ in running], int))] * workers,
            )


@pytest.mark.parametrize(
    "job",
    [
        (80, 2, 128, 5, 0.9),
        (80, 2, 128, 200, 0.9),
        (40, 4, 128, 20, 0.6),
        (600, 1, 64, 200, 0.9, 3),
        (600, 1, 64, 5, 0.0, 1, 2),
        (60, 1, 1, 5, 0.6),
    ],
    ids=["two turns", "steps cost most", "four turns", "three workers", "equal lengths, and reuse", "one at a time"],
)
def test_the_time_left_allows_for_later_turns_and_the_tail(job):
    moments, time_left = list(simulate(*job)), TimeLeft()
    end, estimates = moments[-1].seconds, list(map(time_left.estimate, moments))
    ratios = [
        left / (end - now.seconds)
        for now, left in zip(moments, estimates, strict=True)
        if 0.3 < now.seconds / end < 0.85
    ]
    assert 0.65 < min(ratios) <= max(ratios) < 1.5
    assert estimates[0] is None


def test_an_engine_counts_the_lengths_of_ended_and_running_outputs(tiny_model):
    engine = make_engine(tiny_model)
    generate(engine, [request([5], seed, max_tokens=length, ignore_eos=True) for seed, length in enumerate([3, 9])])
    engine.submit(request([5], max_tokens=9, ignore_eos=True))
    engine.step(), engine.step()
    found = engine.output_lengths
    assert (found.ended, found.limit, sum(found.tokens)) == (2, 9, 14)
    assert (EDGES[1:] @ found.stops, EDGES[1:] @ found.running) == (3, 2)
