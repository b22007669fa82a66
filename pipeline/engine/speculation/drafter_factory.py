"""From the `drafter` keys to a drafter, with the checks that it fits the target."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path

from drafters.protocol import Drafter, DrafterError
from pipeline.engine.speculation.drafter_config import (
    DrafterConfig,
    DraftModelConfig,
    Eagle3Config,
    HeadConfig,
    MlpConfig,
    MtpConfig,
    NgramConfig,
    SuffixConfig,
)
from pipeline.errors import UsageError
from pipeline.model.checkpoint import Checkpoint, resolve
from pipeline.model.files import Source, fetch_weights, locate
from pipeline.model.heads.eagle3 import find_eagle3, verifier_of
from pipeline.model.heads.mtp import find_mtp
from pipeline.model.heads.stored_head import StoredHead
from pipeline.model.model_config import ModelConfig
from pipeline.model.tokenizer import load_tokenizer

log = logging.getLogger(__name__)

_KEY = "drafter.name"


def check_drafter(target: Checkpoint, config: DrafterConfig) -> None:
    """Raise UsageError if the drafter's checkpoint does not fit. Its weights are fetched if the target's are."""
    if isinstance(config, DraftModelConfig):
        _check_tokens(target, draft_checkpoint(target, config))
    elif isinstance(config, MlpConfig):
        _speculator_folder(target, config)
    elif isinstance(config, HeadConfig):
        find_head(target, config)
    if isinstance(config, Eagle3Config):
        _warn_of_other_verifier(target, config)
    if target.stores_mtp and not isinstance(config, MtpConfig):
        log.info("%s has a prediction head, which is not in use. drafter=mtp drafts with it.", target.name)


def find_head(target: Checkpoint, config: HeadConfig) -> StoredHead:
    source = _source(config) if isinstance(config, Eagle3Config) else None
    try:
        return find_eagle3(target, source, _KEY) if source else find_mtp(target)
    except UsageError as error:
        if source:
            remedy = "Choose an EAGLE-3 checkpoint that was made for this model, or another drafter."
            raise UsageError(f"{_KEY}={source.name} cannot draft for {target.name}: {error} {remedy}") from None
        raise UsageError(f"drafter=mtp cannot draft for {target.name}: {error} Choose another drafter.") from None


def _source(config: Eagle3Config) -> Source:
    return Source(config.name, *locate(config.name, None, _KEY))


def _warn_of_other_verifier(target: Checkpoint, config: Eagle3Config) -> None:
    """Another name is no proof of another model: a copy, a quantised form or a fine-tune has one too."""
    verifier = verifier_of(_source(config))
    if verifier and Path(verifier).name.casefold() not in target.name.casefold():
        log.warning(
            "%s was trained for %s. Its sizes fit %s, but unless that is the same model, few drafts will be accepted.",
            config.name,
            verifier,
            target.name,
        )


def draft_checkpoint(target: Checkpoint, config: DraftModelConfig) -> Checkpoint:
    """Beside a target in integers it is rounded too, or else a draft would cost more of the target's time."""
    model = ModelConfig(config.name, quantize="int8" if target.exact else "none")
    draft = resolve(model, _KEY, weights=target.fetched, rules=target.rules)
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
    if target.fetched:
        fetch_weights(config.name, folder, commit, _KEY)
    return folder


def make_drafter(target: Checkpoint, config: DrafterConfig, max_sequences: int, device: str) -> Drafter | None:
    """Any drafter but a draft model or a head, which need a runner from `build`."""
    if isinstance(config, MlpConfig):
        from drafters.mlp.drafter import MlpDrafter

        return MlpDrafter(_speculator_folder(target, config), max_sequences, device)
    return make_model_free_drafter(config, max_sequences)


def make_model_free_drafter(config: DrafterConfig, max_sequences: int) -> Drafter | None:
    """The config's drafter that needs only tokens, if it has one. Beside a head, that is the suffix drafter."""
    if isinstance(config, HeadConfig) and not config.suffix:
        return None
    if isinstance(config, SuffixConfig):
        from drafters.suffix import SuffixDrafter

        return SuffixDrafter(max_sequences, max_tokens=config.max_tokens, tree=config.tree)
    return make_ngram_drafter(max_sequences) if isinstance(config, NgramConfig) else None


def make_ngram_drafter(max_sequences: int) -> Drafter:
    from drafters.ngram import NgramDrafter

    return NgramDrafter(max_sequences)
