"""The real model's draws, against the softmax that transformers gives."""

import torch
from scipy import stats

from pipeline.data.chat import Renderer
from pipeline.model.model_config import ModelConfig
from tests.pipeline.model.test_decoder import expected_logits
from tests.support.engines import generate, make_engine, opened, request


def test_the_first_token_of_many_seeds_has_transformers_distribution():
    checkpoint, tokenizer = opened(ModelConfig().name)
    chat = [{"role": "user", "content": "Describe a morning at a harbour, in the rain."}]
    prompt = Renderer(tokenizer, {}).chat(chat).tokens[:28]  # it ends within the question, where many tokens are likely
    engine = make_engine(checkpoint.name, threads=2)
    drawn = generate(engine, [request(prompt, seed, max_tokens=1, temperature=0.9) for seed in range(1500)])

    chances = (expected_logits(checkpoint.folder, prompt)[-1].double() / 0.9).softmax(0)
    counts = torch.bincount(torch.tensor([one.token_ids[0] for one in drawn]), minlength=len(chances))
    common = chances * len(drawn) >= 5
    observed, wanted = ([*x[common].tolist(), x[~common].sum().item()] for x in (counts, chances * len(drawn)))
    assert len(observed) > 5
    assert stats.chisquare(observed, wanted).pvalue > 0.001
