"""Adapters that PEFT saves, and the check of ours against PEFT's own merge."""

import json
import warnings

import peft
import torch

from pipeline.model.checkpoint import resolve
from pipeline.model.model_config import ModelConfig
from tests.support.new_weights import in_transformers, save_beside


def save_adapter(base, folder, *, seed=0, tokens=None, **options):
    """With all that PEFT would train moved at random. `tokens` resizes the vocabulary first."""
    torch.manual_seed(seed)
    model = _resized(in_transformers(base), tokens)
    with warnings.catch_warnings(action="ignore"):  # of ties, and of embeddings that it saves too
        model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options))
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += torch.randn(weight.shape) / 16
        model.save_pretrained(folder)
    return folder


def _resized(model, tokens):
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    return model


def merged_by_peft(base, adapter, tokens=None):
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(_resized(in_transformers(base), tokens), adapter).merge_and_unload()


def edit_config(adapter, **changes):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return adapter


def weights_of(name, **keys):
    checkpoint = resolve(ModelConfig(str(name), **keys))
    read = checkpoint.reader()
    return {name: read(name, shape) for name, shape in checkpoint.architecture.shapes().items()}


def check_against_peft(base, adapter, scratch, tokens=None):
    """PEFT sums in float32 and we exactly, so a weight that lies near a tie may round to its neighbour.

    Returns the share of the weights that do so in bfloat16.
    """
    theirs = weights_of(save_beside(merged_by_peft(base, adapter, tokens), base, scratch / "merged"))
    ours, plain = weights_of(base, adapter=str(adapter)), weights_of(base)
    assert ours.keys() == theirs.keys()
    for name, weight in ours.items():
        torch.testing.assert_close(weight, theirs[name], rtol=4 * torch.finfo(weight.dtype).eps, atol=1e-6)
    assert any(not torch.equal(ours[name], plain[name]) for name in plain)
    moved = sum((ours[name].bfloat16() != theirs[name].bfloat16()).sum().item() for name in ours)
    share = moved / sum(weight.numel() for weight in ours.values())
    assert share < 2e-4
    return share
