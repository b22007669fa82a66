import pytest

from pipeline import api
from tests.support.sources import user


def test_generate_gives_what_a_job_over_the_same_rows_stores(jobs, tmp_path, monkeypatch):
    row = {"turns": ["a", "b"], "sampling": {"seed": 4}}
    stored = jobs.run([{"prompt": "Hi"}, {"messages": [user("Ho")]}, row, {"prompt": ""}], "seed=3", expect=3).rows
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    keys = {"engine": {"device": "cpu"}}
    records = api.generate(["Hi", [user("Ho")], row, ""], model=jobs.model, seed=3, max_tokens=24, keys=keys)
    assert records == [tuple(row.values())[:-1] for row in stored]
    assert not list((tmp_path / "empty").iterdir())
    assert api.generate([]) == []


def test_run_job_takes_a_job_file_and_keys_over_it(jobs, tmp_path):
    file = tmp_path / "job.yaml"
    file.write_text(f"dataset: file\nmodel.name: {jobs.model}\nexecutor: local\ntracking: none\nengine.device: cpu")
    keys = {"job": file, "dataset.path": jobs.write([{"prompt": "Hi"}]), "output.dir": tmp_path / "out"}
    result = api.run_job(keys | {"sampling": {"n": 2, "choices": ("yes",)}})
    assert (result.folder, result.summary["completions"]) == (str(tmp_path / "out"), 2)
    assert [record.text for record in result.records()] == ["yes", "yes"]


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [("Hi", {}, "list of prompts"), ([b"Hi"], {}, "Prompt 0"), (["Hi"], {"temprature": 1}, "sampling.temperature")],
)
def test_a_bad_call_raises_a_usage_error(prompts, settings, message):
    with pytest.raises(api.UsageError, match=message):
        api.generate(prompts, **settings)
