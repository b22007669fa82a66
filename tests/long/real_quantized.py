"""SmolLM2-135M as compressed-tensors quantises and writes it, against that library's dequantised model."""

import pytest
import torch

from pipeline.data.chat import Renderer
from pipeline.model.checkpoint import resolve
from pipeline.model.model_config import ModelConfig
from tests.support.dequantized import reference_logprobs, rounded_matrices
from tests.support.engines import generate, make_engine, opened, request
from tests.support.formats import NVFP4, compress_model

SCHEMES = {
    "int8": {"strategy": "channel"},
    "int4": {"num_bits": 4, "group_size": 64, "symmetric": False},
    "nvfp4": NVFP4,
    "fp8": {"type": "float", "strategy": "channel"},
}
CHAT = [{"role": "user", "content": "Compose an engaging travel blog post about a recent trip to Hawaii."}]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_greedy_answers_log_probabilities_are_the_dequantised_models(tmp_path, scheme):
    source, tokenizer = opened(ModelConfig().name)
    groups = {"all": {"targets": ["Linear"], "weights": SCHEMES[scheme]}}
    folder, dequantized = compress_model(source.folder, tmp_path / scheme, groups)
    checkpoint = resolve(ModelConfig(str(folder)))
    engine = make_engine(folder, max_context=512)
    prompt = Renderer(tokenizer, {}).chat(CHAT).tokens
    [answer] = generate(engine, [request(prompt, temperature=0, max_tokens=100, logprobs=0)])
    tokens, logprobs = answer.token_ids, torch.tensor(answer.logprobs)
    assert len(tokens) > 50

    def errors(rounded):
        expected = reference_logprobs(source.folder, dequantized, prompt + tokens[:-1], rounded=rounded)
        return (expected[len(prompt) - 1 :][range(len(tokens)), tokens] - logprobs).abs()

    as_it_is, head_rounded = errors(set()), errors(rounded_matrices(checkpoint))
    print(f"\n{scheme}: mean {as_it_is.mean():.4f}, largest {as_it_is.max():.4f}, or {head_rounded.max():.4f}")
    assert as_it_is.mean() < 0.03
    assert head_rounded.max() < 0.05
