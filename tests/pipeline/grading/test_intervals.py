import numpy as np
import pytest
from scipy import stats

from pipeline.grading.intervals import RowMean


def mean_of(values):
    mean = RowMean()
    for value in values:
        mean.add(float(value))
    return mean


@pytest.mark.parametrize(("passed", "rows"), [(0, 1), (1, 1), (0, 10), (3, 10), (10, 10), (1, 2), (700, 1319)])
def test_rows_that_pass_or_fail_get_wilsons_interval(passed, rows):
    wanted = stats.binomtest(passed, rows).proportion_ci(method="wilson")
    assert mean_of([1] * passed + [0] * (rows - passed)).share_interval() == pytest.approx(tuple(wanted), abs=1e-8)


@pytest.mark.parametrize("offset", [0, 1e6])
def test_ratings_get_students_interval(offset):
    values = np.random.default_rng(0).integers(1, 11, 80) + offset
    wanted = stats.ttest_1samp(values, 0).confidence_interval()
    assert mean_of(values).t_interval() == pytest.approx(tuple(wanted), rel=1e-8)


def test_one_row_has_no_t_interval():
    assert mean_of([7]).t_interval() is None


@pytest.mark.parametrize(("rows", "easy", "hard"), [(30, 1, 1), (30, 0.3, 3), (100, 4, 1)])
def test_the_interval_of_shares_covers_the_truth_about_19_times_in_20(rows, easy, hard):
    rng = np.random.default_rng(0)
    trials = rng.binomial(8, rng.beta(easy, hard, (600, rows))) / 8
    intervals = [mean_of(shares).share_interval() for shares in trials]
    assert 0.92 < np.mean([low <= easy / (easy + hard) <= high for low, high in intervals]) < 0.98
