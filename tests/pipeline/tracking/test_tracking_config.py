import pytest

from pipeline.errors import UsageError
from pipeline.job.keys.overrides import compose_keys
from tests.support.keys import compose_job

TAGS = {"version": "1.10", "mlflow.note.content": "no, ${x}"}


def test_tags_stay_text_however_they_are_given(tmp_path):
    (tmp_path / "job.yaml").write_text("tracking:\n  tags:\n    version: 1.10\n    mlflow.note.content: no, ${x}\n")
    jobs = [
        compose_job([f"tracking.tags.{name}={text}" for name, text in TAGS.items()]),
        compose_job(['tracking.tags={"version": 1.10, "mlflow.note.content": "no, ${x}"}']),
        compose_job([f"job={tmp_path / 'job.yaml'}"]),
        compose_keys({"tracking.tags": TAGS}),
    ]
    assert [job.tracking.tags for job in jobs] == [TAGS] * 4


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("tracking.tags.digest=1", "which the job sets itself"),
        ("tracking.tags.a$b=1", "A name in tracking.tags"),
        ("tracking.tags.a=" + "x" * 8001, "at most 8,000"),
        ("tracking.tags=evals", "must be an object"),
        ("tracking.run_name= ", "is empty"),
    ],
    ids=lambda value: value[:24],
)
def test_what_mlflow_would_refuse_or_cut_is_refused_first(word, message):
    with pytest.raises(UsageError, match=message):
        compose_job([word])
