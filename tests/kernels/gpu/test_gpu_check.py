"""`make gpu-check` in a small form, so that it still works on the day that a GPU is at hand."""

import torch

from benchmarks.gpu import check
from benchmarks.gpu.shapes import LLAMA_8B, Scale

SIZES = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
SMALL = Scale(
    config=LLAMA_8B | SIZES | {"num_attention_heads": 2, "num_key_value_heads": 1},
    tests=("cache",),
    samples=4,
    long_prompt=20,
    matmul_rows=(1, 20),
    attention=((2, 20, 1), (2, 0, 9)),
    batches=(1, 2),
    prompt=10,
    output=4,
    uncached_bytes=0,
    repeats=1,
)


def test_the_small_form_passes_and_reports_every_part(engine_gpu, capfd):
    assert check.check(engine_gpu, 1e9, SMALL) == []
    report = capfd.readouterr().out
    for expected in ("2 passed", "no graphs: equal", "| gate and up | 20 x 64", "| attention |", "| 2 |", "target of"):
        assert expected in report


def test_without_a_gpu_it_says_so_and_exits_2(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert check.main() == 2
    assert "sees no GPU" in capsys.readouterr().err
