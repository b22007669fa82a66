"""The numerics cpu-1 and exact-1 are these bits, on every CPU. A change that moves them needs a new name."""

import pytest

from tests.support.families import FAMILIES, save_family
from tests.support.golden import hashes, model_hash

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
GOLDEN_EXACT = {
    "llama2": "099654b0957a1780",
    "llama3": "9fb66f065cdb0f36",
    "smollm2": "10e4408b80d87f3d",
    "mistral": "704f78ebe4cc7802",
    "qwen2": "64ad3babb09ede0d",
    "qwen3": "873fde8b4b656d1d",
    "qwen3_5": "0eccbfbf3a14de91",
    "qwen3_5_text": "5ab3539d4a1cd4c0",
    "qwen3_5_moe": "716f5317f87aedfd",
    "qwen3_5_moe_text": "ebe4943924da5ef8",
    "phi3": "d38d10210198add5",
    "phi4": "fba98758cd755b10",
    "gemma3": "56e65742b4d6f291",
    "gemma3-vision": "56e65742b4d6f291",
    "gemma4-small": "da4d9008c9f4fa47",
    "gemma4-experts": "36b7f29da864af24",
    "gpt-oss": "d1848ea6d042289c",
    "mistral-small": "7bfdc7e97630deb8",
    "ministral3": "956e2b7ca024e75a",
    "smollm3": "3125a8b8402203be",
    "granite": "ec145e72a3818995",
    "granitemoe": "d5c8ab1947d31bf2",
    "mixtral": "41bd7ac219b0a1f7",
    "qwen3_moe": "64e7f3e3cedbee7b",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in FAMILIES:
        save_family(folder / name, name)
    return folder


def test_this_cpu_gives_the_golden_bits(models):
    assert hashes(models) == GOLDEN


def test_this_cpu_gives_the_golden_bits_of_exact_1(models):
    assert {name: model_hash(models / name, quantize="int8") for name in FAMILIES} == GOLDEN_EXACT
