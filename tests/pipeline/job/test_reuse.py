import shutil

import pytest

from pipeline.engine.engine import Engine
from tests.support.jobs import questions
from tests.support.tiny import save_tiny


@pytest.fixture
def asked(monkeypatch):
    """The (row, child, turn) of every request that reaches an engine."""
    keys, submit = [], Engine.submit

    def recording(self, request, **options):
        keys.extend([tuple(request.key[1:])] if request.key else [])
        submit(self, request, **options)

    monkeypatch.setattr(Engine, "submit", recording)
    return keys


def test_a_grown_run_equals_one_made_from_nothing_and_generates_only_what_is_new(jobs, asked, capsys):
    q0, q1, q2, q3, q4 = questions(5, turns=2)
    old = jobs.run([q0, q1, q2, q3 | {"turns": [""]}], "sampling.n=2", "sampling.logprobs=2", expect=3)
    rows = [q4, q0, q1 | {"turns": [q1["turns"][0], "Another"]}, q2 | {"sampling": {"top_k": 5}}, q3]
    job = (rows, "sampling.n=3", "sampling.logprobs=2", "output.shard_rows=2")
    fresh = jobs.run(*job)
    everything, asked[:] = set(asked), []
    grown = jobs.run(*job, f"output.reuse={old.folder}")
    assert (grown.summary["digest"], grown.parts) == (fresh.summary["digest"], fresh.parts)
    assert everything - set(asked) == {(1, 0, 0), (1, 0, 1), (1, 1, 0), (1, 1, 1), (2, 0, 0), (2, 1, 0)}
    assert "Reused: 6 of the completions" in capsys.readouterr().out
    assert grown.manifest["fingerprint"] == fresh.manifest["fingerprint"]
    shutil.rmtree(old.folder)
    jobs.run(*job, f"output.reuse={old.folder}", folder=grown.folder)


def test_several_runs_serve_also_unfinished_but_a_damaged_part_does_not(jobs, asked):
    rows = questions(3)
    first, second = jobs.run(rows[:2], "output.shard_rows=1"), jobs.run(rows[2:])
    expected = first.outputs() | second.outputs()
    (second.folder / "summary.json").unlink()
    (first.folder / "data/part-00000001.parquet").write_bytes(b"damaged")
    asked.clear()
    assert jobs.run(rows, f"output.reuse=[{first.folder},{second.folder}]").outputs() == expected
    assert asked == [(1, 0, 0)]


def test_nothing_is_copied_when_anything_that_decides_a_completion_differs(jobs, asked, tmp_path, capsys):
    rows = [{"prompt": "Hi"}]
    old = jobs.run(rows)
    other = save_tiny(tmp_path / "other", seed=1)
    for word in ["seed=1", "sampling.top_k=23", "dataset.system=s", "model.max_context=99", f"model.name={other}"]:
        assert jobs.run(rows, word, f"output.reuse={old.folder}").summary["reused"] == 0
    assert "which differs in model.weights" in capsys.readouterr().err
    manifest = old.folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace(old.manifest["numerics"], "a-gpu"))
    asked.clear()
    jobs.run(rows, f"output.reuse={old.folder}")
    assert asked == [(0, 0, 0)]
    assert "Nothing is reused from runs with the numerics a-gpu" in capsys.readouterr().err


def test_a_folder_that_is_no_run_is_refused(jobs, capsys):
    jobs.run(questions(1), f"output.reuse={jobs.scratch}", expect=2)
    assert "output.reuse: " in capsys.readouterr().err


@pytest.mark.parametrize("max_tokens", [3, 6, 12])
def test_another_max_tokens_copies_the_answers_that_it_would_not_change(jobs, max_tokens):
    job = ([{"prompt": "Hi"}], "sampling.n=40", "sampling.temperature=50", "sampling.regex=[a-f]+")
    old = jobs.run(*job, "sampling.max_tokens=6")
    fresh = jobs.run(*job, f"sampling.max_tokens={max_tokens}")
    again = jobs.run(*job, f"sampling.max_tokens={max_tokens}", f"output.reuse={old.folder}")
    assert again.parts == fresh.parts
    assert {row["finish_reason"] for row in old.rows} == {"stop", "length"}
    assert again.summary["reused"] == sum(before == now for before, now in zip(old.rows, fresh.rows, strict=True)) > 0
