"""Puts an engine together: the device, the decoder, the KV cache and the drafter."""

from __future__ import annotations

from collections.abc import Callable

from drafters.best_of import BestOfDrafter
from drafters.model import ModelDrafter
from drafters.protocol import Drafter, DrafterError
from pipeline.engine.detokenizer import TextDecoder
from pipeline.engine.engine import Engine, Overlap
from pipeline.engine.engine_config import EngineConfig
from pipeline.engine.kv.block_manager import BlockManager, CacheShape
from pipeline.engine.kv.memory_budget import cache_shapes, check_model_fits, checking_room
from pipeline.engine.model_runner import ModelRunner
from pipeline.engine.numerics import prove_numerics
from pipeline.engine.sampling.compiled_params import ParamsCompiler
from pipeline.engine.sequences import Sequences
from pipeline.engine.speculation.draft_model_runner import DraftModelRunner
from pipeline.engine.speculation.drafter_config import (
    DrafterConfig,
    DraftingConfig,
    DraftModelConfig,
    HeadConfig,
)
from pipeline.engine.speculation.drafter_factory import (
    draft_checkpoint,
    find_head,
    make_drafter,
    make_model_free_drafter,
    make_ngram_drafter,
)
from pipeline.engine.speculation.head_drafter import HeadDrafter
from pipeline.engine.speculation.spec_decoder import SpecDecoder
from pipeline.engine.warm_up import warm_up
from pipeline.errors import UsageError
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.decoder import Decoder
from pipeline.model.heads.head_decoder import HeadDecoder
from pipeline.model.tokenizer import Tokenizer
from pipeline.model.weights import Weights
from reprise_kernels.devices import open_kernels, resolve_device
from reprise_kernels.interface import DeviceError, Limits
from reprise_kernels.system import usable_cores

_DEFAULT_LIMITS = {"cpu": (128, 512), "cuda": (512, 8192)}  # sequences, and tokens in a step
_RESERVE_FROM = {"cpu": 16, "cuda": 256}  # about the rows whose arithmetic takes as long as reading the weights
_DRAFT_ROWS = 768  # each has a row of logits, so they are bounded apart from the step's tokens
_TOKENS_PER_SEQUENCE = 512  # of KV cache, for each sequence that a GPU takes by default
_FEWEST_SEQUENCES = 16


def load_engine(
    checkpoint: Checkpoint, tokenizer: Tokenizer, engine: EngineConfig, drafter: DrafterConfig, *, share: float = 1.0
) -> Engine:
    """An engine that is ready to step. `share` is this worker's part of the machine's cores and memory."""
    return assemble(checkpoint, checkpoint.reader(), tokenizer, engine, drafter, share=share)


def assemble(
    checkpoint: Checkpoint,
    weights: Weights,
    tokenizer: Tokenizer,
    engine: EngineConfig,
    drafting: DrafterConfig,
    *,
    share: float = 1.0,
    make: Callable[[Checkpoint, DrafterConfig, int, str], Drafter | None] = make_drafter,
) -> Engine:
    """`load_engine`, for weights from any source, and with `make` for a drafter of one's own."""
    try:
        device = resolve_device(engine.device)
        threads = engine.threads or max(int(usable_cores() * share), 1)
        memory_share = share if device == "cpu" else 1.0
        proof = prove_numerics(checkpoint, device, threads)
        limits = _limits(engine, device, checkpoint.max_context)
        stored_head = find_head(checkpoint, drafting) if isinstance(drafting, HeadConfig) else None
        target = stored_head.attached_to(checkpoint) if stored_head else checkpoint
        decoder = _load(target, weights, device, limits, threads)
        head_decoder = HeadDecoder(decoder, stored_head) if stored_head else None
        compiler = ParamsCompiler(checkpoint, tokenizer)
        text_decoder = TextDecoder(tokenizer, compiler.rules)
        drafter: Drafter | None
        if isinstance(drafting, DraftModelConfig):
            draft = draft_checkpoint(checkpoint, drafting)
            draft_limits = limits._replace(outputs=min(limits.sequences, limits.tokens), context=draft.max_context)
            draft_decoder = _load(draft, draft.reader(), device, draft_limits, threads)
            runner, draft_runner = _runners([decoder, draft_decoder], engine, device, memory_share)
            drafter = ModelDrafter(DraftModelRunner(draft_runner, ParamsCompiler(draft, tokenizer)))
            warm_up(draft_runner, compiler, text_decoder, None)
        else:
            drafter = make(checkpoint, drafting, limits.sequences, device)  # first, as it may take device memory
            [runner] = _runners([decoder], engine, device, memory_share)
        head = None
        if head_decoder is None:
            warm_up(runner, compiler, text_decoder, _throwaway_drafter(drafting) if drafter else None)
        elif _warm_up_head(runner, compiler, text_decoder, head_decoder, drafting):
            head = HeadDrafter(runner, head_decoder)
            drafter = BestOfDrafter(head, drafter) if drafter else head
        else:
            drafter = None
    except (DeviceError, DrafterError) as error:
        raise UsageError(str(error)) from None
    if not isinstance(drafting, DraftingConfig):
        drafting = DraftingConfig()
    spec_decoder = SpecDecoder(runner, drafter, drafting.max_draft, adaptive=drafting.adaptive, head=head)
    kernels = decoder.kernels
    description = (
        f"{kernels.name}; numerics {kernels.numerics}; {checkpoint.describe_weights()}; "
        f"{_describe_cache(runner.block_manager.shape)}; up to {runner.block_manager.max_running} sequences"
    )
    overlap = _overlap(engine, device, reads_hidden=bool(head or (drafter and drafter.wants_hidden)))
    return Engine(runner, spec_decoder, compiler, text_decoder, proof, description, overlap)


def _limits(engine: EngineConfig, device: str, context: int) -> Limits:
    sequences, tokens = _DEFAULT_LIMITS.get(device, _DEFAULT_LIMITS["cpu"])
    sequences = engine.max_sequences or sequences
    tokens = engine.max_step_tokens or max(tokens, sequences)
    return Limits(tokens, min(sequences + _DRAFT_ROWS, tokens), sequences, context)


def _overlap(engine: EngineConfig, device: str, *, reads_hidden: bool) -> Overlap | None:
    wanted = device != "cpu" if engine.overlap is None else engine.overlap
    if not wanted:
        return None
    # A second step in flight would overwrite the hidden states of the first.
    return Overlap(split_from=None if reads_hidden else engine.split_from)


def _load(checkpoint: Checkpoint, weights: Weights, device: str, limits: Limits, threads: int) -> Decoder:
    kernels = open_kernels(device, checkpoint.dtype, limits, threads, exact=checkpoint.exact)
    check_model_fits(checkpoint, kernels, device)
    if device == "cpu":  # a GPU reports an allocation that fails
        weights = checking_room(weights, checkpoint, kernels)
    return Decoder(checkpoint.architecture, weights, checkpoint.dtype, kernels)


def _runners(decoders: list[Decoder], engine: EngineConfig, device: str, share: float) -> list[ModelRunner]:
    kernels = decoders[0].kernels
    shapes = cache_shapes([decoder.model for decoder in decoders], kernels, engine.kv_cache_gb, share)
    capacity = kernels.limits.sequences
    if device != "cpu" and engine.max_sequences is None:  # more would only preempt each other
        tokens_each = min(_TOKENS_PER_SEQUENCE, kernels.limits.context)
        capacity = min(capacity, max(shapes[0].tokens // tokens_each, _FEWEST_SEQUENCES))
    runners, reserve_from = [], engine.reserve_from or _RESERVE_FROM.get(device, _RESERVE_FROM["cpu"])
    for decoder, shape in zip(decoders, shapes, strict=True):
        decoder.allocate_cache(shape.blocks, shape.slots)
        sequences = Sequences(capacity, decoder.model.max_context, decoder.model.vocabulary)
        manager = BlockManager(sequences, shape, prefix_cache=engine.prefix_cache, reserve_from=reserve_from)
        runners.append(ModelRunner(decoder, manager))
    return runners


def _describe_cache(shape: CacheShape) -> str:
    tokens = f"KV cache of {shape.tokens:,} tokens"
    windows = ", and more past a window" if any(shape.windows) else ""
    return tokens + windows + (f"; {shape.slots:,} recurrent states" if shape.slots else "")


def _throwaway_drafter(config: DrafterConfig) -> Drafter:
    """For the warm-up, whose tokens the job's drafter must not learn. N-grams stand in for a drafter with weights."""
    return make_model_free_drafter(config, 1) or make_ngram_drafter(1)


def _warm_up_head(
    runner: ModelRunner,
    compiler: ParamsCompiler,
    text_decoder: TextDecoder,
    decoder: HeadDecoder,
    config: DrafterConfig,
) -> bool:
    """Returns whether the head works.

    It runs twice, since a GPU records a pass when it runs for the second time, and a warm-up drafts only once.
    """
    for _ in range(2):
        head = HeadDrafter(runner, decoder)
        if not warm_up(runner, compiler, text_decoder, BestOfDrafter(head, _throwaway_drafter(config)), head):
            return False
    return True
