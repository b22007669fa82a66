"""Rows that begin alike start together."""

import random
from itertools import combinations

import pytest

from pipeline.data.sample import Sample
from pipeline.generation.conversation import Conversation
from pipeline.generation.row_order import by_shared_prefix
from reprise import LLM
from tests.support.stopping import generating

LONG = 1100  # characters: wherever a passage begins, it holds a whole piece


def order_of(samples):
    conversations = [Conversation(row, sample, 0, {}, None) for row, sample in enumerate(samples, 100)]
    return [conversation.row - 100 for conversation in by_shared_prefix(conversations)]


FORMS = {
    "text": lambda passage, question: Sample("", text=passage + question),
    "chat": lambda passage, question: Sample("", [[{"role": "user", "content": passage + question}]]),
    "token ids": lambda passage, question: Sample("", token_ids=list((passage + question).encode())),
    "tools": lambda passage, question: Sample(
        "", [[{"role": "user", "content": question}]], template_args={"tools": [{"description": passage}]}
    ),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_questions_on_a_passage_follow_its_first(form):
    samples = [form(letter * LONG, question) for question in ("Why?", "How?") for letter in "cab"]
    assert order_of(samples) == [0, 3, 1, 4, 2, 5]


@pytest.mark.parametrize("common", ["", "Answer briefly. ", "x" * LONG])
def test_rows_that_share_only_what_all_share_keep_their_order(common):
    texts = [common + letter * size for letter, size in zip("dbeac", (3 * LONG, 0, LONG, 5, 2 * LONG), strict=True)]
    assert order_of([Sample("", text=text) for text in texts]) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("seed", range(5))
def test_no_row_comes_between_two_that_share_more_with_each_other(seed):
    chance = random.Random(seed)
    outlines = ["".join(chance.choices("abc", k=chance.randrange(4))) for _ in range(30)]  # a letter for a passage
    order = order_of([Sample("", text="".join(letter * LONG for letter in outline)) for outline in outlines])
    assert sorted(order) == list(range(30))
    for before, between, after in combinations([outlines[row] for row in order], 3):
        shared = max(size for size in range(len(before) + 1) if before[:size] == after[:size])
        assert between[:shared] == before[:shared]


def test_a_job_and_an_llm_start_rows_in_that_order_and_return_them_in_input_order(jobs, tiny_model):
    prompts = [f"{word} " * 130 + question for question in ("Why?", "How?") for word in ("the", "and")]
    with generating() as keys:
        run = jobs.run([{"prompt": text} for text in prompts], "engine.max_sequences=1", "sampling.max_tokens=4")
    assert [row for row, _, _ in keys] == [0, 2, 1, 3]

    with LLM(tiny_model, keys={"engine.max_sequences": 1}, progress=False) as llm, generating() as keys:
        records = llm.generate(prompts, max_tokens=4)
    assert [row for row, _, _ in keys] == [0, 2, 1, 3]
    assert [(record.row, record.error) for record in records] == [(row, None) for row in range(4)]
    assert [record.token_ids for record in records] == [row["token_ids"] for row in run.rows]
