import pytest

from pipeline.data.store.grades import read_grades, require_grades
from pipeline.data.store.location import Location, StorageError
from pipeline.data.store.reader import open_run
from pipeline.errors import UsageError
from pipeline.grading.grader_config import ExactConfig
from tests.support.forging import edit_json
from tests.support.grading import grade_files, graded, stored_run

ROWS = [({"answer": "1", "other": "2"}, ["1", "2"])] * 7


def scores(folder):
    return [grade.score for grade in require_grades(open_run(folder)).completions()]


@pytest.fixture
def run(tmp_path):
    return graded(stored_run(tmp_path / "run", ROWS), ExactConfig())


def test_grading_anew_leaves_the_bytes_of_a_first_grading(run, tmp_path):
    fresh = graded(stored_run(tmp_path / "fresh", ROWS), ExactConfig(answer="other"))
    assert grade_files(graded(run, ExactConfig(answer="other"))) == grade_files(fresh)
    assert scores(run) == [0, 1] * 7


@pytest.mark.parametrize("failing", [".parquet", "grades.json"])
def test_a_write_that_fails_leaves_the_old_grades(run, monkeypatch, failing):
    before, write = grade_files(run), Location.write

    def failing_write(file, data, **options):
        if file.name.endswith(failing):
            raise StorageError("full")
        write(file, data, **options)

    monkeypatch.setattr(Location, "write", failing_write)
    with pytest.raises(StorageError):
        graded(run, ExactConfig(answer="other"))
    assert grade_files(run) == before


def test_the_table_of_a_killed_grading_is_not_read_and_the_next_removes_it(run):
    before = grade_files(run)
    (run / "grades/0123456789abcdef.parquet").write_bytes(b"left behind")
    assert scores(run) == [1, 0] * 7
    assert grade_files(graded(run, ExactConfig())) == before


def test_the_grades_of_other_completions_are_none(run):
    edit_json(run / "summary.json", lambda summary: summary.update(digest="another"))
    assert read_grades(open_run(run)) is None


@pytest.mark.parametrize("damage", [{"sha256": "../x"}, {"mean": "1"}, {"by_turn": {"0": 1}}, {"sha256": "0" * 64}])
def test_damaged_grades_are_refused_and_can_be_made_anew(run, damage):
    edit_json(run / "grades.json", lambda summary: summary.update(damage))
    with pytest.raises(UsageError, match=r"damaged\. Grade the run anew"):
        scores(run)
    assert scores(graded(run, ExactConfig())) == [1, 0] * 7
