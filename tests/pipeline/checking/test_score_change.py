import random
import re

import numpy as np
import pytest
from scipy import stats

from pipeline.diff import main
from tests.support.graded import give_scores
from tests.support.jobs import questions


@pytest.fixture
def diff(capsys):
    def run(a, b, expect):
        capsys.readouterr()
        assert main([str(a.folder), str(b.folder)]) == expect
        return capsys.readouterr().out

    return run


def test_the_change_and_its_interval_are_those_of_a_paired_t_test_by_id(jobs, diff):
    a = jobs.run(questions(14)[:13], "sampling.n=2", "sampling.max_tokens=1")
    b = jobs.run(questions(14)[:0:-1], "sampling.n=3", "sampling.max_tokens=1")
    draw = random.Random(1)
    old, new = ({f"q{i}": [draw.randrange(3) for _ in range(n)] for i in range(14)} for n in (2, 3))
    old["q1"], new["q2"] = [None, None], [None, 1, None]
    give_scores(a.folder, old)
    give_scores(b.folder, new, function="other:score")
    x, y = (np.nanmean(np.array([scores[f"q{i}"] for i in range(2, 13)], float), axis=1) for scores in (old, new))
    said = diff(a, b, expect=1)
    assert f"Mean score: {x.mean():.4f} in A, {y.mean():.4f} in B, over the rows with one in both (11)" in said
    change = re.search(r"Change from A to B: (\S+) \(95% confidence interval (\S+) to (\S+)\)", said).groups()
    wanted = [(y - x).mean(), *stats.ttest_rel(y, x).confidence_interval()]
    assert list(map(float, change)) == pytest.approx(wanted, abs=5e-5)
    assert f"Rows: {sum(y > x)} better, {sum(y < x)} worse, {sum(y == x)} the same" in said
    assert "with a score in one run only: 3" in said
    assert 'The graders differ in function: null in A, "other:score" in B' in said


def test_grades_never_decide_whether_runs_are_equal(jobs, diff):
    a, b = jobs.run(questions(1)), jobs.run(questions(1))
    assert "core" not in diff(a, b, expect=0).replace(str(jobs.scratch), "")
    give_scores(b.folder, {"q0": [1]})
    assert "only B is graded" in diff(a, b, expect=0)
    give_scores(a.folder, {"q0": [None]})
    assert "no row has one in both runs" in diff(a, b, expect=0)
    give_scores(a.folder, {"q0": [0]})
    assert "Change from A to B: +1.0000 (no interval)" in diff(a, b, expect=0)
    next(a.folder.glob("grades/*.parquet")).write_text("damaged")
    assert "Scores cannot be compared" in diff(a, b, expect=0)
