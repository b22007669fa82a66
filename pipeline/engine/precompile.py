"""On a first start, two more processes compile the engine's loops and the drafter while the worker compiles kernels.

numba compiles on one thread. One process steps an engine that has no model and the other calls a drafter, which fills
the disk cache. Nothing depends on them: what they have not compiled by the time it is needed, the worker compiles.
"""

from __future__ import annotations

import gc
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from subprocess import DEVNULL, PIPE, Popen
from types import SimpleNamespace
from typing import Any

import numpy as np

from drafters.protocol import Drafter, Drafts, Ints
from pipeline.command import RARE_COLLECTIONS
from pipeline.engine.detokenizer import TextDecoder
from pipeline.engine.kv.block_manager import BlockManager, CacheShape
from pipeline.engine.model_runner import ModelRunner
from pipeline.engine.sampling.compiled_params import ParamsCompiler
from pipeline.engine.sequences import Sequences
from pipeline.engine.speculation.drafter_config import DrafterConfig, DraftingConfig
from pipeline.engine.speculation.drafter_factory import make_model_free_drafter
from pipeline.engine.warm_up import warm_up
from pipeline.model.checkpoint import resolve
from pipeline.model.model_config import ModelConfig
from pipeline.model.tokenizer import load_tokenizer
from pipeline.rules import Rules
from reprise_kernels.compiling import before_compiling
from reprise_kernels.interface import Limits, SamplerOutput, Step
from reprise_kernels.system import usable_cores

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as precompile; precompile.main()"
_LIMITS = Limits(tokens=16, outputs=16, sequences=1, context=16)
_SHAPE = CacheShape(blocks=4, block_size=16, windows=[0], slots=0, step_tokens=_LIMITS.tokens)


@contextmanager
def compiling_in_parallel(model: ModelConfig, rules: Rules, drafting: DrafterConfig, share: float) -> Iterator[None]:
    """Load an engine within the block. `share` is the worker's part of the machine's cores."""
    with ExitStack() as cleanup:

        def start(work: Callable[[], None]) -> None:
            command = [sys.executable, "-P", "-c", _PROGRAM, *sys.path]
            # Its faults need no report: the worker takes the same steps, and so meets them too.
            with suppress(OSError):
                process = cleanup.enter_context(Popen(command, bufsize=0, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL))
                cleanup.callback(process.kill)
                assert process.stdin
                pickle.dump(work, process.stdin)

        if usable_cores() * share >= 2:
            works = [partial(step_without_a_model, model, rules, drafting)]
            if isinstance(drafting, DraftingConfig):
                works.append(partial(call_drafter, drafting))
            for work in works:
                cleanup.enter_context(before_compiling(partial(start, work)))
        yield


def _submit(step: Step) -> Callable[[], SamplerOutput]:
    """Samples the token 0 from every row."""
    tokens, logprobs = np.zeros(len(step.outputs), np.int32), np.zeros(len(step.outputs), np.float32)
    return lambda: SamplerOutput(tokens, logprobs, tokens[:, None], logprobs[:, None])


class _NoGuesses(Drafter):
    """Has the engine compile its side of drafting."""

    def start(self, seq_id: int, prompt: Ints, seed: int, params: Any) -> None:
        """It keeps nothing."""

    def extend(self, seq_ids: Ints, starts: Ints, tokens: Ints, hidden: Any) -> None:
        """It keeps nothing."""

    def finish(self, seq_id: int) -> None:
        """It keeps nothing."""

    def propose(self, seq_ids: Ints, limits: Ints, min_prob: float) -> Drafts:
        return Drafts.empty(len(seq_ids), 1)


def step_without_a_model(model: ModelConfig, rules: Rules, drafting: DrafterConfig) -> None:
    """The steps of a worker's warm-up."""
    checkpoint = resolve(model, rules=rules)
    tokenizer = load_tokenizer(checkpoint.folder)
    compiler = ParamsCompiler(checkpoint, tokenizer)
    kernels = SimpleNamespace(limits=_LIMITS, numerics="")
    decoder: Any = SimpleNamespace(model=checkpoint.architecture, kernels=kernels, submit=_submit)
    sequences = Sequences(_LIMITS.sequences, _LIMITS.context, checkpoint.architecture.vocabulary)
    runner = ModelRunner(decoder, BlockManager(sequences, _SHAPE, prefix_cache=True, reserve_from=1))
    drafter = _NoGuesses() if isinstance(drafting, DraftingConfig) else None
    warm_up(runner, compiler, TextDecoder(tokenizer, compiler.rules), drafter)


def call_drafter(drafting: DrafterConfig) -> None:
    """As the engine does for one sequence, with a prompt and an output of one token."""
    if drafter := make_model_free_drafter(drafting, 1):
        zero, one = np.zeros(1, np.int32), np.ones(1, np.int32)
        drafter.start(0, zero, 0, None)
        drafter.extend(zero, np.array([0, 1], np.int32), zero, None)
        drafter.propose(zero, one, 0.0)
        drafter.finish(0)


def main() -> None:
    gc.set_threshold(RARE_COLLECTIONS)
    work = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_the_worker, daemon=True).start()
    work()


def _exit_with_the_worker() -> None:
    os.read(sys.stdin.fileno(), 1)  # nothing more is written, so this returns when the worker has died
    os._exit(1)
