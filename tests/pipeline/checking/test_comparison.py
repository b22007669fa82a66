import pytest

from pipeline.diff import main
from tests.support.forging import forge
from tests.support.jobs import questions


@pytest.fixture
def diff(capsys):
    def run(*words, expect):
        capsys.readouterr()
        code = main(list(map(str, words)))
        out, err = capsys.readouterr()
        assert code == expect, out + err
        assert "Traceback" not in err
        return out + err

    return run


def test_runs_are_equal_whatever_their_shards_row_order_and_drafter(jobs, diff):
    rows, words = [*questions(5, turns=2), {"id": "bad", "prompt": ""}], ("sampling.logprobs=2", "sampling.n=2")
    a = jobs.run(rows, *words, "output.shard_rows=2", expect=3).folder
    b = jobs.run(rows[::-1], *words, "output.shard_rows=5", "drafter=none", expect=3).folder
    assert diff(a, a, expect=0).endswith("22 equal, 0 different, 0 only in A, 0 only in B\nThe runs are equal.\n")
    said = diff(a, b, expect=0)
    assert 'Other settings:\n  drafter: "suffix" in A, "none" in B\n  output.shard_rows: 2 in A, 5 in B\n' in said
    assert "equal, in another row order" in said


def test_it_names_the_settings_counts_the_completions_and_shows_where_the_first_part(jobs, diff):
    a = jobs.run(questions(7))
    b = jobs.run(questions(9)[1:], "sampling.temperature=1.3")
    shared = {key: (tokens, b.outputs()[key]) for key, tokens in a.outputs().items() if key[0] != "q0"}
    parted = {key[0]: pair for key, pair in shared.items() if pair[0] != pair[1]}
    said = diff(a.folder, b.folder, "--show=2", expect=1)
    assert "  sampling.temperature: 1.0 in A, 1.3 in B\n" in said.partition("Other settings")[0]
    assert f"{6 - len(parted)} equal, {len(parted)} different, 1 only in A, 2 only in B" in said
    for name, (ours, theirs) in list(parted.items())[:2]:
        place = next(place for place, token in enumerate(ours) if token != theirs[place])
        assert f"id {name!r}, child 0, turn 0:\n    token {place}: {ours[place]} in A, {theirs[place]} in B" in said
    assert said.count("    token ") == 2 < len(parted)
    assert "id 'q0', child 0, turn 0: only in A\n  id 'q7', child 0, turn 0: only in B\n" in said


def move_an_alternative(row):
    row["top_logprobs"][4].insert(0, row["top_logprobs"][3].pop())


@pytest.mark.parametrize(
    ("change", "place"),
    [
        (lambda row: row.update(text=row["text"][:3] + "\x1b[2J"), "text at character 3"),
        (lambda row: row.update(prompt=row["prompt"] + " "), "prompt at character"),
        (lambda row: row.update(seed=1), "seed: "),
        (lambda row: row.update(prompt_tokens=1), "prompt_tokens: "),
        (lambda row: row.update(error=""), "error:"),
        (lambda row: row.update(finish_reason="x"), "finish_reason: "),
        (lambda row: row.update(logprobs=None), "logprobs: a list in A, null in B"),
        (lambda row: row["token_ids"].pop(), "in A, absent in B"),
        (lambda row: row["logprobs"].__setitem__(2, -0.0), "log-probability 2: "),
        (lambda row: row["top_logprobs"][5][1].update(logprob=0.5), "top_logprobs entry 5: "),
        (lambda row: row["top_logprobs"][6][0].update(token_id=0), "top_logprobs entry 6: "),
        (move_an_alternative, "top_logprobs entry 3: "),
    ],
)
def test_a_change_in_any_column_shows_though_the_summaries_have_one_digest(chats, folder, diff, change, place):
    forge(folder, 1, lambda rows: change(rows[5]), cover=False)
    said = diff(chats.folder, folder, expect=1)
    assert "23 equal, 1 different" in said
    assert place in said.partition("id 'q3', child 0, turn 1:\n")[2].splitlines()[0]
    assert "\x1b" not in said


def test_an_unfinished_run_can_differ_but_not_be_equal(chats, folder, diff):
    (folder / "summary.json").unlink()
    (folder / "data/part-00000001.parquet").unlink()
    assert "16 equal, 0 different, 8 only in A" in diff(chats.folder, folder, expect=2)
    forge(folder, 0, lambda rows: rows[0].update(text="?"), cover=False)
    diff(folder, chats.folder, expect=1)


def test_a_damaged_run_or_none_is_exit_2(chats, folder, tmp_path, diff):
    assert "not a run folder" in diff(chats.folder, tmp_path, expect=2)
    assert "--show" in diff(chats.folder, folder, "--show=-1", expect=2)
    forge(folder, 0, lambda rows: rows.append(rows[0]))
    assert "more than once" in diff(chats.folder, folder, expect=2)
    (folder / "data/part-00000001.parquet").unlink()
    assert "missing or damaged" in diff(folder, chats.folder, expect=2)
