import random
from itertools import combinations
from statistics import fmean, mode

import pytest

from pipeline.data.store.grades import Grade
from pipeline.grading.scoreboard import MAX_CATEGORIES, Scoreboard, pass_at_k
from pipeline.grading.shards import Graded


def summarised(rows, pass_score=1.0, category=lambda row: None):
    """A row is a list of children, and a child has `(extracted, score)` for each turn."""
    graded = [
        Graded(Grade(row, str(row), child, turn, *answer), category(row), "raised" if answer[1] is None else "", "")
        for row, children in enumerate(rows)
        for child, turns in enumerate(children)
        for turn, answer in enumerate(turns)
    ]
    board = Scoreboard(pass_score, with_pass=True, with_majority=True)
    assert list(board.counting(graded)) == [each.grade for each in graded]
    return board.summary()


def brute_force(rows, n, turns):
    problems = [[child[turn] for child in row] for row in rows for turn in turns]
    scores = [[child[turn][1] for child in row for turn in turns if child[turn][1] is not None] for row in rows]
    figures = {"mean": fmean(fmean(row) for row in scores if row)}
    for k in {1, 2, 4, 8, n} & set(range(n + 1)):
        draws = (any(score == 1 for _, score in draw) for answers in problems for draw in combinations(answers, k))
        figures[f"pass@{k}"] = fmean(draws)
        ballots = ([text for text, _ in answers[:k] if text] for answers in problems)
        figures[f"maj@{k}"] = fmean(bool(votes) and mode(votes) == "right" for votes in ballots)
    return figures


def figures(group):
    return {name: group[name] for name in group["intervals"]}


@pytest.mark.parametrize(("n", "turns"), [(1, 1), (4, 1), (6, 2), (9, 1)])
def test_every_figure_is_that_of_brute_force(n, turns):
    draw = random.Random(n)
    kinds = [("right", 1.0), ("right", 1.0), ("a", 0.0), ("b", 0.0), (None, 0.0), (None, None)]
    rows = [[draw.choices(kinds, k=turns) for _ in range(n)] for _ in range(40)]
    summary = summarised(rows, category=lambda row: "ab"[row % 2])
    assert figures(summary) == pytest.approx(brute_force(rows, n, range(turns)))
    assert figures(summary["by_category"]["b"]) == pytest.approx(brute_force(rows[1::2], n, range(turns)))
    assert len(summary["by_turn"]) == (0 if turns == 1 else turns)
    for turn, group in summary["by_turn"].items():
        assert figures(group) == pytest.approx(brute_force(rows, n, [int(turn)]))
    answers = [answer for row in rows for child in row for answer in child]
    assert (summary["ungraded"], summary["unextracted"]) == (answers.count((None, None)), answers.count((None, 0.0)))
    assert all(low <= summary[name] <= high for name, (low, high) in summary["intervals"].items())


def test_pass_at_k_holds_for_many_children():
    assert pass_at_k(4096, 1, 2048) == 0.5


def test_a_k_that_some_row_lacks_is_left_out():
    summary = summarised([[[("a", 1.0)]] * 4, [[("a", 0.0)]] * 2])
    assert list(summary["intervals"]) == ["mean", "pass@1", "pass@2", "maj@1", "maj@2"]


def test_ratings_pass_from_the_pass_score_and_their_interval_is_not_held_below_1():
    summary = summarised([[[("a", score)]] for score in (6.0, 7.0, 8.0, 9.0)], pass_score=7)
    assert (summary["mean"], summary["pass@1"]) == (7.5, 0.75)
    assert summary["intervals"]["mean"] == pytest.approx((5.44574, 9.55426))


def test_a_run_without_any_score_has_no_mean():
    summary = summarised([[[(None, None)]]] * 2)
    assert (summary["mean"], summary["intervals"]["mean"], summary["pass@1"]) == (None, None, 0)


def test_too_many_categories_give_none_and_a_warning(caplog):
    assert summarised([[[("a", 1.0)]]] * (MAX_CATEGORIES + 5), category=str)["by_category"] == {}
    assert "no scores by category" in caplog.text
