import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from pipeline.errors import UsageError
from pipeline.model.checkpoint import resolve
from pipeline.model.model_config import ModelConfig
from pipeline.model.tokenizer import load_tokenizer
from pipeline.rules import RULES_BY_VERSION
from tests.support.engines import generate, make_engine, request
from tests.support.families import logits_of
from tests.support.tiny import END, save_tiny


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "a model")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2' is not implemented. Supported are .* llama, .*mistral"),
        ({"num_local_experts": 8}, "num_local_experts=8 is not implemented for llama"),
        ({"is_causal": False}, "is_causal=False is not implemented"),
        ({"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config=.* is not implemented"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4}}, "rope_type 'dynamic' is not implemented"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "missing or malformed field: .*factor"),
        ({"hidden_act": "relu"}, "activation 'relu'"),
        ({"mlp_bias": True}, "mlp_bias=True is not implemented"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types lists 'linear_attention'"),
        ({"hidden_size": None}, "hidden_size must be a positive integer"),
        ({"model_type": "granite", "residual_multiplier": 0}, "residual_multiplier must be a positive number, not 0"),
        ({"model_type": "granite", "logits_scaling": "8"}, "logits_scaling must be a positive number, not '8'"),
        ({"num_key_value_heads": 4}, "no multiple of num_key_value_heads"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"num_hidden_layers": 1}, "include model.layers.1"),
        ({"intermediate_size": 96}, r"gate_proj.weight .* shape \(100, 72\)"),
        ({"eos_token_id": 5000}, "eos_token_id"),
    ],
)
def test_what_is_not_implemented_or_does_not_add_up_is_refused_by_name(model, changes, message):
    edit(model / "config.json", **changes)
    with pytest.raises(UsageError, match=message):
        resolve(ModelConfig(str(model)))


@pytest.mark.parametrize(
    "changes",
    [
        {"mlp_bias": True},
        {"quantization_config": {"quant_method": "bitsandbytes"}},
        {"model_type": "qwen3_5_text", "layer_types": ["linear_attention"] * 2},
    ],
    ids=["an option", "quantised", "no attention"],
)
def test_what_the_config_shows_is_refused_before_the_weights_are_fetched(model, monkeypatch, changes):
    monkeypatch.setattr("pipeline.model.checkpoint.fetch_weights", lambda *_: pytest.fail("fetched"))
    edit(model / "config.json", **changes)
    with pytest.raises(UsageError, match=r"by its config\.json"):
        resolve(ModelConfig(str(model)))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "generation_config.json"])
def test_a_truncated_file_is_named(model, name):
    (model / name).write_bytes((model / name).read_bytes()[:-20])
    with pytest.raises(UsageError, match=name):
        resolve(ModelConfig(str(model)))


def test_pickled_weights_are_not_read(model):
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    with pytest.raises(UsageError, match="safetensors files only"):
        resolve(ModelConfig(str(model)))


def test_integer_weights_are_refused(model, tiny_model):
    weights = load_file(tiny_model / "model.safetensors")
    save_file(weights | {"lm_head.weight": weights["lm_head.weight"].to(torch.int8)}, model / "model.safetensors")
    with pytest.raises(UsageError, match=r"lm_head\.weight .* is I8"):
        resolve(ModelConfig(str(model)))


def test_a_missing_tokenizer_is_refused(model):
    for file in model.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(UsageError, match="tokenizer"):
        load_tokenizer(model)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"name": "/no/such/folder"}, "neither a folder nor"),
        ({"revision": "v2"}, "no revision"),
        ({"max_context": 513}, "512"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(model, config, message):
    with pytest.raises(UsageError, match=message):
        resolve(ModelConfig(**{"name": str(model)} | config))


def test_every_end_token_stops_and_no_other_generation_setting_applies(model):
    edit(model / "generation_config.json", eos_token_id=[3, 4], top_k=1, do_sample=True)
    engine = make_engine(model)
    ended = generate(engine, [request([9], token, logit_bias={token: 100}) for token in (1, 3, 4)])
    assert [(one.token_ids, one.finish_reason) for one in ended] == [([token], "stop") for token in (1, 3, 4)]
    free = generate(engine, [request([9], seed, temperature=50, max_tokens=1) for seed in range(9)])
    assert len({one.token_ids[0] for one in free}) > 5


def test_float32_weights_are_rounded_and_the_log_says_so(tmp_path, caplog):
    assert resolve(ModelConfig(str(save_tiny(tmp_path, dtype=torch.float32)))).dtype == "bfloat16"
    assert "has float32 weights, which are rounded to bfloat16" in caplog.text


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("model.safetensors", "weights"),
        ("config.json", "config"),
        ("tokenizer.json", "tokenizer"),
        ("chat_template.jinja", "chat_template"),
    ],
)
def test_the_fingerprint_follows_content_and_not_place(model, tiny_model, name, key):
    before = resolve(ModelConfig(str(tiny_model))).fingerprint()
    assert resolve(ModelConfig(str(model))).fingerprint() == before
    (model / name).write_bytes((model / name).read_bytes()[:-1] + b" " + b"}" * (name == "tokenizer.json"))
    after = resolve(ModelConfig(str(model))).fingerprint()
    assert [changed for changed in before if before[changed] != after[changed]] == [key]


@pytest.mark.parametrize("changed_rows", [slice(0), slice(-1, None), slice(None)], ids=["none", "the last", "all"])
def test_a_stored_head_is_used_as_in_transformers_though_the_config_ties_it(model, changed_rows):
    edit(model / "config.json", tie_word_embeddings=True)
    weights = load_file(model / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["lm_head.weight"][changed_rows] *= -1
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    expected = reference(torch.tensor([[5, 6, 7]])).logits[0].detach()
    torch.testing.assert_close(logits_of(model, [5, 6, 7])[-1], expected[-1], atol=0.05, rtol=0)
    assert resolve(ModelConfig(str(model))).architecture.tied == (changed_rows == slice(0))


@pytest.mark.parametrize("listed", [0, None])
def test_the_tokenizers_end_token_stops_an_output_too(model, listed):
    for name in ("config.json", "generation_config.json"):
        edit(model / name, eos_token_id=listed)
    [found] = generate(make_engine(model), [request([5], logit_bias={END: 100})])
    assert (found.token_ids, found.finish_reason) == ([END], "stop")


def test_the_template_for_tools_is_part_of_the_fingerprint(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    before = resolve(ModelConfig(str(model))).fingerprint()
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    assert resolve(ModelConfig(str(model))).fingerprint()["chat_template"] != before["chat_template"]
    assert resolve(ModelConfig(str(model)), rules=RULES_BY_VERSION[1]).fingerprint() == before
