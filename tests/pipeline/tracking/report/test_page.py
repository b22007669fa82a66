import json
import re
from collections import Counter

import numpy as np
import pytest

from pipeline.data.store.folder import RunFolder
from pipeline.data.store.parts import Record
from pipeline.data.store.reader import open_run
from pipeline.report import main
from pipeline.tracking.report import charts, page
from pipeline.tracking.report.samples import _spans
from pipeline.tracking.report.worker_rates import WorkerRates
from tests.support.browser import chromium, needs_chromium
from tests.support.engines import opened
from tests.support.forging import edit_json, forge
from tests.support.jobs import questions

MARKUP = "</div><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">&amp; {{ 7*7 }}<!--"


def report(folder, *words, expect=0):
    assert main([str(folder), *map(str, words)]) == expect
    return folder / "report.html"


@needs_chromium
def test_in_a_browser_markup_stays_text_nothing_runs_or_loads_and_both_themes_apply(jobs, tmp_path):
    forced = {"choices": [MARKUP], "max_tokens": 200}
    rows = [
        {"question_id": f"{i}{MARKUP[:60]}", "category": "math", "turns": [MARKUP], "sampling": forced} for i in "ab"
    ]
    rows.append({"question_id": "<script>", "category": "math", "turns": ["Hi"], "sampling": {"top_k": MARKUP}})
    run = jobs.run(rows, "dataset=mt-bench", f"dataset.system={MARKUP}", folder=tmp_path / "<b>run", expect=3)
    assert [row["text"] for row in run.rows] == [MARKUP, MARKUP, ""]
    edit_json(run.folder / "attempts/0000.json", lambda attempt: attempt["workers"].update({MARKUP: {"host": MARKUP}}))
    timeline = [{"seconds": 9, "output_tokens": {MARKUP: 50, "worker-0": 5}}]
    edit_json(run.folder / "attempts/0000.json", lambda attempt: attempt.update(timeline=timeline))
    file = report(run.folder)
    with chromium(tmp_path / "profile") as tab:
        tab.open(file)
        assert tab.value("document.title") == "<b>run · Reprise"
        assert tab.texts("script, img:not(.chart, .strip), b") == []
        assert tab.texts(".output") == [MARKUP, MARKUP]
        assert tab.texts(".prompt") == [row["prompt"] for row in run.rows[:2]]
        assert len("".join(tab.texts(".output mark"))) > len(MARKUP)  # a grammar drafts what it forces
        assert "id <script>: sampling.top_k" in tab.texts("#errors td")[2]
        assert tab.texts("#throughput td").count(MARKUP) == 2
        assert (tab.texts("#digest"), tab.texts("#categories td")[0]) == ([run.summary["digest"]], "math")
        assert tab.value("[...document.querySelectorAll('.chart')].map(e => e.naturalHeight > 100)") == [True] * 3
        assert tab.value("[...document.querySelectorAll('.strip')].map(e => e.naturalWidth)") == [4, 4]
        urls = [sent["request"]["url"] for sent in tab.seen("Network.requestWillBeSent")]
        assert [url for url in urls if not url.startswith("data:image/")] == [file.as_uri()]
        assert tab.seen("Log.entryAdded") == []
        for theme, light in (("light", True), ("dark", False)):
            tab.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": theme}])
            colour = re.fullmatch(r"rgb\((\d+),.*", tab.value("getComputedStyle(document.body).backgroundColor"))
            assert (int(colour[1]) > 128) == light

        # Were the escaping to fail, the policy would still stop a script. Without either, one does run.
        injected = file.read_text().replace("<body>", "<body><script>document.title='ran'</script>")
        for name, text, runs in (("a", injected, False), ("b", re.sub("<meta http-equiv.*", "", injected), True)):
            (tmp_path / f"{name}.html").write_text(text)
            tab.open(tmp_path / f"{name}.html")
            assert (tab.value("document.title") == "ran") == runs


def test_marks_cover_the_characters_that_drafted_tokens_complete(tiny_model):
    tokenizer = opened(tiny_model)[1]
    tokens = tokenizer.encode("x\U0001f600y, z", add_special_tokens=False)  # the emoji is four tokens

    def spans(text, places):
        return _spans(Record(0, "", 0, 0, 0, "", 0, text, tokens, None, None, "stop", None), places, tokenizer)

    assert [text for text, drafted in spans("x\U0001f600y, z", {1, 2, 5}) if drafted] == ["y"]
    assert spans("x\U0001f600y", {4, 5, 6, 7}) == [("x", False), ("\U0001f600y", True)]  # cut at a stop string
    assert spans(" x\U0001f600y, z", {0}) == [(" x", True), ("\U0001f600y, z", False)]
    assert spans("another text", {0}) == []


def test_throughput_follows_each_worker_through_a_resume(tmp_path):
    folder = RunFolder.at(tmp_path)
    for number, timeline in enumerate([{2: {"a": 20}, 4: {"a": 40, "b": 8}}, {}, {4: {"b": 200}}]):
        points = [{"seconds": seconds, "output_tokens": tokens} for seconds, tokens in timeline.items()]
        folder.write_attempt(number, {"workers": {}, "lost_workers": 1, "timeline": points})
    throughput = WorkerRates(folder)
    assert {name: rates.tolist() for name, rates in throughput.rates.items()} == {
        "a": [10, 10, 0, 0],
        "b": [0, 4, 50, 50],
    }
    lines = page._throughput_lines(throughput.rates, len(charts.COLOURS))
    (axes,) = charts.over_time(throughput, list(lines.values())).axes
    assert list(lines) == ["all workers", "a", "b"]
    assert [steps.get_data().values.tolist() for steps in axes.patches[1:3]] == [[10, 14, 50, 50], [10, 10, 0, 0]]
    assert [resume.get_xdata()[0] for resume in axes.lines] == [4]


@pytest.mark.parametrize("longest", [1, 31, 33, 1024, 100_001])
def test_the_histogram_holds_every_completion_inside_its_frame(longest):
    (axes,) = charts.histogram({"stop": Counter([0] + [1] * 699 + [longest] * 3), "length": Counter({longest: 9})}).axes
    stopped, cut = ([bar.get_height() for bar in bars] for bars in axes.containers)
    assert (sum(stopped), sum(cut), cut[-1]) == (703, 9, 9)
    assert all(axes.viewLim.contains(*corner) for bar in axes.patches for corner in bar.get_bbox().corners().round(6))


def test_it_counts_all_rows_and_stays_small_with_many_rows_workers_and_long_texts(jobs):
    run = jobs.run([*questions(13), {"id": "bad", "prompt": ""}], "output.shard_rows=1", expect=3)
    long = {"text": "<" * 20_000, "prompt": "<" * 20_000}
    for shard in range(13):
        forge(run.folder, shard, lambda rows: rows[0].update(long), cover=False)
    failed = [{"id": f"e{i}", "error": f"code{i % 50}: {'<' * 500}"} for i in range(2000)]
    forge(run.folder, 13, lambda rows: rows.extend([rows[0] | one for one in failed]), cover=False)
    tokens = np.random.default_rng(0).integers(0, 10**6, (64, 500)).cumsum(0).tolist()
    timeline = [
        {"seconds": 900.0 * i, "output_tokens": {f"worker-{w}": count for w, count in enumerate(counts)}}
        for i, counts in enumerate(tokens, 1)
    ]
    edit_json(run.folder / "attempts/0000.json", lambda attempt: attempt.update(timeline=timeline))
    text = report(run.folder).read_text()
    assert len(text) < 600_000
    reasons = Counter(row["finish_reason"] for row in run.rows)
    assert all(f">{reason} {count:,}<" in text for reason, count in reasons.items())
    sizes = sorted(len(row["token_ids"]) for row in run.rows if not row["error"])
    assert f"Median {sizes[6]}; 90th percentile {sizes[11]}; longest {sizes[12]}." in text
    assert (text.count("<article>"), "of 500 workers" in text, "are counted in" in text) == (12, True, False)
    assert "are counted in 4 of the completions" in page.render(open_run(run.folder), None, max_read=4)


def test_a_run_that_is_unfinished_or_has_lost_its_model_or_has_only_errors_gets_a_report(jobs, tmp_path, capsys):
    run = jobs.run([{"prompt": ""}, {"prompt": "Hi"}], "output.shard_rows=1", "drafter=none", expect=3)
    edit_json(run.folder / "manifest.json", lambda manifest: manifest["model"].update(name=str(tmp_path / "gone")))
    assert "tokens are not marked" in report(run.folder).read_text()
    assert "Warning: drafted tokens are not marked" in capsys.readouterr().err
    report(run.folder, "--model", tmp_path / "gone", expect=2)
    for name, shown in (("summary.json", 2), ("data/part-00000001.parquet", 1), ("data/part-00000000.parquet", 0)):
        (run.folder / name).unlink()
        text = report(run.folder, "--model", jobs.model).read_text()
        assert "not finished" in text
        assert f"<dd>{shown} <small>of 2</small>" in text


def test_the_page_goes_where_it_is_asked_never_over_the_run_and_is_removed_when_the_run_changes(jobs, tmp_path):
    file = jobs.write(questions(2))
    run = jobs.run(file)
    assert not report(run.folder, "--output", tmp_path / "a.html").exists()
    assert report(run.folder).read_bytes() == (tmp_path / "a.html").read_bytes()
    report(run.folder, "--output", run.folder / "summary.json", expect=2)
    (run.folder / "summary.json").write_text(json.dumps({"digest": "x"}))
    report(run.folder, expect=2)
    (run.folder / "summary.json").unlink()
    jobs.run(file, folder=run.folder)
    assert not (run.folder / "report.html").exists()


def test_the_settings_include_the_defaults_in_force(jobs):
    shown = dict(re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", report(jobs.run(questions(1)).folder).read_text()))
    assert [shown[f"sampling.{key}"] for key in ("temperature", "top_k", "max_tokens")] == ["1.0", "0", "24"]
