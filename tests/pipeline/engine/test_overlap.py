"""Steps in flight, on the symbolic decoder, which runs a step only when it is waited for."""

import pytest

from pipeline.engine.detokenizer import Detokenizer
from pipeline.engine.engine import Overlap
from pipeline.engine.kv.block_manager import CacheShape
from tests.support.engines import generate, request
from tests.support.symbolic import continuation, symbolic_engine

SHAPE = CacheShape(blocks=200, block_size=16, windows=(0,), slots=0, step_tokens=256)


def requests(count, max_tokens=5):
    return [request([10 + seed] * 4, seed, max_tokens=max_tokens, ignore_eos=True) for seed in range(count)]


def watched(model, overlap):
    """An engine, and its device's events: a step's number of sequences when it is submitted, and "wait"."""
    engine, events = symbolic_engine(model, SHAPE, overlap=overlap), []
    real = engine.decoder.submit

    def submit(step):
        events.append(len(step.cached))
        wait = real(step)
        return lambda: (events.append("wait"), wait())[1]

    engine.decoder.submit = submit
    return engine, events


@pytest.mark.parametrize(
    ("overlap", "expected"),
    [
        (None, [7, "wait", 7, "wait", 7, "wait"]),
        (Overlap(split_from=8), [7, "wait", 7, "wait", 7, "wait"]),
        (Overlap(split_from=7), [4, 3, "wait", 4, "wait", 3, "wait", 4, "wait", 3, "wait", "wait"]),
    ],
)
def test_a_large_batch_alternates_in_two_halves_of_which_one_is_always_queued(tiny_model, overlap, expected):
    engine, events = watched(tiny_model, overlap)
    asked = requests(7, max_tokens=3)
    found = generate(engine, asked)
    assert events == expected
    assert [one.token_ids for one in found] == [continuation(one.prompt, one.seed, 3) for one in asked]


def test_the_next_step_is_submitted_before_any_text_is_decoded(tiny_model, monkeypatch):
    engine, events = watched(tiny_model, Overlap(split_from=None))
    monkeypatch.setattr(Detokenizer, "decode", lambda *_: events.append("decode"))
    generate(engine, [request([5], 0, max_tokens=1), request([6], 1, max_tokens=2, ignore_eos=True)])
    assert events == [2, "wait", 1, "decode", "wait", "decode"]


def test_cancelling_requests_in_flight_loses_no_other(tiny_model):
    engine, asked = symbolic_engine(tiny_model, SHAPE, overlap=Overlap(split_from=2)), requests(6, max_tokens=2)
    for one in asked:
        engine.submit(one)
    assert engine.step() == []
    engine.cancel([0, 5])  # the first ends in a step that is in flight, and the last goes on
    found = {}
    while not engine.idle:
        found |= {one.key: one.token_ids for one in engine.step()}
    assert found == {one.key: continuation(one.prompt, one.seed, 2) for one in asked[1:5]}
    assert engine.kv_use == 0
