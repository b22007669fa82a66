import pytest

PROMPT = "Say this twenty times: the tea is hot."


@pytest.fixture(params=[("drafter=none",), ("drafter.adaptive=false",)], ids=["plain", "speculative"])
def mode(request):
    return request.param


def seeded(name, seed, **settings):
    return {"id": name, "prompt": PROMPT, "sampling": {"seed": seed, **settings}}


def alone(jobs, rows, *words):
    """Each row as the only one in its job, with no drafter."""
    return {key: tokens for row in rows for key, tokens in jobs.run([row], *words, "drafter=none").outputs().items()}


def distinct(outputs):
    return len(set(map(tuple, outputs.values())))


def test_own_seeds_hold_in_any_order_and_in_a_reused_slot(jobs, mode):
    rows = [seeded(f"s{seed}", seed, temperature=100) for seed in (30, 31, 0)]
    expected = alone(jobs, rows)
    assert distinct(expected) == 3
    assert jobs.run(rows, *mode).outputs() == expected
    assert jobs.run(rows[::-1], *mode, "engine.max_sequences=2").outputs() == expected


def test_rows_with_and_without_seeds_and_with_other_settings_each_equal_their_run_alone(jobs, mode):
    rows = [
        seeded("own", 7),
        {"id": "none", "prompt": PROMPT},
        seeded("null", None),
        seeded("greedy", 1, temperature=0),
        seeded("k", 1, temperature=3, top_k=3),
        seeded("p", 1, temperature=3, top_p=0.9),
    ]
    expected = alone(jobs, rows, "sampling.temperature=0.1")
    assert len({tuple(expected[name, 0, 0]) for name in ("greedy", "k", "p")}) == 3
    assert jobs.run(rows, "sampling.temperature=0.1", *mode).outputs() == expected


@pytest.mark.parametrize("seed", ["5", "null"])
def test_eight_children_differ_and_the_recorded_run_seed_repeats_them(jobs, mode, seed):
    rows = [{"prompt": PROMPT}]
    run = jobs.run(rows, "sampling.n=8", f"seed={seed}", *mode)
    assert len({row["seed"] for row in run.rows}) == distinct(run.outputs()) == 8
    assert run.manifest["seed_drawn"] == (seed == "null")
    assert jobs.run(rows, "sampling.n=8", f"seed={run.manifest['seed']}").parts == run.parts


def test_a_drawn_seed_is_new_for_each_run_and_kept_on_resume(jobs):
    rows = [{"prompt": PROMPT}]
    first, second = jobs.run(rows, "seed=null"), jobs.run(rows, "seed=null")
    assert first.manifest["seed"] != second.manifest["seed"]
    parts = first.parts
    (first.folder / "data/part-00000000.parquet").unlink()
    assert jobs.run(rows, "seed=null", folder=first.folder).parts == parts


def test_raising_n_keeps_the_earlier_children(jobs, mode):
    rows = [{"turns": [PROMPT, "More."]}]
    assert jobs.run(rows, "sampling.n=8", *mode).rows[:8] == jobs.run(rows, "sampling.n=4", *mode).rows


def test_neighbouring_seeds_and_equal_prompts_give_different_outputs(jobs, mode):
    rows = [seeded("a", 5), seeded("b", 6), {"id": "c", "prompt": PROMPT}, {"id": "d", "prompt": PROMPT}]
    assert distinct(jobs.run(rows, "sampling.n=2", *mode).outputs()) == 8


def test_a_childs_first_seed_gives_its_whole_conversation_again(jobs, mode):
    turns = [PROMPT, "More."]
    child = jobs.run([{"turns": turns}], "sampling.n=3", *mode).rows[4:]
    again = jobs.run([{"turns": turns, "sampling": {"seed": child[0]["seed"]}}], "seed=9").rows
    assert [(row["seed"], row["token_ids"]) for row in again] == [(row["seed"], row["token_ids"]) for row in child]


def test_unusual_own_seeds(jobs, mode):
    given = [0, 2**63 - 1, 2**63, 2**64 + 3, 3, -2, "7", 7, -1, 1.5, True]
    run = jobs.run([seeded(f"r{i}", seed) for i, seed in enumerate(given)], *mode, expect=3)
    rows = run.rows
    assert [row["seed"] for row in rows[:8]] == [0, 2**63 - 1, 0, 3, 3, 2**63 - 2, 7, 7]
    assert all(rows[a]["token_ids"] == rows[b]["token_ids"] for a, b in ((0, 2), (3, 4), (6, 7)))
    assert rows[8]["token_ids"] == jobs.run([{"id": "r8", "prompt": PROMPT}]).rows[0]["token_ids"]
    assert [row["error"] for row in rows[8:]] == [
        None,
        "bad_setting: sampling.seed must be an integer or null, not 1.5.",
        "bad_setting: sampling.seed must be an integer or null, not True.",
    ]


def test_columns_named_like_settings_are_data(jobs):
    marked = jobs.run([{"prompt": PROMPT, "seed": 5, "temperature": 0, "n": 3}])
    assert marked.outputs() == jobs.run([{"prompt": PROMPT}]).outputs()
