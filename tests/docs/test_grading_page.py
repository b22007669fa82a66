"""The function of docs/grading.md, as it is written there."""

import pytest

from pipeline.cli import main
from tests.support.grading import column
from tests.support.jobs import Jobs
from tests.support.manual import python_block


def test_the_own_function_takes_a_right_answer_that_is_a_text_or_a_number(tiny_model, tmp_path, monkeypatch):
    rows = [{"prompt": "a", "answer": answer} for answer in ("12", 12, 13)]
    run = Jobs(tiny_model, tmp_path).run(rows, "sampling.choices=[It is 12]", "sampling.max_tokens=20")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rewards.py").write_text(python_block("grading.md", "Your own function"))
    assert main(["grade", str(run.folder), "grader=python", "grader.function=rewards:brevity"]) == 0
    wanted = [right - len(row["token_ids"]) / 1000 for right, row in zip((1, 1, 0), run.rows, strict=True)]
    assert column(run.folder, "score") == pytest.approx(wanted)
