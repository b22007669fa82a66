"""Through the real `datasets` library, on folders."""

import pytest

from pipeline.data.dataset_config import HubConfig
from pipeline.errors import UsageError
from tests.support.sources import Read

CARD = """---
configs:
- config_name: easy
  data_files: [{split: train, path: a.jsonl}, {split: test, path: b.jsonl}]
- config_name: hard
  data_files: [{split: dev, path: a.jsonl}, {split: test, path: c.jsonl}]
---
"""


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return datasets


@pytest.fixture
def repository(datasets, tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/README.md").write_text(CARD)
    for name in "abc":
        (tmp_path / f"repo/{name}.jsonl").write_text(f'{{"question": "{name}1"}}\n{{"question": "{name}2"}}\n')
    return str(tmp_path / "repo")


def test_config_and_split_choose_the_rows(repository):
    assert Read(HubConfig(name=repository, config="easy")).prompts == ["a1", "a2"]
    assert Read(HubConfig(name=repository, config="hard", split="test[1:]")).inputs == [{"question": "c2"}]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "easy.*hard"),
        ({"config": "hard"}, "Set dataset.split to one of: dev, test"),
        ({"config": "easy", "split": "dev"}, "train.*test"),
        ({"config": "easy", "revision": "v1"}, "has no revision"),
    ],
)
def test_a_choice_that_is_missing_or_wrong_is_refused_with_the_choices(repository, keys, message):
    with pytest.raises(UsageError, match=message):
        Read(HubConfig(name=repository, **keys))


def test_a_hub_id_goes_to_the_library_with_its_revision(datasets, monkeypatch):
    def load(*arguments, **options):
        return datasets.Dataset.from_dict({"prompt": [repr((arguments, options))]})

    monkeypatch.setattr(datasets, "load_dataset", load)
    (call,) = Read(HubConfig(name="org/set", config="main", split="test", revision="v1")).prompts
    assert call == repr((("org/set", "main"), {"split": "test", "revision": "v1"}))


def test_a_saved_folder_is_read_with_or_without_splits(datasets, tmp_path):
    rows = datasets.Dataset.from_dict({"id": [5, 6], "text": ["a", "b"]})
    rows.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=rows, test=rows.select([1])).save_to_disk(tmp_path / "both")
    assert Read(HubConfig(path=str(tmp_path / "one"))).ids == ["5", "6"]
    assert Read(HubConfig(name=str(tmp_path / "both"), split="test")).prompts == ["b"]
    with pytest.raises(UsageError, match="no split to choose"):
        Read(HubConfig(name=str(tmp_path / "one"), split="test"))
