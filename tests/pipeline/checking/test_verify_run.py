import json
import re
import shutil
import struct

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file

from pipeline.checking import record_checker
from pipeline.verify import main
from tests.support.forging import copied, cover_up, edit_json, edit_manifest, forge
from tests.support.jobs import Jobs, questions
from tests.support.schedules import SCHEMA
from tests.support.tiny import END, VOCABULARY

OTHER_NUMERICS = {"numerics": "cuda-1-sm90-bfloat16-triton3.9.0", "probe": "0123456789abcdef"}
NAME = "id 'q3', child 0, turn 0"  # the fifth record of shard 1


@pytest.fixture
def verify(capsys):
    def run(folder, *words, expect):
        """The lines before the count of what was recomputed, and all that it printed."""
        capsys.readouterr()
        code = main([str(folder), *map(str, words)])
        out, err = capsys.readouterr()
        assert code == expect, out + err
        assert "Traceback" not in err
        return out.partition("Recomputed: ")[0].splitlines(), out + err

    return run


def bump(number):
    """The next float32."""
    return struct.unpack("f", struct.pack("I", struct.unpack("I", struct.pack("f", number))[0] + 1))[0]


def at(column, place, change):
    def edit(row):
        items = list(row[column])
        items[place] = change(items[place])
        row[column] = items if isinstance(row[column], list) else "".join(items)

    return edit


def test_a_run_passes_without_its_input_and_is_left_as_it_is(chats, verify):
    before = chats.files
    faults, said = verify(chats.folder, expect=0)
    assert (faults, chats.files) == ([], before)
    assert f"24 of 24 stored completions, {chats.summary['output_tokens']} tokens" in said
    assert f"bit for bit.\nDigest: {chats.summary['digest']}" in said


def test_every_setting_every_kind_of_error_and_reused_rows_pass(jobs, verify):
    settings = [
        {"temperature": 0, "logprobs": 0},
        {"top_k": 5, "top_p": 0.8, "min_p": 0.02, "n": 3, "seed": 7},
        {"repetition_penalty": 1.4, "frequency_penalty": 0.5, "presence_penalty": -0.5, "max_tokens": 150},
        {"stop": ["e", "th"], "min_tokens": 3, "bad_words": ["a"], "logit_bias": {"70": 6}},
        {"json_schema": SCHEMA, "logprobs": 20},
        {"regex": "(ab|c+d){2,9}!"},
        {"choices": ["yes, sure", "no"]},
        {"logit_bias": {str(END): 100}},
        {"temperature": -1},
        {"stop_token_ids": [VOCABULARY]},
        {"choices": ["yes"], "min_tokens": 9},
        {"choices": ["x"], "bad_words": ["x"]},
    ]
    rows = [row | {"sampling": one} for row, one in zip(questions(len(settings), turns=2), settings, strict=True)]
    rows += [{"id": "empty", "prompt": ""}, {"id": "long", "turns": ["word " * 500, "And?"]}]
    first = jobs.run(rows[::2], expect=3)
    run = jobs.run(rows, f"output.reuse={first.folder}", "drafter.adaptive=false", expect=3)
    codes = {row["error"].partition(":")[0] for row in run.rows if row["error"]}
    assert codes == {"bad_setting", "no_token_allowed", "earlier_turn", "empty_prompt", "prompt_too_long"}
    assert run.summary["reused"] > 0
    verify(run.folder, expect=0)

    def reword(rows):
        next(row for row in rows if row["id"] == "empty")["error"] += "!"

    forge(run.folder, len(run.parts) - 1, reword)
    assert verify(run.folder, expect=1)[0][0].startswith("id 'empty', child 0, turn 0: error is")
    edit_manifest(run.folder, lambda manifest: manifest["versions"].update({"reprise-gen": "0.0.1"}))
    verify(run.folder, expect=0)


def test_raw_prompts_from_a_typed_source_pass_and_numbered_rows_are_named_when_missing(jobs, verify, tmp_path):
    table = pa.table({"prompt": ["the", "a st", "to"], "tags": [["x"], [], None], "score": [float("nan"), 1.5, None]})
    pq.write_table(table, tmp_path / "in.parquet")
    run = jobs.run(tmp_path / "in.parquet", "dataset.chat=false", "sampling.n=2", "seed=null")
    verify(run.folder, expect=0)
    forge(run.folder, 0, lambda rows: rows.__delitem__(slice(2, 4)))
    assert verify(run.folder, expect=1)[0] == ["id 1: is missing"]


FORGERIES = {
    "token": (at("token_ids", 7, lambda token: token + 1), r"token 7 is \d+, but should be \d+ \(it lost by"),
    "first token": (at("token_ids", 0, lambda token: END), r"token 0 is 1, .* not allowed there"),
    "unknown token": (at("token_ids", 3, lambda token: 10**9), "token 3 is 1000000000, but should be"),
    "cut short": (lambda row: row.update(token_ids=row["token_ids"][:9]), "token 9 is absent, but should be"),
    "one more": (lambda row: row["token_ids"].append(5), r"token \d+ is 5, but should be absent"),
    "character": (at("text", 4, lambda letter: "\x1b"), "text at character 4 is"),
    "prompt": (at("prompt", 20, str.swapcase), "prompt at character 20 is"),
    "prompt length": (lambda row: row.update(prompt_tokens=1), "prompt_tokens is 1,"),
    "seed": (lambda row: row.update(seed=row["seed"] ^ 1), r"seed is \d+, but should be \d+"),
    "id": (lambda row: row.update(id="q9"), "is stored under the id 'q9'"),
    "log-probability": (at("logprobs", 5, bump), "log-probability 5 is -"),
    "no log-probabilities": (lambda row: row.update(logprobs=None), "logprobs is null"),
    "alternative": (at("top_logprobs", 6, lambda tops: tops[::-1]), "top_logprobs entry 6 is"),
    "finish reason": (lambda row: row.update(finish_reason="stop"), "finish_reason is 'stop', but should be 'length'"),
    "error": (lambda row: row.update(error="empty_prompt: no.", token_ids=[]), "error is .* but should be null"),
}


@pytest.mark.parametrize("kind", FORGERIES)
def test_a_single_change_is_named_and_nothing_else_though_checksums_and_digest_fit(folder, verify, kind):
    change, message = FORGERIES[kind]
    forge(folder, 1, lambda rows: change(rows[4]))
    (fault,), said = verify(folder, expect=1)
    assert re.match(f"{NAME}: {message}", fault)
    assert "\x1b" not in said


@pytest.mark.parametrize(
    ("shard", "change", "fault"),
    [
        (1, lambda rows: rows.pop(4), f"{NAME}: is missing"),
        (2, lambda rows: rows.pop(), "id 'q5', child 1, turn 1: is missing"),
        (2, lambda rows: rows.__delitem__(slice(4, 8)), "row 5: is missing, after id 'q4'"),
        (1, lambda rows: rows.insert(4, rows[4]), f"{NAME}: is stored more than once"),
        (1, lambda rows: rows.append(rows[-1] | {"child": 2}), "id 'q3', child 2, turn 1: is stored, but the job has"),
        (1, lambda rows: rows.append(rows[-1] | {"row": 4}), "id 'q3': row 4 does not belong in data/part-00000001"),
        (1, lambda rows: rows.reverse(), "data/part-00000001.parquet: its rows are out of order"),
        (1, lambda rows: rows[5].update(input="{}"), "id 'q3', child 0, turn 1: its `input` is not that of"),
        (
            1,
            lambda rows: [row.update(input=row["input"].replace("data", "date")) for row in rows],
            "manifest.json: inp",
        ),
        (1, lambda rows: [row.update(input="[") for row in rows[4:]], "id 'q3': its `input` is not a row"),
    ],
)
def test_a_missing_repeated_or_misplaced_row_is_named(folder, verify, shard, change, fault):
    forge(folder, shard, change)
    (said,), _ = verify(folder, expect=1)
    assert said.startswith(fault)


def test_damaged_missing_and_foreign_files_are_named(folder, verify):
    (folder / "data/part-00000002.parquet").unlink()
    cover_up(folder)
    assert verify(folder, expect=1)[0] == ["rows 4 to 5: are missing, after id 'q3'"]
    forge(folder, 0, lambda rows: rows[0].update(token_ids=[None]), cover=False)
    (folder / "data/part-00000002.parquet").write_text("damaged")
    (folder / "data/more.parquet").write_text("")
    (folder / "stats/part-00000001.json").unlink()
    _, said = verify(folder, expect=1)
    for fault in (
        "more.parquet: is no part",
        "00.parquet: does not match its checksum",
        "null in `token_ids`",
        "rows 0 to 1: are missing",
        "01.parquet: its file under stats/",
        "02.parquet: cannot be read",
        "summary.json: digest is",
    ):
        assert fault in said


def test_the_summary_the_stats_and_the_manifest_must_fit_the_rows_and_each_other(folder, verify):
    edit_json(folder / "summary.json", lambda summary: summary.update(digest="0" * 64, output_tokens=1))
    edit_json(folder / "stats/part-00000001.json", lambda stats: stats.update(record_sum="1"))
    edit_json(folder / "manifest.json", lambda manifest: manifest["identity"].update({"sampling.top_k": 3, "seed": 1}))
    edit_json(folder / "manifest.json", lambda manifest: manifest.update(completions=20))
    assert [" ".join(fault.split()[:3]) for fault in verify(folder, expect=1)[0]] == [
        "manifest.json: the fingerprint",
        "manifest.json: seed is",
        "manifest.json: sampling.top_k is",
        "data/part-00000001.parquet: its rows",
        "summary.json: digest is",
        "summary.json: output_tokens is",
        "manifest.json: completions is",
    ]


def test_a_sample_is_a_seeded_share_and_the_checks_that_need_no_model_still_cover_all(folder, verify):
    assert "Recomputed: 1 of 24" in verify(folder, "--sample=0.001", expect=0)[1]
    assert "Recomputed: 12 of 24" in verify(folder, "--sample=0.5", expect=0)[1]
    for shard in range(3):
        forge(folder, shard, lambda rows: [row.update(seed=0, finish_reason="x") for row in rows])
    found = [verify(folder, "--sample=0.25", f"--seed={seed}", expect=1)[0] for seed in (1, 1, 2)]
    assert found[0] == found[1] != found[2]
    assert [sum(word in fault for fault in found[0]) for word in ("seed is", "finish_reason is")] == [24, 6]


def test_a_run_that_is_unfinished_or_has_crashed_rows_passes_only_as_partial(folder, verify):
    crashed = {"error": "crashed: it did.", "finish_reason": "error", "token_ids": [], "text": ""}
    forge(folder, 1, lambda rows: [row.update(crashed) for row in rows[4:]])
    assert verify(folder, expect=2)[0] == ["id 'q3': not checked, as it is stored as `crashed`"]
    for name in ("summary.json", "data/part-00000001.parquet", "stats/part-00000002.json"):
        (folder / name).unlink()
    assert "Incomplete: the run is not finished" in verify(folder, expect=2)[1]
    assert "Recomputed: 16 of 16" in verify(folder, "--partial", expect=0)[1]
    forge(folder, 2, lambda rows: rows.pop(), cover=False)
    assert verify(folder, "--partial", expect=1)[0] == ["id 'q5', child 1, turn 1: is missing"]


def test_a_model_that_has_moved_can_be_named_and_must_be_the_same(folder, tiny_model, tmp_path, verify):
    edit_manifest(folder, lambda manifest: manifest["model"].update(name=str(tmp_path / "gone")))
    assert "--model names another place" in verify(folder, expect=2)[1]
    moved = copied(tiny_model, tmp_path / "moved")
    verify(folder, "--model", moved, expect=0)
    nudge(moved)
    assert "is not the run's model: it differs in weights." in verify(folder, "--model", moved, expect=2)[1]


def nudge(model):
    """Move weights by about a unit in their last place, which changes logits as other rounding would."""
    weights, random = load_file(model / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in sorted(weights):
        weights[name] = (weights[name] * (1 + torch.randn(weights[name].shape, generator=random) / 200)).bfloat16()
    save_file(weights, model / "model.safetensors", {"format": "pt"})


def test_under_other_numerics_near_ties_are_measured_and_pass_but_a_forgery_does_not(chats, tmp_path, verify):
    model = tmp_path / "model"
    shutil.copytree(chats.manifest["model"]["name"], model)
    nudge(model)
    words = "sampling.logprobs=3", "sampling.top_p=0.9", "sampling.max_tokens=60", "sampling.ignore_eos=true"
    run = Jobs(model, tmp_path).run(questions(8, turns=2), *words, "sampling.presence_penalty=0.5")

    def as_from_a_gpu(manifest):
        manifest.update(OTHER_NUMERICS, model=chats.manifest["model"])
        manifest["identity"]["model.weights"] = chats.manifest["identity"]["model.weights"]

    edit_manifest(run.folder, as_from_a_gpu)
    (notice,), said = verify(run.folder, "--device=cpu", expect=0)
    assert notice.startswith("Other numerics: the run has cuda-1-sm90")
    equal, worst = re.search(r"Equal tokens: (\d+) of 960 .*\n.* at most ([\d.]+)\nLog-prob", said).groups()
    assert 860 < int(equal) < 960
    assert 0 < float(worst) < 0.5
    assert "bit for bit" not in said
    verify(run.folder, "--device=cpu", "--tolerance=0", expect=1)

    def change(rows):
        at("token_ids", 59, lambda token: token + 1)(rows[1])
        at("logprobs", 2, lambda logprob: logprob - 2)(rows[2])
        at("text", 2, lambda letter: "\n")(rows[4])

    forge(run.folder, 0, change)
    faults = verify(run.folder, "--device=cpu", expect=1)[0][1:]
    assert [fault.partition(" is ")[0] for fault in faults] == [
        "id 'q0', child 0, turn 1: token 59",
        "id 'q1', child 0, turn 0: log-probability 2",
        "id 'q2', child 0, turn 0: text at character 2",
    ]


@pytest.mark.parametrize("words", ["--sample=0", "--sample=5", "--sample=nan", "--tolerance=-1", "--kv-cache-gb=2e-5"])
def test_an_option_that_cannot_be_followed_is_exit_2(chats, verify, words):
    assert "Error: " in verify(chats.folder, words, expect=2)[1]


def test_no_failure_of_the_check_itself_looks_like_a_verdict(chats, tmp_path, monkeypatch, verify):
    assert "not a run folder" in verify(tmp_path, expect=2)[1]
    monkeypatch.setattr(record_checker.RecordChecker, "check", lambda *_: json.loads(""))
    assert main([str(chats.folder)]) == 2
