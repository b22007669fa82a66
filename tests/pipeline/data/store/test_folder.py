import json

import pytest

from pipeline.data.store.folder import RunFolder
from pipeline.errors import UsageError
from tests.support.jobs import Jobs


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    return Jobs(tiny_model, tmp_path_factory.mktemp("folder")).run([{"prompt": "Hi"}], "drafter=none")


def holding(folder, name, value):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(value))
    return RunFolder.at(folder)


def test_a_manifest_with_a_wrong_type_or_value_is_refused_and_an_added_key_is_not(run, tmp_path):
    sound = run.manifest
    changes = [{key: None} for key in sound if key != "fingerprint"]
    changes += [{key: 0} for key in ("rows", "completions", "shard_rows")] + [{"rows": "1"}, {"seed": True}]
    changes += [{key: {}} for key in ("model", "identity", "reading")] + [{"reading": sound["reading"] | {"x": 1}}]
    for change in changes:
        with pytest.raises(UsageError, match="is damaged"):
            holding(tmp_path, "manifest.json", sound | change).read_manifest()
    assert holding(tmp_path, "manifest.json", sound | {"later": 1}).read_manifest().fingerprint == sound["fingerprint"]


def test_figures_with_a_wrong_type_or_value_count_as_missing_and_an_added_key_does_not(run, tmp_path):
    (sound,), name = run.stats, "stats/part-00000000.json"
    changes = [{key: None} for key in sound] + [{"record_sum": "z"}, {"tallies": {"": 1}}, {"first_errors": [[]]}]
    for change in changes:
        assert holding(tmp_path, name, sound | change).read_stats(0) is None, change
    assert vars(holding(tmp_path, name, sound | {"later": 1}).read_stats(0)) == sound
