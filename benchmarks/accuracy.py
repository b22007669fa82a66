"""How far a model's next-token distributions are from those of transformers in float32, as a mean KL divergence.

    python -m benchmarks.accuracy [--model NAME] [--stride N]

This is over the whole vocabulary, at each token of the 16-bit model's answers to MT-bench's first turns.
`sampled_distance` estimates the same for any engine that gives its sampled tokens' log-probabilities.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import torch
import transformers
from torch import Tensor

from benchmarks.workloads import WORKLOADS
from pipeline.engine.build import load_engine
from pipeline.engine.engine_config import EngineConfig
from pipeline.engine.request import Request
from pipeline.engine.sampling.params import SamplingParams
from pipeline.engine.speculation.drafter_config import DRAFTERS
from pipeline.model.checkpoint import Checkpoint, resolve
from pipeline.model.decoder import Decoder
from pipeline.model.model_config import ModelConfig
from pipeline.model.tokenizer import load_tokenizer
from reprise_kernels.devices import open_kernels
from reprise_kernels.interface import Limits
from reprise_kernels.steps import Piece, plain_step
from reprise_kernels.system import usable_cores

_CONTEXT = 1024
Scorer = Callable[[list[int], list[int]], Tensor]  # log-probabilities [output, vocabulary], given prompt and output


def float32_scorer(folder: Path | str) -> Scorer:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    @torch.no_grad()
    def score(prompt: list[int], output: list[int]) -> Tensor:
        logits = model(torch.tensor([prompt + output[:-1]]), logits_to_keep=len(output)).logits[0]
        return logits.double().log_softmax(1)

    return score


def sampled_distance(
    reference: Scorer, prompts: Sequence[list[int]], outputs: Sequence[list[int]], logprobs: Sequence[list[float]]
) -> float:
    """Of an engine that drew these tokens at temperature 1. A token whose log-probability is NaN is left out.

    With r as the reference's probability of a token over the engine's, the mean of r - 1 - log r is an unbiased
    estimate of the divergence, and has far less variance than the mean of -log r.
    """
    log_ratios = torch.cat(
        [
            reference(prompt, output)[range(len(output)), output] - torch.tensor(own)
            for prompt, output, own in zip(prompts, outputs, logprobs, strict=True)
        ]
    )
    return float((log_ratios.expm1() - log_ratios).nanmean())


def _own_scorer(checkpoint: Checkpoint) -> Scorer:
    limits = Limits(_CONTEXT, _CONTEXT, 1, _CONTEXT)
    kernels = open_kernels("cpu", checkpoint.dtype, limits, usable_cores(), exact=checkpoint.exact)
    decoder = Decoder(checkpoint.architecture, checkpoint.reader(), checkpoint.dtype, kernels)
    groups, blocks = len(checkpoint.architecture.cache_layout.groups), _CONTEXT // kernels.block_size
    decoder.allocate_cache(groups * blocks)

    def score(prompt: list[int], output: list[int]) -> Tensor:
        tokens = prompt + output[:-1]
        decoder.run(plain_step([Piece(tokens, range(blocks))], range(len(prompt) - 1, len(tokens)), groups=groups))
        return decoder.logits().double().log_softmax(1)

    return score


def _answers(checkpoint: Checkpoint, stride: int) -> list[tuple[list[int], list[int]]]:
    """Each with its prompt."""
    workload, tokenizer = WORKLOADS["chat"]._replace(stride=stride), load_tokenizer(checkpoint.folder)
    engine = load_engine(checkpoint, tokenizer, EngineConfig(), DRAFTERS["none"]())
    prompts = workload.prompts(tokenizer)
    params = SamplingParams().updated(workload.sampling())
    for key, prompt in enumerate(prompts):
        engine.submit(Request(key, prompt, key, params))
    outputs: dict[Hashable, list[int]] = {}
    while not engine.idle:
        outputs |= {completion.key: completion.token_ids for completion in engine.step()}
    return [(prompt, outputs[key]) for key, prompt in enumerate(prompts)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=ModelConfig().name)
    parser.add_argument("--stride", type=int, default=1, help="take every so many questions")
    args = parser.parse_args()

    checkpoints = {
        choice: resolve(ModelConfig(args.model, max_context=_CONTEXT, quantize=choice)) for choice in ("none", "int8")
    }
    answers = _answers(checkpoints["none"], args.stride)
    reference = float32_scorer(checkpoints["none"].folder)
    scorers = {choice: _own_scorer(checkpoint) for choice, checkpoint in checkpoints.items()}
    sums = {choice: torch.zeros(2, dtype=torch.float64) for choice in scorers}
    for prompt, output in answers:
        expected = reference(prompt, output)
        for choice, score in scorers.items():
            found = score(prompt, output)
            sums[choice][0] += (expected.exp() * (expected - found)).sum()
            sums[choice][1] += (expected.argmax(1) == found.argmax(1)).sum()
    tokens = sum(len(output) for _, output in answers)
    print(f"{args.model}: {tokens:,} tokens of {len(answers)} answers.\n")
    print("| `model.quantize` | Mean KL from float32 | Same top token |\n|---|--:|--:|")
    for choice, (divergence, same) in sums.items():
        print(f"| `{choice}` | {divergence / tokens:.2g} | {same / tokens:.1%} |")


if __name__ == "__main__":
    main()
