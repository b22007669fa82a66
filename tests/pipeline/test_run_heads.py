"""`drafter=mtp` and `drafter=eagle3` in whole jobs."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.heads import DRAFT_VOCABULARY, KINDS, fitted
from tests.support.jobs import Jobs
from tests.support.tiny import save_tiny

ROWS = [{"prompt": f"Question {number}"} for number in range(4)]
UNUSED_HEAD = "has a prediction head, which is not in use"


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_gives_the_digest_of_no_drafter_alone_and_with_the_suffix_cache(tmp_path, kind):
    pair = fitted(kind)
    jobs, words = Jobs(pair.model, tmp_path), ["sampling.n=2", "sampling.temperature=1"]
    plain = jobs.run(ROWS, *words, "drafter=none")
    words += [*pair.words, "drafter.adaptive=false", "drafter.max_draft=4"]
    alone = jobs.run(ROWS, *words)
    both = jobs.run(ROWS, *words, "drafter.suffix=true", f"drafter.warm_from=[{plain.folder}]")
    assert alone.summary["digest"] == both.summary["digest"] == plain.summary["digest"]
    assert 0 < alone.summary["num_accepted_tokens"] < both.summary["num_accepted_tokens"]


def test_the_log_tells_of_a_head_that_is_not_in_use(tmp_path, tiny_model, capfd):
    for model, drafter, told in [
        (fitted("mtp").model, "none", 1),
        (fitted("mtp").model, "mtp", 0),
        (tiny_model, "none", 0),
    ]:
        Jobs(model, tmp_path).run(ROWS[:1], f"drafter={drafter}", folder=tmp_path / f"{drafter}-{told}")
        assert capfd.readouterr().err.count(UNUSED_HEAD) == told


def test_a_dry_run_needs_no_weights_to_accept_mtp(tmp_path):
    model = shutil.copytree(fitted("mtp").model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    Jobs(model, tmp_path).run(ROWS, "drafter=mtp", "dry_run=true")


def test_a_dry_run_needs_no_weights_of_an_eagle3_head_or_a_draft_model(tmp_path):
    pair = fitted("eagle3")
    for drafter, folder in [("eagle3", pair.head_folder), ("model", pair.model)]:
        bare = shutil.copytree(folder, tmp_path / drafter, ignore=shutil.ignore_patterns("*.safetensors"))
        jobs, words = Jobs(pair.model, tmp_path), [f"drafter={drafter}", f"drafter.name={bare}"]
        jobs.run(ROWS, *words, "dry_run=true")
        jobs.run(ROWS, *words, expect=2)


def changed(folder, to, config=(), layer=(), tensors=()):
    """A copy with other fields and tensors. None removes one."""
    shutil.copytree(folder, to)
    fields = json.loads((to / "config.json").read_text()) | dict(config)
    fields.get("transformer_layer_config", fields).update(layer)
    (to / "config.json").write_text(json.dumps({key: value for key, value in fields.items() if value is not None}))
    stored = load_file(folder / "model.safetensors") | dict(tensors)
    save_file({name: value for name, value in stored.items() if value is not None}, to / "model.safetensors")
    return to


def refusal(jobs, capfd, *words):
    folder = jobs.run(ROWS, *words, expect=2).folder
    assert not folder.exists()
    return capfd.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer": {"mtp_num_hidden_layers": 0}}, "mtp_num_hidden_layers=0"),
        ({"tensors": {"mtp.norm.weight": None}}, "lack mtp.norm.weight"),
        ({"tensors": {"mtp.fc.weight": torch.zeros(72, 72)}}, "config.json gives (72, 144)"),
        ({"tensors": {"mtp.embed_tokens.weight": torch.zeros(2, 2)}}, "include mtp.embed_tokens.weight"),
    ],
)
def test_a_broken_prediction_head_is_refused(tmp_path, capfd, change, message):
    model = changed(fitted("mtp").model, tmp_path / "model", **change)
    assert message in refusal(Jobs(model, tmp_path), capfd, "drafter=mtp")


def test_mtp_is_refused_for_a_checkpoint_with_no_head(tmp_path, tiny_model, capfd):
    assert "model_type is llama, and only Qwen3.5" in refusal(Jobs(tiny_model, tmp_path), capfd, "drafter=mtp")
    whole = fitted("mtp").model
    names = [name for name in load_file(whole / "model.safetensors") if name.startswith("mtp.")]
    headless = changed(whole, tmp_path / "model", tensors=dict.fromkeys(names))
    assert "have no prediction head" in refusal(Jobs(headless, tmp_path), capfd, "drafter=mtp")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"hidden_size": 48}, "a hidden size of 72, and this one has 48"),
        ({"vocab_size": 400}, "a vocabulary of 291, and this one has 400"),
        ({"num_hidden_layers": 1}, "layers [0, 1, 2]"),
    ],
)
def test_an_eagle3_head_for_another_target_is_refused(tmp_path, capfd, target, message):
    jobs = Jobs(save_tiny(tmp_path / "model", **target), tmp_path)
    assert message in refusal(jobs, capfd, "drafter=eagle3", f"drafter.name={fitted('eagle3').head_folder}")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"config": {"speculators_model_type": None}}, "not in the layout of speculators"),
        ({"config": {"speculators_model_type": "dflash"}}, "'dflash', and only 'eagle3'"),
        ({"config": {"draft_vocab_size": "many"}}, "draft_vocab_size must be a positive integer"),
        ({"config": {"eagle_aux_hidden_state_layer_ids": 3}}, "missing or malformed field"),
        ({"config": {"eagle_aux_hidden_state_layer_ids": [0, 1]}}, "config.json gives (72, 144)"),
        ({"config": {"fc_norm": True}}, "lack fc_norm.0.weight"),
        ({"layer": {"model_type": "gemma2"}}, "model_type 'gemma2' is not implemented"),
        ({"layer": {"mlp_bias": True}}, "mlp_bias=True is not implemented"),
        ({"tensors": {"d2t": None}}, "needs a tensor d2t of 240 integers"),
        ({"tensors": {"d2t": torch.full((DRAFT_VOCABULARY,), 100)}}, "240 different tokens among the target's 291"),
        ({"tensors": {"lm_head.weight": None}}, "lack lm_head.weight"),
        ({"tensors": {"mask_hidden": torch.zeros(2)}}, "include mask_hidden"),
    ],
)
def test_a_broken_eagle3_checkpoint_is_refused(tmp_path, capfd, change, message):
    pair = fitted("eagle3")
    head = changed(pair.head_folder, tmp_path / "head", **change)
    assert message in refusal(Jobs(pair.model, tmp_path), capfd, "drafter=eagle3", f"drafter.name={head}")


def test_an_eagle3_head_that_names_another_target_of_the_same_sizes_gets_a_warning(tmp_path, capfd):
    pair = fitted("eagle3")
    other = {"speculators_config": {"verifier": {"name_or_path": "acme/other-8b"}}}
    jobs = Jobs(pair.model, tmp_path)
    for head, warnings in [(pair.head_folder, 0), (changed(pair.head_folder, tmp_path / "head", other), 1)]:
        jobs.run(ROWS, "drafter=eagle3", f"drafter.name={head}", "dry_run=true")
        assert capfd.readouterr().err.count("was trained for") == warnings


def test_a_key_of_the_suffix_cache_is_refused_while_that_is_off(tmp_path, capfd):
    jobs = Jobs(fitted("mtp").model, tmp_path)
    assert "Add drafter.suffix=true" in refusal(jobs, capfd, "drafter=mtp", "drafter.max_tokens=5")
