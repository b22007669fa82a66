"""`make gpu-check` in a small form, so that it still works on the day that a GPU is at hand."""

import os
import re
from pathlib import Path

import pytest
import torch

from benchmarks.gpu import check
from benchmarks.gpu.shapes import LLAMA_8B, Scale
from tests.support import faulty_stages
from tests.support.interpreter import InterpretedGpu

SIZES = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
TINY = LLAMA_8B | SIZES | {"num_attention_heads": 2, "num_key_value_heads": 1}
SMALL = Scale(
    config=TINY,
    other_models={},  # tests/long runs them
    exact_jobs=(("Dense", TINY | {"num_hidden_layers": 1}, ("GPTQ in act-order",)),),
    tests=("test_kv.py",),
    sanitized_tests=("test_kv.py",),
    samples=4,
    long_prompt=20,
    matmul_rows=(1, 20),
    quantized_rows=(3,),
    timed_storages=("NVFP4", "FP8"),
    attention=((2, 20, 1), (2, 0, 9)),
    batches=(1, 2),
    profiled_batches=(),
    soak_shares=(1,),
    variants=("short_attention",),
    prompt=10,
    output=4,
    uncached_bytes=6000,  # two layers of attention, and two copies of the smallest weight
    repeats=1,
    runs=1,
)


def stages(*names):
    return {name: check.STAGES[name] for name in names}


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("tests", "2 passed"),
        ("tensor-cores", "the same bits in 1024 of 1024 sums"),
        ("contract", "no graphs: equal"),
        ("exact", r"\| experts \| float16 \| (\w+) \| \1 \|(.|\n)*\| Dense \| GPTQ in act-order \| equal \|"),
        ("quantized", r"\| NVFP4 \| 3 x 64 x 192 \|(.|\n)*\| FP8 \| 3 x 96 x 64 \|"),
        ("soak", r"\| 2 \| 3 \| \d+ \| 0 \|"),
        ("kernels", r"\| gate and up \| 20 x 64(.|\n)*\| attention \|(.|\n)*target of 90%"),
        ("throughput", r"\| 2 \|(.|\n)*target of 75%"),
        ("transformers", r"\| 2 \|"),
        ("variants", r"\| short_attention=True \|.*(wins|loses|ties)(.|\n)*The fastest"),
    ],
)
@pytest.mark.long
def test_a_stage_passes_alone_and_leaves_its_report(tmp_path, stage, expected):
    failed = check.check(stages(stage), InterpretedGpu, SMALL, tmp_path)
    report = (tmp_path / f"{stage}.md").read_text()
    assert failed == [], report
    assert re.search(expected, report)


@pytest.mark.parametrize(
    ("stage", "open_device", "expected"),
    [
        ("kernels", faulty_stages.WrongAttention, "FAILED: attention of 2 x (20 + 1) is far from torch's"),
        ("soak", faulty_stages.NormThatSeesTheBatch, "completions have other tokens or log-probabilities"),
    ],
)
@pytest.mark.long
def test_a_broken_kernel_fails_the_check(tmp_path, stage, open_device, expected):
    assert check.check(stages(stage), open_device, SMALL, tmp_path) == [stage]
    assert expected in (tmp_path / f"{stage}.md").read_text()


@pytest.mark.long
def test_a_crash_or_a_hang_loses_only_its_stage_and_not_what_that_had_printed(tmp_path):
    broken = {"crash": check.Stage(faulty_stages.crash, 60), "hang": check.Stage(faulty_stages.hang, 10)}
    assert check.check(broken | stages("tensor-cores"), InterpretedGpu, SMALL, tmp_path) == ["crash", "hang"]
    assert re.search(r"so far\n\nAfter \d+ s: FAILED: exit status -9", (tmp_path / "crash.md").read_text())
    assert re.search(r"so far\n\nAfter \d+ s: FAILED: out of time", (tmp_path / "hang.md").read_text())
    assert (tmp_path / "sums-sm90.npz").exists()


@pytest.mark.parametrize(("status", "failed"), [(0, []), (1, ["memcheck", "racecheck"])])
def test_the_sanitizers_verdict_is_the_stages(tmp_path, monkeypatch, status, failed):
    program = tmp_path / "compute-sanitizer"
    program.write_text(f"#!/bin/sh\nexit {status}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert check.STAGES["sanitizer"].run(None, SMALL) == [f"compute-sanitizer's {tool}" for tool in failed]


def test_the_full_form_names_only_tests_that_exist():
    for test in Scale().tests + Scale().sanitized_tests:
        file, _, function = test.partition("::")
        assert f"def {function}" in Path(__file__).with_name(file).read_text()


def test_without_a_gpu_it_says_so_and_exits_2(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert check.main([]) == 2
    assert "sees no GPU" in capsys.readouterr().err
