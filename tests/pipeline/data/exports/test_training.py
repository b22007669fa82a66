import datetime
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.export import main
from tests.support.graded import give_scores
from tests.support.jobs import questions
from tests.support.sources import assistant, user

VARIED = ("sampling.temperature=5", "sampling.ignore_eos=true", "sampling.max_tokens=6")
SUMS = [
    {"id": f"s{i}", "prompt": f"{i} + 1?", "answer": answer, "sampling": {"choices": choices}}
    for i, (answer, choices) in enumerate([("1", ["1", "2"]), ("x", ["1", "2"]), ("3", ["3"]), ("4", ["4", "5"])])
]


def exported(run, format, *options):
    file = run.folder.with_suffix(f".{format}")
    assert main([str(run.folder), format, str(file), *options]) == 0
    return [json.loads(line, parse_constant=lambda name: 1 / 0) for line in file.read_text().splitlines()]


def test_the_best_and_the_worst_are_those_of_a_plain_sort_and_the_rest_are_counted(jobs, capsys):
    run = jobs.run(questions(40), "sampling.n=4", "output.shard_rows=7", *VARIED)
    draw = random.Random(0)
    scores = {f"q{i}": draw.choices([None, 0, 0, 0.5, 1, 2], k=4) for i in range(38)}
    scores |= {"q38": [None] * 4, "q39": [None, 2, 2, None]}
    give_scores(run.folder, scores)
    said = {(row["id"], row["child"]): assistant(row["text"].strip()) for row in run.rows}
    sft, dpo = [], []
    for source in questions(40):
        name, prompt = source["id"], [user(source["turns"][0])]
        scored = [(score, child) for child, score in enumerate(scores[name]) if score is not None]
        if not scored:
            continue
        (low, worst), (high, best) = sorted(scored)[0], sorted(scored, key=lambda pair: (-pair[0], pair[1]))[0]
        shared = {"id": name, "input": source}
        if high >= 1:
            sft.append(shared | {"child": best, "score": high, "messages": [*prompt, said[name, best]]})
        if high > low:
            pair = {"prompt": prompt, "chosen": [said[name, best]], "rejected": [said[name, worst]]}
            dpo.append(shared | pair | {"score_chosen": high, "score_rejected": low})
    assert max(len(sft), len(dpo)) < 39
    for format, lines, reason in (("sft", sft, "no passing answer"), ("dpo", dpo, "no difference")):
        capsys.readouterr()
        assert exported(run, format) == lines
        told = capsys.readouterr().out
        assert f"rows left out with {reason}: {39 - len(lines)}" in told
        assert "rows left out with no score: 1" in told
        assert f"lines whose best answer was cut short: {len(lines)}" in told


def test_a_chat_passes_only_in_every_turn_and_a_pair_parts_at_the_first_answer(jobs):
    run = jobs.run(questions(1, turns=2), "sampling.n=4", "dataset.system=Be brief.", *VARIED)
    give_scores(run.folder, {"q0": [10, 6, 7, 7, 1, 2, 10, None]}, pass_score=7)
    said = [assistant(row["text"].strip()) for row in run.rows]
    prompt = [{"role": "system", "content": "Be brief."}, user(questions(1)[0]["turns"][0])]
    (chat,), (pair,) = exported(run, "sft"), exported(run, "dpo")
    assert chat["messages"] == [*prompt, said[2], user("And then?"), said[3]]
    assert pair["prompt"] == prompt
    assert pair["chosen"] == [said[0], user("And then?"), said[1]]
    assert pair["rejected"] == [said[4], user("And then?"), said[5]]
    assert (pair["score_chosen"], pair["score_rejected"]) == (8, 1.5)


def test_one_text_with_two_scores_is_no_pair(jobs):
    run = jobs.run([{"prompt": "a", "sampling": {"choices": ["b"]}}], "sampling.n=2")
    give_scores(run.folder, {"0": [1, 0]})
    assert exported(run, "dpo") == []


def test_a_typed_source_row_becomes_strict_json(jobs, tmp_path):
    row = {"prompt": "a", "day": datetime.date(2026, 1, 2), "raw": b"\xff", "nested": {"x": [float("nan"), 1.5]}}
    table = pa.Table.from_pylist([row]).append_column("map", pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())))
    pq.write_table(table, tmp_path / "rows.parquet")
    run = jobs.run(tmp_path / "rows.parquet")
    give_scores(run.folder, {"0": [1]})
    wanted = {"prompt": "a", "day": "2026-01-02", "raw": "ff", "nested": {"x": [None, 1.5]}, "map": {"k": 1}}
    assert exported(run, "sft")[0]["input"] == wanted


def test_a_job_writes_both_files_and_a_partial_export_grades_the_committed_shards(jobs, capsys):
    words = "sampling.n=8", "sampling.temperature=50", "grader=exact", "output.shard_rows=1", "output.export=[sft,dpo]"
    run = jobs.run(SUMS, *words)
    whole = {name: (run.folder / f"exports/{name}.jsonl").read_text().splitlines() for name in ("sft", "dpo")}
    whole = {name: list(map(json.loads, lines)) for name, lines in whole.items()}
    assert [line["messages"][-1]["content"] for line in whole["sft"]] == ["1", "3", "4"]
    assert [line["rejected"] for line in whole["dpo"]] == [[assistant("2")], [assistant("5")]]
    for name in ("summary.json", "grades.json", "stats/part-00000000.json"):
        (run.folder / name).unlink()
    files = run.files
    for format, lines in whole.items():
        assert exported(run, format, "--partial") == lines[1:]
        assert "rows that are not finished: 1" in capsys.readouterr().out
    assert run.files == files


def test_a_run_without_grades_is_refused_with_the_remedy(jobs, capsys):
    run = jobs.run(questions(1))
    assert main([str(run.folder), "sft", "-"]) == 2
    assert "reprise grade" in capsys.readouterr().err
    give_scores(run.folder, {"q0": [1]})
    assert main([str(run.folder), "sft", str(run.folder / "grades.json")]) == 2
    assert "part of the run itself" in capsys.readouterr().err
    (run.folder / "summary.json").unlink()
    assert main([str(run.folder), "dpo", "-", "--partial"]) == 2
    assert "has no grader. Finish the run" in capsys.readouterr().err


def test_scored_continuations_and_token_id_prompts_export_as_chats(jobs):
    scored = jobs.run([{"prompt": "Is it?", "choices": ["no", "yes"]}], "dataset.continuations=choices")
    assert [(line["messages"], line["finish_reason"]) for line in exported(scored, "messages")] == [
        ([user("Is it?"), assistant(choice)], "scored") for choice in ("no", "yes")
    ]
    assert main([str(scored.folder), "openai-batch", "-"]) == 2
    give_scores(scored.folder, {"0": [0, 1]})
    assert exported(scored, "dpo")[0]["chosen"] == [assistant("yes")]

    run = jobs.run([{"prompt_token_ids": [0, 70, 71]}])
    give_scores(run.folder, {"0": [1]})
    assert exported(run, "sft")[0]["messages"] == [user("<|start|>bc"), assistant(run.rows[0]["text"])]
