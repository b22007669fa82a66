"""Tiny checkpoints with seeded random weights, saved by transformers itself."""

import copy

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
SPECIAL = ["<|start|>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
START, END = 0, 1
MERGES = [(a, b) for a in "Ġetao" for b in "nsreht"]
VOCABULARY = len(SPECIAL) + 256 + len(MERGES)
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "bos_token_id": START,
    "eos_token_id": END,
    "pad_token_id": None,
}


def tiny_tokenizer():
    """Bytes and a few pairs. Like Llama's, it adds a start token, and so does its chat template."""
    pieces = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in MERGES]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, MERGES))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    core.post_processor = processors.TemplateProcessing(single="<|start|> $A", special_tokens=[("<|start|>", START)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|start|>", eos_token="<|end|>", chat_template=TEMPLATE
    )


def sentencepiece():
    """Like Llama 2's: bytes for what it has no piece for, and a space before each text."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    return transformers.LlamaTokenizer({piece: i for i, piece in enumerate(pieces)}, [("▁", "a"), ("a", "b")])


def model_class(config):
    multimodal = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


def save_tiny(folder, family="llama", *, seed=0, dtype=torch.bfloat16, max_shard_size="1GB", **config):
    """Write a model and its tokenizer. The weights come from integers, so they are the same on every machine.

    A multimodal family takes a `text_config` and a `vision_config`.
    """
    if "text_config" in config:
        config["text_config"] = SHAPE | config["text_config"]
    else:
        config = SHAPE | config
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(config))
    model = model_class(config).from_config(config)
    bits = np.random.PCG64(seed)
    with torch.no_grad():
        for name, weight in sorted(model.named_parameters()):
            values = torch.from_numpy((bits.random_raw(weight.numel()) % 255).astype("f4") - 127).view(weight.shape)
            if "norm" in name:
                adds_one = family.startswith(("gemma3", "qwen3_5")) and "linear_attn" not in name
                weight.copy_(values / 512 + (not adds_one))
            elif name.endswith(("sinks", "router.scale", "per_expert_scale")):
                weight.copy_(values / 64 + 2)
            elif name.endswith("A_log"):
                weight.copy_(values / 64 - 3)  # so that a recurrent state lasts for tens of tokens
            else:
                weight.copy_(values / (128 if "embed" in name or "lm_head" in name else 512))
        for name, scalar in sorted(model.named_buffers()):
            if name.endswith("layer_scalar"):
                scalar.fill_((32 + bits.random_raw() % 64) / 64)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    tiny_tokenizer().save_pretrained(folder)
    return folder
