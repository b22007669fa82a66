"""Under exact-1 a job's bytes are the same on a CPU and on the Triton kernels. `tests/long` has every family."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from pipeline.verify import main as verify
from tests.support.exact_jobs import ROWS, WORDS, on
from tests.support.families import save_family
from tests.support.jobs import Jobs
from tests.support.tiny import tiny_tokenizer

pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [("llama2", "cpu", "ampere"), ("qwen3_5_moe_text", "hopper", "cpu")],
)
@pytest.mark.long
def test_a_run_begun_on_one_device_is_resumed_and_verified_on_the_other(tmp_path, capsys, family, first, second):
    jobs, job = Jobs(save_family(tmp_path / "model", family), tmp_path), (ROWS[::-1], *WORDS, "output.shard_rows=1")
    with on(first) as words:
        run = jobs.run(*job, *words)
    parts, summary = run.parts, run.summary
    (run.folder / "data/part-00000000.parquet").unlink()
    with on(second) as words:
        jobs.run(*job, *words, folder=run.folder)
        assert (run.parts, run.summary["digest"]) == (parts, summary["digest"])
        assert ("Triton" if first == "cpu" else "numba kernels") in capsys.readouterr().err.rpartition("is ready")[2]
        assert verify([str(run.folder), f"--device={'cpu' if second == 'cpu' else 'cuda'}"]) == 0
    assert "bit for bit" in capsys.readouterr().out


@pytest.mark.parametrize("device", ["cpu", "hopper"])
def test_an_activation_that_is_not_finite_fails_its_row_alone(tmp_path, device):
    model = save_family(tmp_path / "model", "granite")
    jobs, rows = Jobs(model, tmp_path), [{"prompt": prompt} for prompt in ("a!b", "ab", "a?b")]
    sound = jobs.run(rows, *WORDS).rows[1]
    weights = load_file(model / "model.safetensors")
    # Granite multiplies an embedding by 1.5, which takes the second to infinity.
    for token, value in zip(tiny_tokenizer().convert_tokens_to_ids(["!", "?"]), (torch.nan, 3e38), strict=True):
        weights["model.embed_tokens.weight"][token, 5] = value
    save_file(weights, model / "model.safetensors")
    with on(device) as words:
        found = jobs.run(rows, *WORDS, *words, expect=3).rows
    assert [(row["error"] or "").partition(":")[0] for row in found] == ["logits_not_finite", "", "logits_not_finite"]
    assert found[1] == sound
