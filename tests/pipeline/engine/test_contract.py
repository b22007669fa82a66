import pytest

from pipeline.engine.speculation.drafter_config import DraftModelConfig, NgramConfig, SuffixConfig
from tests.support.engines import content, generate, make_engine, plainly, request
from tests.support.families import save_family
from tests.support.schedules import check_random_schedule
from tests.support.suffix_invariants import check_suffix_cache
from tests.support.tiny import save_tiny


def test_random_settings_schedules_and_lying_drafts_change_nothing(tiny_model):
    counters = [check_random_schedule(tiny_model, seed) for seed in range(40)]
    assert sum(one.preemptions > 0 for one in counters) >= 5
    assert sum(0 < one.accepted_tokens < one.draft_tokens for one in counters) >= 30


def test_they_change_nothing_with_sliding_windows(tmp_path):
    model = save_tiny(tmp_path, "gemma3_text", sliding_window=7, layer_types=["sliding_attention", "full_attention"])
    assert sum(check_random_schedule(model, seed).accepted_tokens for seed in range(8)) > 50


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4-small"])
def test_they_change_nothing_with_a_recurrence_and_experts_or_with_shared_kv(tmp_path, family):
    model = save_family(tmp_path, family)
    counters = check_random_schedule(model, 1, count=10, threads=1)
    assert 0 < counters.accepted_tokens < counters.draft_tokens


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("kind", ["path", "tree", "ngram", "model"])
def test_every_drafter_gives_the_plain_outputs(tiny_model, tmp_path, kind, adaptive, temperature):
    if kind == "model":
        config = DraftModelConfig(adaptive=adaptive, name=str(save_tiny(tmp_path, rms_norm_eps=0.3)))
    else:
        config = (
            NgramConfig(adaptive=adaptive) if kind == "ngram" else SuffixConfig(adaptive=adaptive, tree=kind == "tree")
        )
    requests = [
        request([5, 9, 40 + seed % 3] * 9, seed, temperature=temperature, max_tokens=90, logprobs=1)
        for seed in range(12)
    ]
    engine = make_engine(tiny_model, config, max_sequences=3)
    assert content(generate(engine, requests)) == plainly(tiny_model, requests)
    assert engine.drafter is not None
    assert adaptive or engine.counters.accepted_tokens > 10  # what pays depends on the clock


def test_a_suffix_cache_that_evicts_under_its_readers_changes_nothing(tiny_model):
    requests = [
        request([7, 8], 3, key=key, temperature=2, max_tokens=40 + 9 * key, ignore_eos=True) for key in range(12)
    ]
    engine = make_engine(tiny_model, SuffixConfig(adaptive=False, max_tokens=100), max_sequences=3)
    assert content(generate(engine, requests)) == plainly(tiny_model, requests)
    assert engine.counters.accepted_tokens > 20
    check_suffix_cache(engine.drafter)
