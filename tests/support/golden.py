"""Hashes of the CPU's bits. `python -m tests.support.golden FOLDER` prints them for the checkpoints in a folder."""

import hashlib
import json
import sys
from pathlib import Path

import torch

from reprise_kernels.cpu.backend import CpuKernels
from reprise_kernels.cpu.gumbel import noise
from reprise_kernels.interface import Heads, KVGroup, Limits, Rows
from reprise_kernels.steps import Piece, plain_step
from tests.support.engines import generate, make_engine, request
from tests.support.families import logits_of

SETTINGS = [
    {"temperature": 0, "logprobs": 2},
    {"temperature": 3, "logprobs": 20},
    {"temperature": 4, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "logprobs": 0},
    {"temperature": 2, "repetition_penalty": 1.3, "frequency_penalty": 0.3, "presence_penalty": 0.1, "logprobs": 1},
]


def digest(*parts):
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def through_the_cache(values):
    """What attention gives back for each row of 64 values, when it is all that there is to attend to."""
    rows = len(values)
    kernels = CpuKernels(Limits(rows, rows, rows, 16), threads=1)
    cache = kernels.cache([KVGroup(1, Heads(1, 1, 64))], rows)
    qkv, out = (kernels.buffer(Rows.TOKENS, n) for n in (192, 64))

    def forward():
        kernels.rotate_store(qkv, cache, 0, None, None, 0)
        kernels.attend(qkv, cache, 0, 1, 0, out)

    kernels.write(qkv, torch.cat([torch.zeros(rows, 128), values], 1))
    kernels.run(plain_step([Piece([0], [row]) for row in range(rows)], []), forward)
    return kernels.read(out)


def awkward_halves():
    """Every float16, the midpoints between them and the midpoints' neighbours, and values beyond the range."""
    bits = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    middle = (bits + bits.roll(1)) / 2
    near = [torch.nextafter(middle, middle * factor) for factor in (0, 2)]
    return torch.cat([bits, middle, *near, bits * 1.5]).view(-1, 64)


def model_hash(model, **config):
    """Of a prefill's logits, and of the tokens and log-probabilities under each of the settings."""
    requests = [request([9, 200, 31] * 5, 2**62 + i, **one) for i, one in enumerate(SETTINGS)]
    completions = generate(make_engine(model, **config), requests)
    drawn = [(one.token_ids, one.logprobs, one.top_logprobs) for one in completions]
    return digest(logits_of(model, range(5, 285, 4), **config).numpy().tobytes(), json.dumps(drawn).encode())


def hashes(folder):
    found = {"noise": digest(noise(2**63 - 1, 12_345, 150_000).tobytes())}
    found["halves"] = digest(through_the_cache(awkward_halves()).nan_to_num(7.0).numpy().tobytes())
    for model in sorted(Path(folder).iterdir()):
        found[model.name] = model_hash(model)
    return found


if __name__ == "__main__":
    print(json.dumps(hashes(sys.argv[1]), indent=4))
