import hashlib
import json
import shutil
import subprocess
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from pipeline.errors import UsageError
from pipeline.job.job_model import JobModel
from pipeline.model.checkpoint import resolve
from pipeline.model.files import Source
from pipeline.model.lora.adapter import Adapter
from pipeline.model.lora.lora_config import NO_EFFECT, read_lora_config
from pipeline.model.model_config import ModelConfig
from pipeline.rules import CURRENT_RULES
from tests.support.adapters import edit_config, save_adapter, weights_of
from tests.support.dequantized import save_small
from tests.support.formats import awq, quantize
from tests.support.tiny import save_tiny, tiny_tokenizer

COMMIT = "c" * 40
QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def saved(tiny_model, tmp_path_factory):
    return save_adapter(tiny_model, tmp_path_factory.mktemp("adapter"), target_modules=["q_proj", "down_proj"])


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "an adapter@1")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Maps a hub id to its folder. As from the real one, a file comes only when a pattern asks for it."""
    repositories = {}

    def download(name, revision, allow_patterns, ignore_patterns):
        assert revision in (None, "v1", COMMIT), "Revision Not Found"
        snapshot = tmp_path / "hub" / name / COMMIT
        snapshot.mkdir(parents=True, exist_ok=True)
        for pattern in allow_patterns:
            for file in repositories[name].glob(pattern):
                shutil.copy(file, snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return repositories


def applied(base, adapter):
    return resolve(ModelConfig(str(base), adapter=str(adapter)))


def pinned(name, **keys):
    return JobModel(ModelConfig(str(name), **keys), CURRENT_RULES, fetch_weights=True).pinned()


def test_an_adapters_folder_finds_its_base(tiny_model, adapter, monkeypatch):
    monkeypatch.chdir(adapter.parent)
    assert pinned(adapter.name) == ModelConfig(str(tiny_model), adapter=str(adapter))
    assert pinned(tiny_model, adapter=adapter.name) == pinned(adapter.name)
    shutil.copy(tiny_model / "config.json", adapter)  # as some trainers do
    assert resolve(ModelConfig(adapter.name)).fingerprint() == applied(tiny_model, adapter).fingerprint()


def test_an_adapter_on_the_hub_finds_its_base_and_both_are_pinned(tiny_model, adapter, hub):
    expected = applied(tiny_model, adapter).fingerprint()
    hub |= {"us/base": tiny_model, "us/tuned": edit_config(adapter, base_model_name_or_path="us/base")}
    config = ModelConfig("us/base", COMMIT, adapter=f"us/tuned@{COMMIT}")
    assert pinned("us/tuned", revision="v1") == pinned("us/base", adapter="us/tuned@v1") == config
    assert resolve(config).fingerprint() == expected
    with pytest.raises(UsageError, match=r"model.adapter=us/tuned .* Revision Not Found"):
        pinned("us/base", adapter="us/tuned@v2")
    edit_config(adapter, revision="v2")
    with pytest.raises(UsageError, match=r"Cannot find the base .* Revision Not Found"):
        pinned("us/tuned")


def test_the_fingerprint_has_the_adapters_tensors_and_scales_and_not_its_place(tiny_model, saved, adapter):
    plain, first = resolve(ModelConfig(str(tiny_model))).fingerprint(), applied(tiny_model, saved).fingerprint()
    assert "adapter" not in plain
    assert first == plain | {"adapter": first["adapter"]}
    edit_config(adapter, base_model_name_or_path=None, lora_dropout=0.1, target_modules=".*(q|down)_proj")
    assert applied(tiny_model, adapter).fingerprint() == first
    hashes = {first["adapter"], applied(tiny_model, save_adapter(tiny_model, adapter, seed=1)).fingerprint()["adapter"]}
    for change in ({"lora_alpha": 9}, {"use_rslora": True}, {"alpha_pattern": {"q_proj": 1}}):
        hashes.add(applied(tiny_model, edit_config(adapter, **change)).fingerprint()["adapter"])
    assert len(hashes) == 5


def test_an_adapters_hash_is_fixed_since_stored_runs_have_it(tmp_path):
    (tmp_path / "adapter_model.safetensors").write_bytes(b"tensors")
    config = read_lora_config({"peft_type": "LORA", "rank_pattern": {"q_proj": 2}, "modules_to_save": ["b", "a"]})
    tensors = hashlib.sha256(hashlib.sha256(b"tensors").hexdigest().encode()).hexdigest()
    text = f'["{tensors}", [8, 8.0, {{"q_proj": 2}}, {{}}, false], [["a", "b"], [], {{"embed_tokens": []}}]]'
    assert Adapter(Source("", tmp_path, None), config).sha256() == hashlib.sha256(text.encode()).hexdigest()


def test_a_tokenizer_beside_the_adapter_is_used_with_its_template_and_its_end_token(tiny_model, adapter):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template, tokenizer.eos_token = "Q: {{ messages[0].content }}", "<|user|>"
    tokenizer.save_pretrained(adapter)
    model = JobModel(ModelConfig(str(tiny_model), adapter=str(adapter)), CURRENT_RULES, fetch_weights=True)
    assert model.tokenizer.get_chat_template() == tokenizer.chat_template
    assert model.checkpoint.end_tokens == (1, 3)
    assert model.fingerprint["chat_template"] != resolve(ModelConfig(str(tiny_model))).fingerprint()["chat_template"]
    assert model.pinned().name == str(tiny_model)


def test_an_adapter_beside_weights_is_applied_only_when_asked(tiny_model, adapter):
    expected = applied(tiny_model, adapter).fingerprint()
    shutil.copytree(tiny_model, adapter, dirs_exist_ok=True)
    with pytest.raises(UsageError, match=r"has adapter_model.safetensors, so .* set model.adapter to it as well"):
        resolve(ModelConfig(str(adapter)))
    assert applied(adapter, adapter).fingerprint() == expected


def test_what_is_no_base_or_no_adapter_is_refused(tiny_model, saved, adapter):
    for base, other, message in [
        (saved, adapter, "cannot be taken for a base model"),
        (tiny_model, tiny_model, "has no adapter_config.json"),
        (tiny_model, "/no/such/folder", "model.adapter=/no/such/folder is neither a folder nor a hub id"),
        (tiny_model, "", "model.adapter must be"),
    ]:
        with pytest.raises(UsageError, match=message):
            applied(base, other)
    for base, message in [(None, "names no base"), ("/gone", "Cannot find the base"), (str(adapter), "taken for a")]:
        with pytest.raises(UsageError, match=message):
            weights_of(edit_config(adapter, base_model_name_or_path=base))
    file = adapter / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UsageError, match="is damaged or incomplete"):
        applied(tiny_model, adapter)
    file.rename(adapter / "adapter_model.bin")
    with pytest.raises(UsageError, match=r"has no adapter_model.safetensors. .* safetensors files only"):
        applied(tiny_model, adapter)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"intermediate_size": 96}, r"down_proj.lora_A.weight has the shape \(4, 100\), where \(4, 96\) is needed"),
        ({"num_hidden_layers": 1}, "the model has no model.layers.1"),
        ({"num_hidden_layers": 3}, "its target_modules include model.layers.2.self_attn.q_proj, for which it has no"),
        ({"seed": 1}, "it was trained on .*, which has other weights"),
    ],
)
def test_an_adapter_for_another_base_is_refused(saved, tmp_path, other, message):
    with pytest.raises(UsageError, match=f"Cannot apply the adapter .*{message}"):
        applied(save_tiny(tmp_path, **other), saved)


def test_where_the_adapters_own_base_is_not_at_hand_the_names_are_compared(tiny_model, adapter, hub, caplog):
    caplog.set_level("WARNING", "pipeline")
    hub["us/Llama-1B"] = tiny_model
    for name in ("us/llama-1b", "unsloth/Meta-Llama-1B-unsloth-bnb-4bit", "/elsewhere/Llama-1B/", None):
        applied("us/Llama-1B", edit_config(adapter, base_model_name_or_path=name))
    assert not caplog.text
    edit_config(adapter, base_model_name_or_path="us/Llama-1B-Instruct")
    with pytest.raises(UsageError, match=r"it was trained on us/Llama-1B-Instruct. Make that model.name"):
        applied("us/Llama-1B", adapter)
    applied(tiny_model, adapter)  # a folder may have any name
    assert "Only the shapes show" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3' is not implemented"),
        ({"task_type": "SEQ_CLS"}, "task_type='SEQ_CLS' is not implemented"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights='pissa_niter_4' is not implemented"),
        ({"layer_replication": [[0, 2], [1, 2]]}, r"layer_replication=\[\[0, 2\], \[1, 2\]\] is not implemented"),
        ({"use_next_years_idea": True}, "use_next_years_idea=True is not implemented"),
        ({"r": 0}, "r must be a positive integer"),
        ({"r": 8}, r"has the shape \(4, 100\), where \(8, 100\) is needed"),
        ({"lora_alpha": "16"}, "lora_alpha must be a number"),
        ({"rank_pattern": {"(": 2}}, "in rank_pattern is no regular expression"),
        ({"alpha_pattern": ["q_proj"]}, "alpha_pattern must be an object"),
        ({"modules_to_save": "lm_head"}, "modules_to_save must be a list of names"),
        ({"trainable_token_indices": [-1]}, "trainable_token_indices must be lists of distinct token ids"),
        ({"use_dora": True}, "it lacks the lora_magnitude_vector of"),
    ],
)
def test_an_option_that_is_not_implemented_or_is_malformed_is_refused_by_name(tiny_model, adapter, change, message):
    with pytest.raises(UsageError, match=message):
        applied(tiny_model, edit_config(adapter, **change))


def test_every_option_of_peft_has_been_decided_on(saved):
    """One that PEFT adds is refused when it is set. This fails then, so that somebody reads what it does."""
    fields = json.loads((saved / "adapter_config.json").read_text())
    assert fields.keys() == peft.LoraConfig().to_dict().keys()
    refused = set()
    for name in fields.keys() - NO_EFFECT:
        try:
            read_lora_config(fields | {name: {"set": [1]}})
        except UsageError as error:
            refused |= {name} if "is not implemented. Merge" in str(error) else set()
    variants = {f"{name}_config" for name in ("arrow", "kasa", "megatron", "monteclora", "velora")}
    assert refused == variants | {"alora_invocation_tokens", "layer_replication", "use_bdlora", "use_qalora"}


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ({f"{QUERIES}.lora_B.weight": None}, "it lacks the lora_B of model.layers.0.self_attn.q_proj.weight"),
        ({f"{QUERIES}.lora_B.bias": torch.zeros(96)}, "the model has no model.layers.0.self_attn.q_proj.bias"),
        ({f"{QUERIES}.lora_magnitude_vector": torch.ones(96)}, "though use_dora is off"),
        ({f"{QUERIES}.lora_E": torch.ones(4)}, "it has .*lora_E, and the model has no"),
        ({f"{QUERIES}.lora_A.weight": torch.ones(4, 72, dtype=torch.int8)}, "is I8"),
    ],
)
def test_a_tensor_that_is_missing_or_would_go_unused_is_refused(tiny_model, adapter, added, message):
    file = adapter / "adapter_model.safetensors"
    save_file({name: tensor for name, tensor in (load_file(file) | added).items() if tensor is not None}, file)
    with pytest.raises(UsageError, match=message):
        applied(tiny_model, adapter)


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_lora_on_a_tied_head_or_embedding_is_refused(tmp_path, target):
    base = save_tiny(tmp_path / "base", tie_word_embeddings=True)
    with pytest.raises(UsageError, match=f"it has LoRA on .*{target}.weight, and the model ties"):
        applied(base, save_adapter(base, tmp_path / "adapter", target_modules=[target]))


def test_on_a_quantised_base_only_the_other_matrices_can_have_lora(tmp_path):
    source = save_small(tmp_path / "source", "qwen2")
    base, _ = quantize(source, tmp_path / "quantised", {r"mlp\..*weight": awq()})
    adapter = edit_config(save_adapter(source, tmp_path / "adapter"), base_model_name_or_path=None)
    with pytest.raises(UsageError, match=r"it changes model.layers.0.mlp.down_proj.weight, which is quantised"):
        applied(base, adapter)
    edit_config(save_adapter(source, adapter, target_modules=["q_proj"]), base_model_name_or_path=None)
    name = "model.layers.0.self_attn.q_proj.weight"
    assert torch.equal(*(weights_of(folder, adapter=str(adapter))[name] for folder in (base, source)))


def test_the_driver_checks_an_adapter_without_torch(saved):
    resolve(ModelConfig(str(saved)))  # so that its tokenizer is in the cache
    code = "from pipeline.model.checkpoint import *; import sys; resolve(ModelConfig(sys.argv[1])).fingerprint()"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules", saved], check=True)
