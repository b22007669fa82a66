import json
import os
import random
import shutil
import subprocess
import sys

import pytest
import transformers

from pipeline.data.chat import Renderer
from pipeline.model.files import locate
from pipeline.model.model_config import ModelConfig
from pipeline.model.tokenizer import Tokenizer, load_tokenizer
from tests.support.jobs import ROOT

PIECES = [*"aeht 12345\n\t.'é😀日", "e\u0301", "the", "  ", "<|end|>", "<|start|>", "<|im_end|>", "<FILL_ME>"]
CHAT = [{"role": "user", "content": " Grüße, 12345!\n"}]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def change(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def assert_same_as_transformers(folder):
    theirs, chance = transformers.AutoTokenizer.from_pretrained(folder), random.Random(0)
    load_tokenizer(folder)
    ours = load_tokenizer(folder)
    for _ in range(100):
        text = "".join(chance.choices(PIECES[:-1], k=chance.randrange(30)))
        for special in (False, True):
            tokens = theirs.encode(text, add_special_tokens=special)
            assert ours.encode(text, add_special_tokens=special) == tokens
            assert ours.backend_tokenizer.decode(tokens) == theirs.backend_tokenizer.decode(tokens)
    assert Renderer(ours, {}).chat(CHAT).tokens == theirs.apply_chat_template(
        CHAT, add_generation_prompt=True, return_dict=False
    )
    assert (len(ours), ours.get_vocab()) == (len(theirs), theirs.get_vocab())
    for name in ("added_tokens_decoder", "special_tokens_map", "bos_token", "eos_token_id"):
        assert getattr(ours, name) == getattr(theirs, name)
    return ours


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("llama", "PreTrainedTokenizerFast"),
        ("llama", "LlamaTokenizer"),
        ("llama", "GPT2Tokenizer"),
        ("mistral", "LlamaTokenizer"),
        ("qwen2", "Qwen2Tokenizer"),
        ("qwen3", "Qwen2Tokenizer"),
        ("phi3", "GPT2Tokenizer"),
        ("smollm3", "PreTrainedTokenizerFast"),
        ("gemma3_text", "GemmaTokenizer"),
    ],
)
def test_each_familys_cached_tokenizer_is_the_one_that_transformers_builds(model, family, kind):
    (model / "config.json").write_text(json.dumps({"model_type": family}))
    change(model / "tokenizer_config.json", tokenizer_class=kind, unk_token="<|system|>")
    assert type(assert_same_as_transformers(model)) is Tokenizer


def test_so_is_the_real_models():
    assert_same_as_transformers(locate(ModelConfig().name, None, "model.name")[0])


@pytest.mark.parametrize(
    ("file", "fields"),
    [
        ("tokenizer_config.json", {"split_special_tokens": True}),
        ("tokenizer_config.json", {"bos_token": "<|user|>"}),
        ("config.json", {"model_type": "qwen2"}),
        (
            "tokenizer.json",
            {"truncation": {"max_length": 4, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}},
        ),
    ],
)
def test_a_changed_file_is_not_answered_from_the_cache(model, cache, file, fields):
    load_tokenizer(model)
    change(model / file, **fields)
    assert_same_as_transformers(model)
    assert len(list(cache.rglob("*.json"))) == 2


def test_a_tokenizer_that_encodes_in_python_is_left_to_transformers(model):
    change(model / "tokenizer_config.json", tokenizer_class="CodeLlamaTokenizer")
    change(model / "config.json", model_type="code_llama")
    load_tokenizer(model)
    assert type(load_tokenizer(model)).__name__ == "CodeLlamaTokenizer"


def test_a_damaged_or_unwritable_cache_changes_nothing(model, cache):
    load_tokenizer(model)
    (file,) = cache.rglob("*.json")
    file.write_text(file.read_text()[:100])
    assert_same_as_transformers(model)
    shutil.rmtree(cache)
    cache.write_text("a file, where a folder should be")
    assert_same_as_transformers(model)


def test_a_warm_driver_checks_a_job_without_torch_or_transformers(jobs):
    load_tokenizer(jobs.model)
    words = jobs.words([{"prompt": "Hi"}], "dry_run=true", "engine.device=auto", folder=jobs.new_folder())
    code = "import sys, pipeline.run; assert pipeline.run.main() == 0; print(*sys.modules)"
    env = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/kernels"}
    loaded = subprocess.check_output([sys.executable, "-c", code, *words], env=env, text=True).split()
    assert "pipeline.model.tokenizer" in loaded
    assert not {"torch", "transformers", "numba"}.intersection(loaded)
