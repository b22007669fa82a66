"""The numerics cpu-1 is these bits, on every CPU. A change that moves them needs a new name for the numerics."""

from tests.support.families import FAMILIES, save_family
from tests.support.golden import hashes

GOLDEN = {
    "noise": "82a356ff6a37886c",
    "halves": "82613c663695f212",
    "gemma3": "6007d36782efde2d",
    "granite": "2df2400879ed8dcf",
    "granitemoe": "7ca741cf84ef97ce",
    "llama2": "d25df3f1020b7ffb",
    "llama3": "f21273f45548a6e2",
    "mistral": "5662cd378d62b968",
    "mixtral": "f37515c962ef9b9e",
    "phi3": "ec03fabb8618c4c4",
    "phi4": "4076a1872025f237",
    "qwen2": "806a345e75403e4f",
    "qwen3": "94f79ba2ba3d2ac6",
    "qwen3_moe": "881e7e01ddd9ad1a",
    "qwen3_5": "5a3f5eaf298afaa6",
    "qwen3_5_moe": "de63ade00c94c824",
    "qwen3_5_moe_text": "4c67bb5cad082d45",
    "qwen3_5_text": "0382ebec15bd45f6",
    "smollm2": "9c2f67a989c87378",
    "smollm3": "86ff5aa49dc9971b",
    "gemma3-vision": "6007d36782efde2d",
    "mistral-small": "8c97d89fb6c5d14f",
    "ministral3": "b66f123c845a4922",
    "gemma4-experts": "33ccd9b02468ed14",
    "gemma4-small": "202455d8ebd145ab",
    "gpt-oss": "eb29cc27c8aafe52",
}


def test_this_cpu_gives_the_golden_bits(tmp_path):
    for name in FAMILIES:
        save_family(tmp_path / name, name)
    assert hashes(tmp_path) == GOLDEN
