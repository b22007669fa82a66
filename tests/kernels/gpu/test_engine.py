"""The whole engine on the Triton kernels."""

import copy
import importlib.util

import pytest
import torch

from reprise_kernels.devices import standing_in
from tests.support import schedules
from tests.support.engines import Oracle, content, generate, make_engine, plainly, request
from tests.support.scoring import to_score
from tests.support.tiny import save_tiny

ON_GPU = torch.cuda.is_available()


@pytest.fixture(autouse=True)
def _grammars_only_with_their_library(monkeypatch):
    """A bare GPU host may lack it. The sampler's masks have tests of their own."""
    if importlib.util.find_spec("llguidance") is None:
        drawn, grammars = schedules.random_settings, ("regex", "choices", "json_schema")
        monkeypatch.setattr(
            schedules, "random_settings", lambda *args: {k: v for k, v in drawn(*args).items() if k not in grammars}
        )


@pytest.mark.parametrize("graphs", [True, pytest.param(False, marks=pytest.mark.long)], ids=["graphs", "eager"])
def test_random_settings_batches_chunks_and_drafts_give_the_plain_runs_output(engine_gpu, tiny_model, graphs):
    device = copy.copy(engine_gpu)
    device.graphs = graphs
    sizes = {} if ON_GPU else {"count": 5, "max_tokens": 10, "max_prompt": 30}
    with standing_in(device):
        counters = [
            schedules.check_random_schedule(tiny_model, 2 * seed + graphs, device="cuda", **sizes)
            for seed in range(6 if ON_GPU else 1)
        ]
    assert 0 < sum(one.accepted_tokens for one in counters) < sum(one.draft_tokens for one in counters)


@pytest.mark.parametrize(
    ("family", "config"),
    [("gemma3_text", {"sliding_window": 6}), ("qwen2", {}), ("phi3", {"partial_rotary_factor": 0.5})],
)
def test_a_familys_logprobs_are_close_to_the_cpus(engine_gpu, tmp_path, family, config):
    pytest.importorskip("psutil")  # the CPU back end needs it, and a bare GPU host may lack it
    model = save_tiny(tmp_path, family, dtype=torch.float16, **config)
    requests = [request(range(5, 25), temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)]
    (expected,) = plainly(model, requests)
    with standing_in(engine_gpu):
        engine = make_engine(model, Oracle({0: expected.token_ids}), device="cuda", max_step_tokens=32)
    (found,) = content(generate(engine, requests))
    assert found.token_ids == expected.token_ids
    assert found.logprobs == pytest.approx(expected.logprobs, abs=0.03)


def test_a_score_has_the_bits_of_the_generated_tokens_logprob(engine_gpu, tiny_model):
    with standing_in(engine_gpu):
        engine = make_engine(tiny_model, device="cuda", max_step_tokens=32)
    [sampled] = generate(engine, [request([5, 6, 7], temperature=4, max_tokens=3, ignore_eos=True, logprobs=1)])
    [scored] = generate(engine, [to_score([5, 6, 7], sampled.token_ids, 0, logprobs=1)])
    assert (scored.logprobs, scored.top_logprobs) == (sampled.logprobs, sampled.top_logprobs)
