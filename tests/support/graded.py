"""Give a finished run the scores that a test chooses, with no grader."""

from pipeline.data.store.grades import Grade, commit_grades, staged_table
from pipeline.data.store.reader import open_run
from pipeline.grading.scoreboard import Scoreboard
from pipeline.grading.shards import Graded


def give_scores(folder, scores, *, pass_score=1, **grader):
    """`scores` has a list for each id, with a score or None for each of its completions in order."""
    run, left = open_run(folder), {name: iter(its_scores) for name, its_scores in scores.items()}
    graded = []
    for record in run.records():
        score = next(left[record.id])
        grade = Grade(record.row, record.id, record.child, record.turn, record.text.strip() or None, score)
        graded.append(Graded(grade, None, "raised", "no score"))
    board = Scoreboard(pass_score, with_pass=True, with_majority=False)
    with staged_table(board.counting(graded)) as table:
        commit_grades(run, table, board.summary() | {"grader": {"kind": "python", **grader}})
