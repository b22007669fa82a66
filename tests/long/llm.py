"""`LLM` and lm-eval on the real model, and a thousand calls of a tiny one: `pytest -s tests/long/llm.py`."""

import json
import os
import subprocess
import sys

import pytest
import torch
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.llm_calls import resident_bytes_by_call
from benchmarks.lm_eval_speed import difference_per_token
from benchmarks.lm_eval_tasks import answers, make_task, mt_bench_turns
from pipeline.model.model_config import ModelConfig
from reprise import LLM
from reprise.lm_eval import RepriseLM
from tests.support.jobs import ROOT
from tests.support.manual import python_block

MODEL = ModelConfig().name


@pytest.fixture(scope="module")
def back_ends():
    ours = [RepriseLM(MODEL, device="cpu", batch_size=size, max_length=96) for size in (1, 64)]
    return *ours, HFLM(MODEL, dtype="float32", device="cpu", max_length=96)


@pytest.mark.parametrize(
    ("name", "chat"), [("choice", False), ("choice", True), ("perplexity", False), ("generation", False)]
)
def test_lm_eval_agrees_with_hf_and_is_bit_equal_at_batch_sizes_1_and_64(back_ends, name, chat):
    questions = mt_bench_turns(6)
    alone, batched, hf = (answers(model, make_task(name, questions), apply_chat_template=chat) for model in back_ends)
    assert alone == batched
    largest = difference_per_token(back_ends[0], batched, hf)
    print(f"{name}: at most {largest:.4f} a token")
    assert largest < 0.02


def test_the_manuals_loop_repeats_and_ends_as_a_fresh_model_on_its_saved_weights(tmp_path, capsys):
    def outputs(llm):
        return llm.generate(["Name a river."], n=2, max_tokens=12, logprobs=2), llm.score([("One, two,", " three")])

    runs = []
    for _ in range(2):
        names = {}
        exec(python_block("python.md", "A training loop"), names)
        runs.append(capsys.readouterr().out)
    assert runs[0] == runs[1]
    assert len(runs[0].splitlines()) == 3
    names["model"].save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(tmp_path)
    with LLM(MODEL) as llm, LLM(tmp_path) as fresh:
        before = outputs(llm)
        llm.load_weights(names["model"].state_dict().items())
        assert outputs(llm) == outputs(fresh) != before


def test_memory_is_flat_over_a_thousand_calls(tiny_model):
    weights = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32).state_dict()
    with LLM(tiny_model, keys={"engine.device": "cpu", "engine.kv_cache_gb": 0.001}) as llm:
        readings = resident_bytes_by_call(llm, weights, 1200)
    assert readings[-1] - readings[199] < 2 << 20


def test_lm_evals_own_command_finds_the_back_end(tiny_model, tmp_path):
    rows = [{"question": f"Is {number} odd?", "right": number % 2} for number in range(4)]
    (tmp_path / "odd.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": "odd", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "odd.jsonl"}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "question", "doc_to_choice": ["no", "yes"], "doc_to_target": "right"}
    (tmp_path / "odd.yaml").write_text(json.dumps(task))
    env = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/kernels", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
    env |= {"HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    words = ["--model", "reprise", "--model_args", f"pretrained={tiny_model},drafter=none", "--batch_size", "auto"]
    words += ["--tasks", "odd.yaml", "--apply_chat_template", "--output_path", "out"]
    subprocess.run([sys.executable, "-m", "reprise.lm_eval", *words], cwd=tmp_path, env=env, check=True)
    results = json.loads(next(tmp_path.glob("out/*/results_*.json")).read_text())
    assert results["n-samples"]["odd"]["effective"] == 4
    assert results["config"]["model_fingerprint"]["weights"] == LLM(tiny_model).weights_hash
