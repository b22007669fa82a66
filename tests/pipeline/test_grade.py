"""`reprise grade`, and grading as part of a job."""

import shutil
from fractions import Fraction
from itertools import groupby
from statistics import fmean, mode

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import verify
from pipeline.cli import main
from pipeline.data.store.claim import Claim
from pipeline.data.store.folder import RunFolder
from pipeline.errors import JobError
from pipeline.job import launch
from tests.support.grading import GUESSING, PROBLEMS, column, grade_files, stored_run, summary_of
from tests.support.jobs import Result


def grade(folder, *words):
    return main(["grade", str(folder), *words])


@pytest.fixture
def run(tmp_path):
    return stored_run(tmp_path / "run", [({"answer": 4, "topic": "sums"}, ["4", "It is 4", None])] * 4)


def test_one_command_takes_problems_to_the_figures_of_an_independent_computation(jobs, capsys):
    result = jobs.run(PROBLEMS, *GUESSING, "grader=math", "output.export=sft")
    guesses = [[Fraction(each["text"]) for each in row] for _, row in groupby(result.rows, lambda each: each["row"])]
    pairs = list(zip(guesses, (Fraction(row["answer"].split()[-1]) for row in PROBLEMS), strict=True))
    wanted = {
        "pass@1": fmean(row.count(right) / 4 for row, right in pairs),
        "pass@4": fmean(right in row for row, right in pairs),
        "maj@4": fmean(mode(row) == right for row, right in pairs),
    }
    assert 0 < wanted["pass@1"] < wanted["pass@4"]
    summary, said = summary_of(result.folder), " ".join(capsys.readouterr().out.split())
    for name, value in wanted.items():
        assert summary[name] == pytest.approx(value)
        assert "{} {:.4f} ({:.4f} to {:.4f})".format(name, value, *summary["intervals"][name]) in said
    assert len((result.folder / "exports/sft.jsonl").read_text().splitlines()) == round(12 * wanted["pass@4"])


def test_grades_change_nothing_of_the_run_and_do_not_depend_on_shards(jobs):
    plain = jobs.run(PROBLEMS, *GUESSING)
    before = plain.files
    assert grade(plain.folder, "grader=exact") == 0
    assert {name: file for name, file in plain.files.items() if not name.startswith("grades")} == before
    assert verify.main([str(plain.folder)]) == 0
    in_job = jobs.run(PROBLEMS, *GUESSING, "grader=exact", "output.shard_rows=5")
    assert in_job.manifest["fingerprint"] == plain.manifest["fingerprint"]
    assert grade_files(in_job.folder) == grade_files(plain.folder)


@pytest.mark.parametrize("dry_run", ["true", "false"])
@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["grader=math", "grader.answer=solution"], "names the column `solution`"),
        (["grader=python", "grader.function=absent:score"], "cannot be imported"),
    ],
)
def test_a_grader_that_cannot_work_is_refused_before_generating(jobs, capsys, words, said, dry_run):
    assert not jobs.run(PROBLEMS, *words, f"dry_run={dry_run}", expect=2).folder.exists()
    assert said in capsys.readouterr().err


def test_a_job_whose_grading_fails_keeps_its_completions_and_grades_them_when_it_is_run_again(jobs, monkeypatch):
    def fail(*_):
        raise JobError("no room")

    words, folder = (*GUESSING, "grader=exact", "output.export=sft"), jobs.new_folder()
    with monkeypatch.context() as patch:
        patch.setattr(launch, "grade_run", fail)
        before = jobs.run(PROBLEMS, *words, folder=folder, expect=1).files
    after = jobs.run(PROBLEMS, *words, folder=folder).files
    assert after.items() > before.items()
    assert jobs.run(PROBLEMS, *words, folder=folder).files == after
    jobs.run(PROBLEMS, *words, "grader.pass_score=0", folder=folder)
    assert len((folder / "exports/sft.jsonl").read_text().splitlines()) == 12


def test_a_table_of_typed_columns_is_graded(jobs, tmp_path):
    table = pa.table({"prompt": ["a", "b"], "gold": [{"value": 1.0}, {"value": None}]})
    pq.write_table(table, tmp_path / "rows.parquet")
    result = jobs.run(tmp_path / "rows.parquet", "sampling.choices=[1]", "grader=exact", "grader.answer=gold.value")
    assert column(result.folder, "score") == [1, None]


def test_a_run_over_a_run_is_warned_that_its_column_answer_is_not_the_right_answer(jobs, caplog):
    first = jobs.run([{"prompt": "a", "answer": 2}], "sampling.choices=[1]", "grader=exact")
    assert "agreement" not in caplog.text
    second = jobs.run(first.folder, "dataset.template=Correct {{ answer }}", "sampling.choices=[2]", "grader=exact")
    assert "grader.answer=input.COLUMN" in caplog.text
    assert column(second.folder, "score") == [0]
    caplog.clear()
    assert grade(second.folder, "grader.answer=input.answer") == 0
    assert "agreement" not in caplog.text
    assert column(second.folder, "score") == [1]


def test_it_starts_from_the_last_keys_and_shows_what_it_could_not_grade(run, capsys):
    assert grade(run, "grader=exact", "grader.category=topic") == 0
    assert summary_of(run)["mean"] == 0.5
    assert grade(run, r"grader.extract=\d") == 0
    said = capsys.readouterr().out
    assert "  sums  1.0000" in said
    assert "Not graded: 4 of the completions" in said
    assert "row_error: 4, such as id 'q0': too_long" in said


def test_a_function_that_only_the_folder_names_is_not_imported(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text("open('imported', 'w')\ndef score(record, row): return 1")
    assert grade(run, "grader=python", "grader.function=own:score") == 0
    (tmp_path / "imported").unlink()
    assert grade(run) == 2
    said = capsys.readouterr().err
    assert "never taken from a folder" in said
    assert "`grader=python grader.function=" in said
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "has no grader"),
        (["grader=none"], "grades nothing"),
        (["grader=fuzzy"], "must be one of exact, judge, math, none, python"),
        (["grader=exact", "sampling.n=2"], "sampling.n is not a key of `grade`"),
        (["grader=exact", "grader.function=a:b"], "is a key of grader=python"),
        (["grader=exact", "grader.answer=gold"], "names the column `gold`"),
        (["grader=exact", "grader.extract=("], "no regular expression"),
        (["grader=exact", "grader.timeout_s=0"], "above 0"),
        (["grader=python"], "needs grader.function"),
        (["grader=python", "grader.function=a.b"], "module:name"),
        (["grader=judge", "grader.run=/nowhere"], "grader.run: /nowhere is not a run folder"),
        (["grader=judge", "grader.run=x", "grader.verdicts={yes:good}"], "grader.verdicts.yes must be a number"),
    ],
)
def test_bad_keys_are_refused_and_nothing_is_written(run, capsys, words, said):
    before = Result(run).files
    assert grade(run, *words) == 2
    assert said in capsys.readouterr().err
    assert Result(run).files == before


def test_a_run_that_is_busy_damaged_or_unfinished_is_refused(run, capsys):
    with Claim(RunFolder.at(run)):
        assert grade(run, "grader=exact") == 2
    assert "in use" in capsys.readouterr().err
    shutil.copy(run / "data/part-00000000.parquet", run / "data/part-00000001.parquet")
    assert grade(run, "grader=exact") == 2
    assert "part-00000001.parquet is missing or damaged" in capsys.readouterr().err
    (run / "summary.json").unlink()
    assert grade(run, "grader=exact") == 2
    assert "not finished" in capsys.readouterr().err
    assert not (run / "grades.json").exists()
