"""A throwaway engine's few steps, so that neither a run's clock nor the cost of a step counts loading or compiling."""

from __future__ import annotations

from typing import TYPE_CHECKING

from drafters.protocol import Drafter
from pipeline.engine.detokenizer import TextDecoder
from pipeline.engine.engine import Engine
from pipeline.engine.model_runner import ModelRunner
from pipeline.engine.request import Request
from pipeline.engine.sampling.compiled_params import ParamsCompiler
from pipeline.engine.sampling.params import SamplingParams
from pipeline.engine.speculation.spec_decoder import SpecDecoder

if TYPE_CHECKING:
    from pipeline.engine.speculation.head_drafter import HeadDrafter


def warm_up(
    runner: ModelRunner,
    compiler: ParamsCompiler,
    text_decoder: TextDecoder,
    drafter: Drafter | None,
    head: HeadDrafter | None = None,
) -> bool:
    """Returns whether it still has a drafter: one that fails is dropped, with a warning."""
    engine = Engine(runner, SpecDecoder(runner, drafter, 1, adaptive=True, head=head), compiler, text_decoder, "", "")
    engine.submit(Request(None, [0], 0, SamplingParams(max_tokens=3, min_tokens=3)))
    while not engine.idle:
        engine.step()
    return engine.drafter is not None
