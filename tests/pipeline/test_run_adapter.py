"""Jobs with `model.adapter`."""

import shutil

import pytest

from pipeline.data.store.reader import open_run
from pipeline.data.store.run_tokenizer import tokenizer_of
from pipeline.verify import main as verify
from tests.support.adapters import save_adapter
from tests.support.jobs import Jobs, questions
from tests.support.tiny import save_tiny, tiny_tokenizer

JOB = (questions(4, turns=2), "sampling.temperature=2", "sampling.logprobs=1", "output.shard_rows=2")


@pytest.fixture
def jobs(tiny_model, tmp_path):
    return Jobs(tiny_model, tmp_path)


@pytest.fixture
def adapter(tiny_model, tmp_path):
    """With a chat template of its own."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = f"Be brief. {tokenizer.chat_template}"
    tokenizer.save_pretrained(tmp_path / "adapter")
    return save_adapter(tiny_model, tmp_path / "adapter")


def test_a_run_repeats_resumes_and_verifies_with_its_adapter_and_with_no_other(jobs, adapter, tiny_model, capsys):
    run = jobs.run(*JOB, f"model.adapter={adapter}")
    parts = run.parts
    assert run.outputs() != jobs.run(*JOB).outputs()
    assert verify([str(run.folder)]) == 0

    (run.folder / "summary.json").unlink()
    min((run.folder / "data").iterdir()).unlink()
    jobs.run(*JOB, folder=run.folder, expect=2)
    assert "model.adapter: was" in capsys.readouterr().err
    other_way = ("drafter=none", "engine.max_sequences=1", "engine.threads=2")
    assert jobs.run(*JOB, f"model.name={adapter}", *other_way, folder=run.folder).parts == parts

    moved = shutil.copytree(adapter, adapter.with_name("moved"))
    save_adapter(tiny_model, adapter, seed=1)
    assert verify([str(run.folder)]) == 2
    assert "differs in adapter" in capsys.readouterr().err
    assert verify([str(run.folder), "--model", str(moved)]) == 0


def test_a_run_without_an_adapter_is_not_verified_with_one(jobs, tiny_model, tmp_path, capsys):
    adapter = save_adapter(tiny_model, tmp_path / "adapter")
    assert verify([str(jobs.run(*JOB).folder), "--model", str(adapter)]) == 2
    assert "differs in adapter" in capsys.readouterr().err


def test_completions_are_reused_only_under_the_same_adapter(jobs, tiny_model, tmp_path, capsys, caplog):
    word = f"model.adapter={save_adapter(tiny_model, tmp_path / 'adapter')}"
    plain, first = jobs.run(*JOB), jobs.run(*JOB, word)
    for earlier, words, same_as, reused in [
        (first, [word], first, 8),
        (plain, [word], first, 0),
        (first, [], plain, 0),
    ]:
        run = jobs.run(*JOB, *words, f"output.reuse=[{earlier.folder}]")
        assert (run.parts, run.summary["reused"]) == (same_as.parts, reused)


def test_the_tokenizer_of_a_stored_run_is_its_adapters(jobs, adapter):
    run = open_run(str(jobs.run(*JOB, f"model.name={adapter}").folder))
    assert tokenizer_of(run).get_chat_template().startswith("Be brief.")


def test_an_adapter_for_another_base_is_exit_2_before_the_folder_is_made(jobs, adapter, tmp_path, capsys):
    other = save_tiny(tmp_path / "other", hidden_size=96)
    assert not jobs.run(*JOB, f"model.name={other}", f"model.adapter={adapter}", expect=2).folder.exists()
    assert "It was made for another model" in capsys.readouterr().err
