"""The text model of a checkpoint that has a vision tower too."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from pipeline.errors import UsageError
from pipeline.model.architecture import read_architecture
from pipeline.model.checkpoint import resolve
from pipeline.model.model_config import ModelConfig
from pipeline.model.tokenizer import load_tokenizer
from tests.support.families import logits_of, save_family
from tests.support.tiny import END, TEMPLATE

TOKENS = list(range(5, 25))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("multimodal"), "mistral-small")


@pytest.fixture
def model(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def test_the_published_names_and_those_of_transformers_5_give_the_same_logits(saved, model):
    weights = AutoModelForImageTextToText.from_pretrained(saved).state_dict()
    assert "language_model.model.norm.weight" in load_file(saved / "model.safetensors")
    assert "model.language_model.norm.weight" in weights
    save_file(weights, model / "model.safetensors")
    assert torch.equal(logits_of(model, TOKENS), logits_of(saved, TOKENS))


def test_a_stored_head_is_used_though_the_config_ties_by_default(saved, model):
    config = json.loads((saved / "config.json").read_text())
    del config["tie_word_embeddings"]
    (model / "config.json").write_text(json.dumps(config))
    assert torch.equal(logits_of(model, TOKENS), logits_of(saved, TOKENS))


@pytest.mark.parametrize("name", ["language_model.model.layers.0.self_attn.sinks", "audio_tower.weight"])
def test_a_tensor_that_belongs_to_no_tower_is_refused_by_its_stored_name(saved, model, name):
    save_file(load_file(saved / "model.safetensors") | {name: torch.ones(2)}, model / "model.safetensors")
    with pytest.raises(UsageError, match=f"include {name}"):
        resolve(ModelConfig(str(model)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mistral4"}, "text_config.model_type 'mistral4' is not implemented"),
        ({"attn_logit_softcapping": 50}, "attn_logit_softcapping=50"),
    ],
)
def test_an_option_of_the_text_model_is_refused_by_name(saved, changes, message):
    config = json.loads((saved / "config.json").read_text())
    with pytest.raises(UsageError, match=message):
        read_architecture(config | {"text_config": config["text_config"] | changes})


def test_the_end_token_may_be_in_text_config_and_the_template_with_the_processor(model):
    (model / "generation_config.json").unlink()
    (model / "chat_template.jinja").unlink()
    (model / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert resolve(ModelConfig(str(model))).end_tokens == (END,)
    assert load_tokenizer(model).get_chat_template() == TEMPLATE


def test_mistral_small_splits_digits_as_its_makers_do_though_its_tokenizer_file_would_not(model):
    described = json.loads((model / "tokenizer.json").read_text())
    pieces = described["model"]["vocab"]
    numbers = map(str, range(10, 100_010))  # transformers looks at large vocabularies only
    pieces |= {number: token for token, number in enumerate(numbers, len(pieces))}
    described["model"]["merges"].append(["1", "2"])
    (model / "tokenizer.json").write_text(json.dumps(described))
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"transformers_version": "4.50.0"}))
    assert load_tokenizer(model).encode("12", add_special_tokens=False) == [pieces["1"], pieces["2"]]
