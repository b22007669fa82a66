"""Each setting against transformers' processor for it, or a plain oracle, on the engine's own logits."""

import numpy as np
import pytest
import torch
from scipy import stats
from transformers.generation import logits_process as hf

from pipeline.engine.sampling.compiled_params import ParamsCompiler
from pipeline.engine.sampling.logit_edits import write_edits
from pipeline.engine.sampling.params import SamplingParams
from reprise_kernels import reference
from reprise_kernels.cpu.backend import CpuKernels
from reprise_kernels.interface import Limits, Rows
from reprise_kernels.steps import Piece, plain_sampling, plain_step
from tests.support.engines import generate, make_engine, opened, request
from tests.support.tiny import END, VOCABULARY

PROMPT = [70, 71, 72, 62]


def counted(frequency, presence):
    def process(ids, scores):
        counts = torch.bincount(ids[0, len(PROMPT) :], minlength=VOCABULARY)
        return scores - frequency * counts - presence * (counts > 0)

    return process


@pytest.mark.parametrize(
    ("settings", "processors"),
    [
        ({"repetition_penalty": 1.3}, [hf.RepetitionPenaltyLogitsProcessor(1.3)]),
        ({"frequency_penalty": 0.4, "presence_penalty": -0.7}, [counted(0.4, -0.7)]),
        ({"min_tokens": 5}, [hf.MinNewTokensLengthLogitsProcessor(len(PROMPT), 5, END)]),
        ({"bad_words": ["YZY", "X"]}, [hf.NoBadWordsLogitsProcessor([[61, 62, 61], [60]])]),
        (
            {"logit_bias": {61: -3, 9: 2}, "repetition_penalty": 2, "frequency_penalty": 1},
            [
                hf.SequenceBiasLogitsProcessor([[[61], -3.0], [[9], 2.0]]),
                hf.RepetitionPenaltyLogitsProcessor(2.0),
                counted(1, 0),
            ],
        ),
    ],
)
def test_edits_agree_with_transformers_at_every_node_of_a_tree(tiny_model, settings, processors):
    edits = ParamsCompiler(*opened(tiny_model)).compile(SamplingParams().updated(settings)).edits
    random = np.random.default_rng(0)
    entries = np.full(VOCABULARY, -1, np.int32)
    for _ in range(20):
        known = np.array([*PROMPT, *random.integers(60, 63, random.integers(6))], np.int32)
        draft, parents = random.integers(60, 63, 8).astype("i4"), random.integers(-1, np.arange(8)).astype("i4")
        counts, tokens, values = write_edits(edits, known, np.int32(len(PROMPT)), draft, parents, entries)
        sampling = plain_sampling(9, edit_starts=np.cumsum([0, *counts]), edit_tokens=tokens, edit_values=values)
        texts = {-1: known.tolist()}
        for node in range(-1, 8):
            texts[node] = texts[-1] if node < 0 else [*texts[parents[node]], int(draft[node])]
            logits = expected = torch.from_numpy(random.normal(size=(1, VOCABULARY)))
            for process in processors:
                expected = process(torch.tensor([texts[node]]), expected)
            torch.testing.assert_close(reference.edited(logits[0], sampling, node + 1), expected[0], atol=1e-5, rtol=0)


def frequencies(logits, samples=20_000, **settings):
    kernels = CpuKernels(Limits(samples, samples, 1, samples), threads=1)
    buffer = kernels.buffer(Rows.OUTPUTS, len(logits), float32=True)
    kernels.write(buffer, logits.expand(samples, -1))
    row = np.arange(samples)
    step = plain_step([Piece([0] * samples, range(samples))], seeds=row // 100, indices=row % 100, **settings)
    return np.bincount(kernels.run(step, lambda: kernels.sample(buffer)).tokens, minlength=len(logits))


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({}, []),
        ({"top_k": 12}, [hf.TopKLogitsWarper(12)]),
        ({"top_p": 0.7}, [hf.TopPLogitsWarper(0.7)]),
        ({"min_p": 0.2}, [hf.MinPLogitsWarper(0.2)]),
        (
            {"min_p": 0.05, "top_k": 30, "top_p": 0.9},
            [hf.MinPLogitsWarper(0.05), hf.TopKLogitsWarper(30), hf.TopPLogitsWarper(0.9)],
        ),
    ],
)
@pytest.mark.parametrize("temperature", [0.7, 1.5])
def test_draws_follow_the_softmax_of_what_transformers_keeps(settings, warpers, temperature):
    logits = torch.randn(150, generator=torch.Generator().manual_seed(1)) * 0.7
    scores = logits[None].double() / temperature
    for warp in warpers:
        scores = warp(None, scores)
    expected, found = scores[0].softmax(0).numpy(), frequencies(logits, temperature=temperature, **settings)
    assert np.array_equal(found > 0, expected > 0)
    assert stats.chisquare(found[found > 0], expected[found > 0] * found.sum()).pvalue > 0.001


@pytest.mark.parametrize(
    ("settings", "kept"),
    [({"top_k": 3}, [20, 21, 90]), ({"top_p": 0.09}, [20, 21, 22, 23, 90]), ({"temperature": 0}, [90])],
)
def test_among_ties_the_lowest_ids_are_kept(settings, kept):
    logits = torch.full((100,), -50.0)
    logits[20:70], logits[90], logits[95] = 0, 0.01, -1
    assert np.flatnonzero(frequencies(logits, 500, **{"temperature": 1} | settings)).tolist() == kept


def test_a_stop_string_that_is_a_special_token_stops_at_that_token(tiny_model):
    [found] = generate(make_engine(tiny_model), [request(PROMPT, stop="<|user|>", logit_bias={3: 100})])
    assert (found.token_ids, found.text, found.finish_reason) == ([3], "", "stop")


@pytest.mark.parametrize(("ignore_eos", "tokens", "reason"), [(False, 1, "stop"), (True, 24, "length")])
def test_ignore_eos_runs_past_the_end_token(tiny_model, ignore_eos, tokens, reason):
    [found] = generate(make_engine(tiny_model), [request(PROMPT, ignore_eos=ignore_eos, logit_bias={END: 100})])
    assert (found.token_ids, found.finish_reason) == ([END] * tokens, reason)
