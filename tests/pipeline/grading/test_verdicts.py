import pytest

from pipeline.errors import UsageError
from pipeline.grade import main
from pipeline.grading.grader_config import JudgeConfig
from tests.support.grading import column, grade_files, graded, stored_run, summary_of

ROWS = [({"category": "math"}, [["a", "b"]]), ({"category": "art"}, [["c", "d"]])]


def judged(row, turn, text):
    return {"row": row, "id": f"q{row}", "child": 0, "turn": turn, "text": text}


def test_verdicts_become_the_grades_of_the_answers_that_they_are_about(tmp_path):
    verdicts = [
        (judged(0, 0, "a"), ["Not [[2]] but Rating: [[8]]", " 7.5\n", "Hard to say."]),
        (judged(0, 1, "b"), ["I give it 3 of 10."]),
        (judged(1, 1, "d"), ["[[4]]"]),
        (judged(2, 0, "e"), [None]),
    ]
    rows = [*ROWS, ({}, ["e", None])]
    judge = stored_run(tmp_path / "judge", verdicts)
    run = graded(stored_run(tmp_path / "run", rows, 2), JudgeConfig(run=str(judge)))
    assert column(run, "score") == [7.75, None, None, 4, None, None]
    assert column(run, "extracted")[0] == "8, 7.5"
    summary = summary_of(run)
    assert summary["ungraded_by_cause"] == {"no_verdict": 2, "not_judged": 1, "row_error": 1}
    assert {name: group["mean"] for name, group in summary["by_category"].items()} == {"art": 4, "math": 7.75}
    assert list(summary["intervals"]) == ["mean"]
    assert not (judge / "grades.json").exists()


def test_ratings_of_1_are_not_taken_for_a_share(tmp_path):
    judge = stored_run(tmp_path / "judge", [(judged(0, 0, "a"), ["[[1]]"]), (judged(1, 0, "c"), ["[[1]]"])])
    run = graded(stored_run(tmp_path / "run", ROWS), JudgeConfig(run=str(judge)))
    assert summary_of(run)["intervals"]["mean"] == [1, 1]


def test_words_have_the_scores_that_they_are_given(tmp_path):
    judge = stored_run(tmp_path / "judge", [(judged(0, 0, "a"), ["Yes."]), (judged(0, 1, "b"), ["1"])])
    run = stored_run(tmp_path / "run", ROWS[:1])
    keys = ["grader=judge", f"grader.run={judge}", "grader.verdicts={YES:1,no:0}", "grader.pass_score=1"]
    assert main([str(run), *keys]) == 0
    assert (column(run, "score"), summary_of(run)["pass@1"]) == ([1, None], 0.5)


@pytest.mark.parametrize(
    ("row", "said"),
    [(judged(0, 0, "other"), "does not have"), (judged(9, 0, "a"), "does not have"), ({"prompt": "?"}, "dataset=run")],
)
def test_the_judge_of_another_run_is_refused_and_the_old_grades_stand(tmp_path, row, said):
    run = stored_run(tmp_path / "run", ROWS)
    graded(run, JudgeConfig(run=str(stored_run(tmp_path / "right", [(judged(0, 0, "a"), ["5"])]))))
    before = grade_files(run)
    with pytest.raises(UsageError, match=said):
        graded(run, JudgeConfig(run=str(stored_run(tmp_path / "wrong", [(row, ["9"])]))))
    assert grade_files(run) == before


def test_a_judges_job_is_read_as_it_stores_its_rows(jobs):
    rows = [{"id": f"a/{i}", "turns": [f"Name {i} things.", "More."], "category": "xy"[i % 2]} for i in range(3)]
    first = jobs.run(rows, "sampling.n=2", "sampling.max_tokens=4")
    ratings = 'sampling.choices=["[[1]]","[[5]]","[[9]]"]'
    judge = jobs.run(first.folder, "dataset=run", "dataset.template=Rate: {{ answer }}", ratings)
    assert main([str(first.folder), "grader=judge", f"grader.run={judge.folder}"]) == 0
    wanted = {row["id"]: float(row["text"][2]) for row in judge.rows}
    assert len(set(wanted.values())) > 1
    assert column(first.folder, "score") == [wanted["{id}/{child}/{turn}".format(**row)] for row in first.rows]
