import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import export, verify
from pipeline.data.dataset_config import RunConfig
from pipeline.errors import UsageError
from tests.support.forging import copied
from tests.support.graded import give_scores
from tests.support.jobs import Jobs, questions
from tests.support.sources import Read, assistant, read_path, user


@pytest.fixture(scope="module")
def first(tiny_model, tmp_path_factory):
    """Two chats of two children and two turns, not to be changed. Its input file is gone."""
    jobs = Jobs(tiny_model, tmp_path_factory.mktemp("first"))
    file = jobs.write([])
    file.write_text(
        "".join(f'{{"id": "{name}", "turns": ["Q{name}", "Q2"], "price": 1.10}}\n' for name in ("a/0", "b"))
    )
    words = "sampling.n=2", "sampling.regex=[a-z]{5} ", "sampling.temperature=5", "sampling.logprobs=1"
    run = jobs.run(file, *words, "output.shard_rows=1")
    file.unlink()
    return run


def read(folder, **keys):
    return Read(RunConfig(path=str(folder), **keys))


def test_each_completion_is_a_row_that_leads_back_to_it(first):
    rows = read(first.folder, template="{{ id }} {{ turn }} {{ text }}{{ input.price }} {{ input.turns[turn] }}")
    assert rows.ids == [f"{name}/{child}/{turn}" for name in ("a/0", "b") for child in (0, 1) for turn in (0, 1)]
    for prompt, stored, source in zip(rows.prompts, map(json.loads, rows.inputs), first.rows, strict=True):
        asked = "Q2" if source["turn"] else f"Q{source['id']}"
        assert prompt == f"{source['id']} {source['turn']} {source['text']}1.10 {asked}"
        kept = source.keys() - {"token_ids", "logprobs", "top_logprobs", "input"}
        assert {name: stored[name] for name in kept} == {name: source[name] for name in kept}
        assert (stored["input"], stored["answer"]) == (json.loads(source["input"]), source["text"])


def test_a_template_that_names_a_column_of_the_source_is_told_where_that_is(first):
    with pytest.raises(UsageError, match=r"or the field input\.price\.$"):
        read(first.folder, template="{{ price }}")
    with pytest.raises(UsageError, match=r"Name one of them\.$"):
        read(first.folder, template="{{ cost }}")


def test_messages_are_the_chat_up_to_and_with_the_answer(first):
    said = [assistant(row["text"].strip()) for row in first.rows]
    chats = list(map(json.loads, read(first.folder, template="{{ messages }}").prompts))
    assert chats[2:4] == [[user("Qa/0"), said[2]], [user("Qa/0"), said[2], user("Q2"), said[3]]]


def test_with_no_prompt_named_the_same_chats_are_answered_anew_also_as_a_file(first):
    for rows in (read(first.folder, limit=2), read_path(first.folder, limit=2)):
        said = assistant(first.rows[0]["text"].strip())
        assert [sample.turns for sample in rows.samples] == [[[user("Qa/0")]], [[user("Qa/0"), said, user("Q2")]]]
    assert read(first.folder, chat=False).prompts == [row["prompt"] for row in first.rows]


def test_the_stored_tokens_after_the_stored_prompts_score_as_they_were_sampled(first, jobs):
    scored = jobs.run(first.folder, "dataset.chat=false", "dataset.continuations=token_ids").rows
    for column in ("prompt", "prompt_tokens", "token_ids", "logprobs"):
        assert [row[column] for row in scored] == [row[column] for row in first.rows]


def test_token_lists_and_grades_are_in_a_row_only_if_the_job_names_them(first, tmp_path):
    folder = copied(first.folder, tmp_path / "copy")
    with pytest.raises(UsageError, match="has no grades"):
        read(folder, template="{{ score }}")
    before = read(folder, prompt="text").inputs
    give_scores(folder, {"a/0": [1, 2, 3, None], "b": [5, 6, 7, 8]})
    assert read(folder, prompt="text").inputs == before
    assert "logprobs" not in before[0]
    prompts = read(folder, template="{{ score | default('none') }} {{ logprobs | length }} {{ token_ids }}").prompts
    assert prompts[2:4] == [
        f"{score} {len(row['logprobs'])} {row['token_ids']}"
        for score, row in zip((3.0, "none"), first.rows[2:4], strict=True)
    ]


def test_a_typed_input_is_an_object_and_completions_with_an_error_are_rows_too(jobs, tmp_path, caplog):
    table = pa.Table.from_pylist([{"prompt": text, "meta": {"n": 7}} for text in ("", "a\u2028")])
    pq.write_table(table, tmp_path / "rows.parquet")
    run = jobs.run(tmp_path / "rows.parquet", expect=3)
    rows = read(
        run.folder, template="{{ input.meta.n }} {{ messages | length }} {{ error | default('fine') | truncate(15) }}"
    )
    assert rows.prompts == ["7 0 empty_prompt...", "7 2 fine"]
    assert "has completions that hold an error (1)" in caplog.text


def test_what_is_no_finished_run_or_no_column_of_one_is_refused(first, tmp_path):
    with pytest.raises(UsageError, match=r"needs dataset\.path"):
        RunConfig()
    with pytest.raises(UsageError, match="is not a run folder"):
        read(tmp_path)
    with pytest.raises(UsageError, match=r"names 'price'.*It has: completion_id, row, id, .*messages, input"):
        read(first.folder, template="{{ price }}")
    folder = copied(first.folder, tmp_path / "copy")
    shutil.copy(folder / "data/part-00000000.parquet", folder / "data/part-00000001.parquet")
    with pytest.raises(UsageError, match=r"part-00000001\.parquet is missing or damaged"):
        read(folder)
    (folder / "summary.json").unlink()
    with pytest.raises(UsageError, match="is not finished"):
        read(folder)


def test_a_second_job_outlives_its_source_and_does_not_depend_on_where_or_how_that_was_stored(jobs, capsys):
    sources = [jobs.run(questions(3), "sampling.n=2", f"output.shard_rows={rows}") for rows in (1, 3)]
    words = "dataset=run", "dataset.template=Improve: {{ text }}"
    second, again = (jobs.run(source.folder, *words) for source in sources)
    assert second.parts == again.parts
    assert "leave out" not in capsys.readouterr().err
    assert export.main([str(second.folder), "messages", str(sources[0].folder / "manifest.json")]) == 2
    for _ in range(2):
        assert export.main([str(second.folder), "messages", str(sources[0].folder / "improved.jsonl")]) == 0
    third = read(second.folder, template="{{ input.input.turns[0] }}")
    assert (third.ids[1], third.prompts[1]) == ("q0/1/0/0/0", questions(1)[0]["turns"][0])
    shutil.rmtree(sources[0].folder)
    assert verify.main([str(second.folder)]) == 0


def test_another_job_scores_the_stored_answers_in_their_own_chats(jobs, first):
    scored = jobs.run(first.folder, "dataset=run", "dataset.continuations=text")
    assert [(row["prompt"], row["text"]) for row in scored.rows] == [(row["prompt"], row["text"]) for row in first.rows]
