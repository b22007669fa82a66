"""One short job under exact-1, on any device.

`python -m tests.support.exact_jobs MODELS SCRATCH` runs it on the CPU for each checkpoint in a folder, and writes the
digests to `SCRATCH/digests.json`.
"""

import json
import sys
from contextlib import contextmanager
from pathlib import Path

from reprise_kernels.devices import standing_in
from tests.support.jobs import Jobs

# The first prompt passes a KV block and most of the families' windows.
ROWS = [
    {"id": "sampled", "prompt": "the north sea has a stone", "sampling": {"temperature": 4, "top_p": 0.9}},
    {"id": "greedy", "prompt": "tea", "sampling": {"temperature": 0, "repetition_penalty": 1.3}},
]
WORDS = (
    "model.quantize=int8",
    "model.max_context=64",
    "sampling.logprobs=2",
    "sampling.max_tokens=3",
    "sampling.ignore_eos=true",
    "drafter=none",
)
# Steps of one size, so that the interpreter has few kernels to prove.
_ON_GPU = ("engine.device=cuda", "engine.max_step_tokens=16", "engine.max_sequences=4", "engine.kv_cache_gb=0.002")


@contextmanager
def on(device, *, graphs=False):
    """Gives the words that put a job on `cpu`, or in the interpreter with `ampere`'s or `hopper`'s arithmetic."""
    if device == "cpu":
        yield ()
        return
    from tests.support.interpreter import InterpretedGpu

    with standing_in(InterpretedGpu(architecture={"ampere": 80, "hopper": 90}[device], graphs=graphs)):
        yield _ON_GPU


def digest(model, scratch, device):
    folder = scratch / f"{model.name}-{device}"
    folder.mkdir()
    with on(device) as words:
        run = Jobs(model, folder).run(ROWS, *WORDS, *words)
    assert run.manifest["numerics"] == "exact-1"
    assert [len(row["logprobs"]) for row in run.rows] == [3, 3]
    return run.summary["digest"]


if __name__ == "__main__":
    models, scratch = map(Path, sys.argv[1:])
    digests = {model.name: digest(model, scratch, "cpu") for model in sorted(models.iterdir())}
    (scratch / "digests.json").write_text(json.dumps(digests))
