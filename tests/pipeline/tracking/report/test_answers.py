"""What the page says of scores and answers."""

import json
import math
import random
import re
from types import SimpleNamespace

import pytest

from pipeline.data.store.grades import Grade
from pipeline.tracking.report.row_scores import RowScores
from tests.pipeline.tracking.report.test_page import MARKUP, report
from tests.support.browser import chromium, needs_chromium
from tests.support.graded import give_scores
from tests.support.jobs import questions


def tiles(page):
    found = re.findall(r"<div><dt>([^<]*)</dt>(<dd.*)</div>", page.partition('id="settings"')[0])
    return {label: " ".join(re.sub("<[^>]*>", " ", value).split()) for label, value in found}


def sample_ids(page):
    return re.findall("<h3>id <bdi>(.*?)</bdi>", page)


@needs_chromium
def test_in_a_browser_the_scores_come_first_markup_stays_text_and_a_phone_needs_no_side_scrolling(jobs, tmp_path):
    choices = {"right": [MARKUP], "mixed": [MARKUP, "no"], "wrong": ["no"], "blank": [" "]}
    rows = [
        {
            "id": f"{kind}{i}",
            "prompt": MARKUP,
            "answer": MARKUP,
            "category": MARKUP[: 9 + i],
            "sampling": {"choices": c},
        }
        for kind, c in choices.items()
        for i in range(4)
    ]
    rows.append({"id": "<b>open", "prompt": "Hi", "sampling": {"choices": ["no"]}})
    run = jobs.run(rows, "grader=exact", "sampling.n=4", "sampling.max_tokens=200", "sampling.temperature=50")
    grades = json.loads((run.folder / "grades.json").read_text())
    with chromium(tmp_path / "profile") as tab:
        tab.open(report(run.folder))
        assert (tab.texts("script, img:not(.chart, .strip), b"), tab.seen("Log.entryAdded")) == ([], [])
        assert tab.value("[...document.querySelectorAll('dl.tiles')].map(e => e.id)") == ["scores", "answers", "speed"]
        names = ["mean", "pass@1", "pass@4", "maj@4"]
        assert tab.texts("#scores dt") == names
        assert tab.texts("#scores dd")[::2] == [f"{grades[name]:.1%}" for name in names]
        assert tab.texts("#scores dd")[5] == "{:.1%} to {:.1%}".format(*grades["intervals"]["pass@4"])
        assert tab.texts("#by-k td")[2].startswith(f"{grades['pass@2']:.1%} ")
        assert tab.texts("#by-category td:first-child") == list(grades["by_category"])
        assert tab.texts("#by-category td:nth-child(3)") == [f"{g['mean']:.1%}" for g in grades["by_category"].values()]
        shown = dict(zip(tab.texts("#answers dt"), tab.texts("#answers dt + dd"), strict=True))
        assert (shown["Empty"], shown["Unparsed answers"], shown["Not graded"]) == ("16 23.5%", "16 23.5%", "4 5.9%")
        assert "id <b>open: the row has none" in tab.texts("#ungraded td")[2]
        assert tab.texts("#best .output") == tab.texts("#best .question") == [MARKUP] * 4
        assert [text[:7] for text in tab.texts("#worst .grade")] == ["Score 0"] * 4
        assert len(set(tab.texts("article h3 bdi"))) == 12
        tab.call("Emulation.setDeviceMetricsOverride", width=360, height=800, deviceScaleFactor=1, mobile=False)
        assert tab.value("document.documentElement.scrollWidth <= document.documentElement.clientWidth")


@pytest.mark.parametrize("shard_rows", [1, 5, 20])
def test_twelve_samples_come_from_twelve_rows(jobs, shard_rows):
    run = jobs.run(questions(13), "sampling.n=4", "sampling.max_tokens=2", f"output.shard_rows={shard_rows}")
    assert len(set(sample_ids(report(run.folder).read_text()))) == 12


def test_empty_and_cut_short_answers_are_counted_and_named_beside_the_errors(jobs):
    settings = [{"choices": [" "]}, {"choices": ["yes"]}, {"regex": "a{99}"}, {"choices": ["no"]}]
    run = jobs.run([{"prompt": "a", "sampling": each} for each in settings], "sampling.n=2")
    shown = tiles(report(run.folder).read_text())
    assert [shown[label] for label in ("Empty", "Cut short", "Errors")] == ["2 25.0% id 0", "2 25.0% id 2", "0"]
    assert not shown.keys() & {"mean", "Not graded", "Unparsed calls"}


def test_ratings_are_shown_as_numbers_and_a_run_with_no_score_at_all_has_a_page(jobs):
    run = jobs.run(questions(2, turns=2))
    give_scores(run.folder, {"q0": [7, 8], "q1": [2, None]}, pass_score=7)
    page = report(run.folder).read_text()
    assert tiles(page)["mean"].startswith("4.75 ")
    assert 'id="by-turn"' in page
    give_scores(run.folder, {"q0": [1, 1], "q1": [1, 1]})
    assert tiles(report(run.folder).read_text())["mean"].startswith("1.00 ")  # the lowest rating is not 100%
    give_scores(run.folder, {"q0": [None] * 2, "q1": [None] * 2})
    assert tiles(report(run.folder).read_text())["mean"] == "none"


def test_a_scoring_run_leads_with_its_perplexity(jobs):
    run = jobs.run([{"prompt": "Is it?", "choices": [" ", "yes indeed"]}], "dataset.continuations=choices")
    logprobs = [logprob for row in run.rows for logprob in row["logprobs"]]
    page = report(run.folder).read_text()
    assert float(tiles(page)["Perplexity"].replace(",", "")) == pytest.approx(
        math.exp(-sum(logprobs) / len(logprobs)), rel=1e-3
    )
    assert (">scored 2<" in page, "Empty" in tiles(page), "Acceptance" in page) == (True, False, False)


@pytest.mark.parametrize("seed", range(40))
def test_the_best_and_the_worst_are_extremes_of_different_rows_and_never_overlap(seed):
    draw = random.Random(seed)
    scale = draw.choice([[1], [0, 1], [0, 0, 0, 0, 1], [None, -3, 2, 5.5, 9]])
    children = draw.choice([1, 3])
    rows = [
        [Grade(row, str(row), child, 0, "", draw.choice(scale)) for child in range(children)]
        for row in range(draw.choice([2, 5, 60]))
    ]
    scores = RowScores(SimpleNamespace(rows=lambda: iter(rows)))
    given = {grade.score for row in rows for grade in row} - {None}
    shown = scores.best + scores.worst
    assert len({grade.row for grade in shown}) == len(shown) <= 8
    assert bool(shown) == (len(given) > 1)
    if shown:
        assert scores.best[0].score == max(given)
        assert all(best.score > worst.score for best in scores.best for worst in scores.worst)
    if shown and len(rows) == 60:
        assert (len(shown), scores.worst[0].score) == (8, min(given))
