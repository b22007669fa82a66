"""From the `drafter` keys to a drafter, with the checks that it fits the target."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from drafters.protocol import Drafter, DrafterError
from pipeline.engine.speculation.drafter_config import (
    DrafterConfig,
    DraftModelConfig,
    MlpConfig,
    NgramConfig,
    SuffixConfig,
)
from pipeline.errors import UsageError
from pipeline.model.checkpoint import Checkpoint, resolve
from pipeline.model.files import fetch_weights, locate
from pipeline.model.model_config import ModelConfig
from pipeline.model.tokenizer import load_tokenizer

_KEY = "drafter.name"


def check_drafter(target: Checkpoint, config: DrafterConfig) -> None:
    """Fetch the drafter's checkpoint, if it has one, and raise UsageError if it does not fit. Loads no weights."""
    if isinstance(config, DraftModelConfig):
        _check_tokens(target, draft_checkpoint(target, config))
    elif isinstance(config, MlpConfig):
        _speculator_folder(target, config)


def draft_checkpoint(target: Checkpoint, config: DraftModelConfig) -> Checkpoint:
    """Beside a target in integers it is rounded too, or else a draft would cost more of the target's time."""
    draft = resolve(ModelConfig(config.name, quantize="int8" if target.exact else "none"), _KEY, rules=target.rules)
    context = min(draft.max_context, target.max_context)
    return replace(draft, architecture=replace(draft.architecture, max_context=context), end_tokens=target.end_tokens)


def _check_tokens(target: Checkpoint, draft: Checkpoint) -> None:
    """The matrices may be padded to other sizes, as Qwen's are, so long as every real token has the same id."""
    ours, theirs = (load_tokenizer(model.folder).get_vocab() for model in (target, draft))
    if ours == theirs and len(ours) <= draft.architecture.vocabulary:
        return
    moved = min((piece for piece in ours if theirs.get(piece) != ours[piece]), key=ours.__getitem__, default=None)
    example = f" Token {ours[moved]} ({moved!r}) is the first that differs." if moved else ""
    raise UsageError(
        f"{_KEY}={draft.name} has another vocabulary ({min(len(theirs), draft.architecture.vocabulary)} tokens) than "
        f"{target.name} ({len(ours)}).{example} Choose a smaller model with the same tokenizer."
    )


def _speculator_folder(target: Checkpoint, config: MlpConfig) -> Path:
    from drafters.mlp.speculator_config import check

    folder, commit = locate(config.name, None, _KEY)
    try:
        check(folder, target.architecture.width, target.architecture.vocabulary)
    except DrafterError as error:
        raise UsageError(f"{_KEY}={config.name}: {error}") from None
    fetch_weights(config.name, folder, commit, _KEY)
    return folder


def make_drafter(target: Checkpoint, config: DrafterConfig, max_sequences: int, device: str) -> Drafter | None:
    """Any drafter but a draft model, which needs a runner from `build`."""
    if isinstance(config, MlpConfig):
        from drafters.mlp.drafter import MlpDrafter

        return MlpDrafter(_speculator_folder(target, config), max_sequences, device)
    return make_model_free_drafter(config, max_sequences)


def make_model_free_drafter(config: DrafterConfig, max_sequences: int) -> Drafter | None:
    """None if the config is not that of a drafter which needs only tokens."""
    if isinstance(config, SuffixConfig):
        from drafters.suffix import SuffixDrafter

        return SuffixDrafter(max_sequences, max_tokens=config.max_tokens, tree=config.tree)
    if isinstance(config, NgramConfig):
        from drafters.ngram import NgramDrafter

        return NgramDrafter(max_sequences)
    return None
