import numpy as np
import pytest
import torch

from pipeline.checking.margin import margin
from reprise_kernels.reference import pick
from reprise_kernels.steps import plain_sampling

SETTINGS = [
    {},
    {"temperature": 0.1},
    {"temperature": 2.0},
    {"temperature": 1.0, "top_k": 3},
    {"temperature": 1.0, "top_p": 0.7},
    {"temperature": 1.5, "min_p": 0.3},
    {"temperature": 1.5, "min_p": 0.05, "top_k": 6, "top_p": 0.9},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_a_token_that_wins_under_small_errors_lost_by_no_more_than_they_explain(settings):
    """The reference sampler is the oracle. Errors of up to 0.2 each way open a gap of up to 0.4."""
    random, margins, forged = np.random.default_rng(0), [], []
    for seed in range(150):
        logits, sampling = torch.from_numpy(random.normal(0, 2, 30)), plain_sampling(1, seeds=seed, **settings)
        own, other = (
            pick(logits, sampling, 0),
            pick(logits + torch.from_numpy(random.choice([-0.2, 0.2], 30)), sampling, 0),
        )
        assert margin(logits, sampling, 0, own) == 0
        margins += [margin(logits, sampling, 0, other)] * (other != own)
        forged.append(margin(logits, sampling, 0, (own + 1) % 30))
    assert len(margins) > 1
    assert 0 < min(margins) <= max(margins) <= 0.4
    assert np.median(forged) > 1.5


def test_edits_count_and_a_banned_token_lost_without_bound():
    edits = {"edit_starts": [0, 2], "edit_tokens": [0, 1], "edit_values": [[-np.inf, 1, 0], [0, 2, 0.5]]}
    logits, sampling = torch.tensor([9.0, 8.0, 5.0]), plain_sampling(1, **edits)
    assert [margin(logits, sampling, 0, token) for token in range(3)] == [np.inf, 1.5, 0]
