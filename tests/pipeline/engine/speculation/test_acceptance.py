import numpy as np
import pytest

from drafters.protocol import Drafts
from pipeline.engine.speculation.acceptance import CURVE_PROBS, AcceptanceRates
from pipeline.engine.speculation.verification import AcceptedTokens

SEQUENCES = 500


def learned(real_rate):
    """From drafts of one token, none of which is verified."""
    rates, random = AcceptanceRates(), np.random.default_rng(0)
    zeros, ones = np.zeros(SEQUENCES, np.int32), np.ones(SEQUENCES, np.int32)
    for _ in range(65):
        probs = random.random((SEQUENCES, 1), np.float32)
        sampled = (random.random(probs.shape) < real_rate(probs)).astype(np.int32)
        no_node = -ones[:, None]
        rates.observe(
            Drafts(ones, ones[:, None], no_node, probs), zeros, AcceptedTokens(ones, zeros, sampled, no_node, no_node)
        )
    return rates


def test_rates_are_learned_from_tokens_that_were_not_worth_a_row():
    rates = learned(lambda prob: prob**2)
    assert rates.curve == pytest.approx(CURVE_PROBS**2, abs=0.03)
    assert rates.prob_for(0.25) == pytest.approx(0.5, abs=0.03)


def test_the_curve_rises_even_for_a_drafter_that_ranks_its_tokens_backwards():
    rates = learned(lambda prob: 1 - prob)
    assert (np.diff(rates.curve) > 0).all()
    assert rates.curve[1:] == pytest.approx(0.5, abs=0.03)
    assert rates.prob_for(0.9) == 1
