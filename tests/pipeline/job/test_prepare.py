import pytest

from pipeline.data.store.folder import RunFolder
from pipeline.engine.speculation.drafter_config import DrafterConfig, SuffixConfig
from pipeline.job.prepare import prepare
from tests.support.jobs import Jobs
from tests.support.keys import compose_job

PLAIN, LONGER = {"prompt": "a"}, {"prompt": "b", "sampling": {"max_tokens": 2}}


@pytest.mark.parametrize(
    ("rows", "word", "drafter"),
    [
        ([PLAIN], "sampling.max_tokens=1", DrafterConfig),
        ([{"prompt": "a", "ends": ["b", "c"]}], "dataset.continuations=ends", DrafterConfig),
        ([PLAIN], "sampling.max_tokens=2", SuffixConfig),
        ([PLAIN, LONGER, PLAIN], "sampling.max_tokens=1", SuffixConfig),
    ],
)
def test_workers_get_a_drafter_only_if_some_row_may_decode(tiny_model, tmp_path, rows, word, drafter):
    folder = tmp_path / "run"
    config = compose_job(Jobs(tiny_model, tmp_path).words(rows, word, folder=folder))
    with prepare(config, RunFolder.at(folder)) as job:
        assert type(job.spec.drafter) is drafter
