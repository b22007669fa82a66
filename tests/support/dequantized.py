"""How far a quantised checkpoint's log-probabilities are from those of its library's dequantised model."""

import torch
import transformers

from tests.support.families import FAMILIES, logits_of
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
_NEAR_TIE = 0.01  # between a router's logits: what rounding its weights to int8 can move them by


def save_small(folder, name, **saving):
    """A family's tiny checkpoint, with widths that 32 divides and with logits of a real model's spread."""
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
    model.save_pretrained(folder, **saving)
    return folder


def errors_against(source, dequantized, folder, tokens, **settings):
    """[tokens, vocabulary], up to a router's first near tie. `dequantized` takes the place of the source's weights."""
    tensors = {name: tensor.float() for name, tensor in (load_tensors(source) | dequantized).items()}
    reference = save_like(source, folder.with_name(f"{folder.name}-dequantised"), tensors)
    kind = model_class(transformers.AutoConfig.from_pretrained(reference))
    model = kind.from_pretrained(reference, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad(), RouterMargins() as routers:
        expected = model(torch.tensor([tokens])).logits[0].log_softmax(1)
    return (logits_of(folder, tokens, **settings).log_softmax(1) - expected).abs()[: routers.first_tie(_NEAR_TIE)]
