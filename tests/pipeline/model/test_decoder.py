"""The decoder against transformers, on checkpoints that transformers saved."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModel

from pipeline.data.chat import Renderer
from pipeline.model.families import MODEL_TYPES
from pipeline.model.model_config import ModelConfig
from tests.support.engines import generate, make_engine, opened, request
from tests.support.families import FAMILIES, after_prefill, logits_of, save_family
from tests.support.near_ties import RouterMargins
from tests.support.tiny import model_class


def expected_logits(folder, tokens):
    with torch.no_grad():
        kind = model_class(AutoConfig.from_pretrained(folder))
        model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        return model(torch.tensor([tokens])).logits[0]


def assert_matches(folder, tokens, **config):
    with RouterMargins() as routers:
        expected = expected_logits(folder, tokens)
    found, expected = logits_of(folder, tokens, **config)[: routers.first_tie()], expected[: routers.first_tie()]
    assert len(found) >= 30, "a router's near tie comes before any window has moved far: choose other weights"
    assert (found - expected).abs().max() < 4e-3 * expected.abs().max()  # the KV cache has 16 bits


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers(tmp_path, name):
    assert_matches(save_family(tmp_path, name), list(range(5, 285, 4)))


def test_every_model_type_has_a_tiny_checkpoint():
    assert {model_type for model_type, _ in FAMILIES.values()} == set(MODEL_TYPES)


def test_hidden_states_match_transformers_though_the_logits_are_scaled(tmp_path):
    folder, tokens = save_family(tmp_path, "granite"), list(range(5, 45))
    with torch.no_grad():
        expected = AutoModel.from_pretrained(folder, dtype=torch.float32)(torch.tensor([tokens])).last_hidden_state[0]
    assert (after_prefill(folder, tokens).hidden_states() - expected).abs().max() < 4e-3 * expected.abs().max()


def test_longrope_takes_its_short_factors_from_max_context_alone(tmp_path):
    folder, tokens = save_family(tmp_path, "phi4"), list(range(40, 70))
    assert_matches(folder, tokens, max_context=32)
    assert torch.equal(logits_of(folder, tokens), logits_of(folder, tokens * 2)[:30])


@pytest.mark.parametrize("name", ["llama3", "phi4", "gemma3", "qwen2", "smollm3"])
def test_a_config_in_the_form_of_transformers_4_gives_the_same_logits(tmp_path, name):
    folder, tokens = save_family(tmp_path, name), list(range(5, 75))
    expected, config = logits_of(folder, tokens), json.loads((folder / "config.json").read_text())
    rotary = config.pop("rope_parameters")
    config.pop("layer_types", None)
    if name == "gemma3":
        config |= {"rope_local_base_freq": rotary["sliding_attention"]["rope_theta"], "sliding_window_pattern": 2}
        rotary = rotary["full_attention"]
    config |= {key: rotary.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rotary}
    config["rope_scaling"] = None if rotary["rope_type"] == "default" else rotary
    (folder / "config.json").write_text(json.dumps(config))
    assert torch.equal(logits_of(folder, tokens), expected)


def test_the_real_model_is_within_two_hundredths_of_transformers():
    checkpoint, tokenizer = opened(ModelConfig().name)
    questions = ["Write a Python function that reverses a list.", "Describe a morning at a harbour, in the rain."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = [Renderer(tokenizer, {}).chat(chat).tokens for chat in chats]
    engine = make_engine(checkpoint.name, threads=2)
    found = generate(
        engine, [request(prompt, seed, max_tokens=100, logprobs=20) for seed, prompt in enumerate(prompts)]
    )
    for prompt, one in zip(prompts, found, strict=True):
        expected = expected_logits(checkpoint.folder, prompt + one.token_ids)[len(prompt) - 1 : -1].log_softmax(1)
        assert len(one.token_ids) > 30
        for row, token, logprob, top in zip(expected, one.token_ids, one.logprobs, one.top_logprobs, strict=True):
            assert max(abs(row[other] - value) for other, value in [(token, logprob), *top]) < 0.02
