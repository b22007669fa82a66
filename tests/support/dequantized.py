"""Small models to quantise, and the log-probabilities that they have once their library has dequantised them."""

import tempfile
from pathlib import Path

import torch
import transformers

from pipeline.model.tensor_files import text_model_name
from reprise_kernels.quantized import as_integers
from tests.support.families import FAMILIES
from tests.support.formats import load_tensors, save_like
from tests.support.near_ties import RouterMargins
from tests.support.tiny import model_class, save_tiny

_WHOLE_GROUPS = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "hidden_size_per_layer_input": 32,
}
_NO_MATRICES = ("bias", "conv1d.weight")


def save_small(folder, name, **saving):
    """A family's tiny checkpoint, in float16, with widths that 32 divides and with logits of a real model's spread."""
    family, config = FAMILIES[name]
    text = {"hidden_size": 1, "intermediate_size": 1} | config.get("text_config", config)
    text |= {field: size for field, size in _WHOLE_GROUPS.items() if text.get(field)}
    text |= {"head_dim": 16} if text.get("head_dim") in (12, 40) else {}
    save_tiny(folder, family, **config | ({"text_config": text} if "text_config" in config else text))
    model = model_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder)
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if key.endswith(("embed_tokens.weight", "lm_head.weight")):
                weight /= 4
            elif family.startswith("gemma4") and key.endswith("k_norm.weight"):
                weight /= len(weight) ** 0.5  # only its norms scale its scores
    model.half().save_pretrained(folder, **saving)
    return folder


def reference_logprobs(source, dequantized, tokens, *, rounded):
    """[tokens, vocabulary] by transformers in float32, up to a router's first near tie.

    `dequantized` takes the place of the source's weights. The matrices that `rounded` names get exact-1's int8 values.
    """
    tensors = {name: tensor.float() for name, tensor in (load_tensors(source) | dequantized).items()}
    for name, tensor in tensors.items():
        if text_model_name(name) in rounded:
            tensors[name] = as_integers(tensor.flatten(0, -2)).dequantized().view(tensor.shape)
    with tempfile.TemporaryDirectory() as scratch:
        reference = save_like(source, Path(scratch, "model"), tensors)
        kind = model_class(transformers.AutoConfig.from_pretrained(reference))
        model = kind.from_pretrained(reference, dtype=torch.float32, attn_implementation="eager")
        with torch.no_grad(), RouterMargins() as routers:
            return model(torch.tensor([tokens])).logits[0].log_softmax(1)[: routers.first_tie()]


def rounded_matrices(checkpoint):
    """Those that exact-1 does not take as they are stored."""
    shapes = checkpoint.architecture.shapes() if checkpoint.exact else {}
    matrices = {name for name, shape in shapes.items() if len(shape) > 1 and not name.endswith(_NO_MATRICES)}
    return matrices - {name for name, matrix in checkpoint.quantized.items() if matrix.scheme.kind != "fp8"}
