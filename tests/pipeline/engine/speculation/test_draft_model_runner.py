import numpy as np
import pytest

from pipeline.engine.speculation.drafter_config import DraftModelConfig
from tests.support.engines import content, generate, make_engine, plainly, request
from tests.support.schedules import random_requests
from tests.support.tiny import save_tiny


def test_a_model_drafting_for_itself_is_always_right_under_any_settings(tiny_model):
    """This holds only if the draft model has the target's noise, edits and masks."""
    requests = random_requests(np.random.default_rng(0), 60, 40, 60)
    requests = [one for one in requests if not one.params.stop]
    engine = make_engine(tiny_model, DraftModelConfig(5, False, str(tiny_model)), max_step_tokens=64)
    found = generate(engine, requests)
    assert content(found) == plainly(tiny_model, requests)
    assert [one.spec_stats.draft_tokens for one in found] == [len(one.spec_stats.drafted) for one in found]
    assert engine.counters.accepted_tokens > 300


@pytest.mark.parametrize(
    ("target", "draft", "engine"),
    [
        ({}, {"max_position_embeddings": 40}, {}),
        ({"vocab_size": 400}, {}, {}),
        ({}, {"vocab_size": 400}, {}),
        ({}, {}, {"kv_blocks": 16}),
    ],
)
def test_a_draft_model_with_other_limits_only_drafts_less(tmp_path, target, draft, engine):
    model, small = save_tiny(tmp_path / "target", **target), save_tiny(tmp_path / "draft", **draft)
    requests = [request([5 + seed] * (1 + 9 * seed), seed, temperature=9, max_tokens=50) for seed in range(7)]
    engine = make_engine(model, DraftModelConfig(4, False, str(small)), **engine)
    assert content(generate(engine, requests)) == plainly(model, requests)
    assert engine.drafter is not None
    assert engine.counters.accepted_tokens > 0
