import pytest
import torch

from benchmarks.accuracy import sampled_distance


def test_the_estimate_from_sampled_tokens_is_the_divergence():
    random = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(20_000, 30, generator=random, dtype=torch.float64)
    reference = logits.log_softmax(1)
    engine = (logits + 0.1 * torch.randn(logits.shape, generator=random)).log_softmax(1)
    tokens = torch.multinomial(engine.exp(), 1, generator=random)
    logprobs = engine.gather(1, tokens).flatten().tolist()
    estimate = sampled_distance(lambda *_: reference, [[0]], [tokens.flatten().tolist()], [logprobs])
    assert estimate == pytest.approx((engine.exp() * (engine - reference)).sum(1).mean().item(), rel=0.05)
