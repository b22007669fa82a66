import math

import pytest

from pipeline.data.store.digest import digest, record_sum
from pipeline.data.store.output_config import default_shard_rows
from pipeline.data.store.parts import RECORD_COLUMNS, Record

RECORD = Record(0, "a", 0, 0, 5, "p", 1, "t", [7], [-0.5], [[{"token_id": 7, "logprob": -0.5}]], "stop", None)
CHANGES = {"row": 1, "id": "b", "child": 1, "turn": 1, "seed": 6, "prompt": "q", "prompt_tokens": 2, "text": "u"}
CHANGES |= {"token_ids": [8], "logprobs": [-math.inf], "top_logprobs": [[]], "finish_reason": "length", "error": "e"}


def test_the_digest_covers_every_column_and_notices_a_repeated_row():
    runs = [[RECORD], [RECORD, RECORD], *([RECORD._replace(**{name: CHANGES[name]})] for name in RECORD_COLUMNS)]
    assert len({digest(record_sum(run)) for run in runs}) == len(runs)


def test_the_digest_is_fixed_for_good():
    assert digest(record_sum([RECORD])) == "521590a26c8e099b35f563ad3a29cecaf80c20d4c5cea0f210dd92bf2a500628"


@pytest.mark.parametrize(
    ("rows", "completions", "size"), [(80, 160, 8), (10**6, 10**6, 1024), (1000, 16_000, 8), (3, 60_000, 1)]
)
def test_the_default_shard_follows_the_size_of_the_job(rows, completions, size):
    assert default_shard_rows(rows, completions) == size
