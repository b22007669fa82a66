"""Draft heads under many random schedules, and on the Triton kernels."""

import pytest
import torch

from reprise_kernels.devices import standing_in
from tests.support import schedules
from tests.support.contract import TREE, ShapedDrafter
from tests.support.engines import content, generate, plainly, request
from tests.support.heads import KINDS, WithHead, fitted, watch_drafts, worst_error

# Targets with windows, experts, a recurrence or shared KV. The last head's attention has a shape of its own.
TARGETS = [
    ("mtp", "qwen3_5_moe", {}),
    ("eagle3", "gpt-oss", {}),
    ("eagle3", "mistral", {}),
    ("eagle3", "gemma4-small", {"eagle_aux_hidden_state_layer_ids": [1, 2, 4]}),
    ("eagle3", "qwen3_5_text", {"layer": {"num_hidden_layers": 2, "head_dim": 24}}),
]


@pytest.mark.parametrize(("kind", "family", "options"), TARGETS)
def test_random_settings_and_schedules_change_nothing(tmp_path, monkeypatch, kind, family, options):
    pair, counters = WithHead(tmp_path, kind, family, **options), []
    for seed in range(12):
        alone = seed % 3 == 0

        def make_engine(_, oracle, alone=alone, **engine):
            return pair.engine(None if alone else oracle, **engine)

        monkeypatch.setattr(schedules, "make_engine", make_engine)
        counters.append(schedules.check_random_schedule(pair.model, seed, max_prompt=60 if seed < 6 else 8))
    assert any(one.preemptions for one in counters)
    assert any(one.accepted_tokens for one in counters[::3])


@pytest.mark.parametrize("kind", KINDS)
def test_on_the_triton_kernels(kind):
    """On the GPU where there is one, and otherwise in the interpreter. Trees and children leave copies pending."""
    pytest.importorskip("triton")
    from reprise_kernels.gpu.device import open_gpu
    from tests.support.interpreter import InterpretedGpu

    pair, sizes = fitted(kind), {"device": "cuda", "max_step_tokens": 16}
    requests = [
        request(range(9, 29), seed, temperature=4, max_tokens=7, ignore_eos=True, logprobs=1) for seed in range(2)
    ]
    with standing_in(open_gpu() if torch.cuda.is_available() else InterpretedGpu(architecture=90, processors=1)):
        expected = plainly(pair.model, requests, **sizes)
        trees = ShapedDrafter({expected[0].key: expected[0].token_ids}, TREE)
        engine = pair.engine(trees, max_draft=2, max_sequences=2, **sizes)
        seen = watch_drafts(engine)
        assert content(generate(engine, requests)) == expected
    assert engine.drafter is not None
    assert engine.counters.accepted_tokens
    assert {len(path) for _, path, _ in seen} == {0, 1}
    assert worst_error(pair.head, seen) < 0.1  # its activations have 16 bits
