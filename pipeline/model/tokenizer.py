"""The checkpoint's tokenizer, as transformers builds it. None of the checkpoint's own code is run.

transformers chooses a class by many rules, and may rebuild what tokenizer.json holds. To ask it takes seconds of
imports, so its answer is kept in the user's cache, under a hash of all that it depends on.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import tokenizers

from pipeline.errors import UsageError
from pipeline.model.files import read_json, small_files
from reprise_kernels.system import user_cache

_ENCODERS = ("encode", "_encode_plus")


class Tokenizer:
    """The part of transformers' interface that we use, under its names."""

    def __init__(self, saved: dict[str, Any]) -> None:
        self.backend_tokenizer = backend = tokenizers.Tokenizer.from_str(saved["backend"])
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = saved["split_special_tokens"]
        self.added_tokens_decoder = backend.get_added_tokens_decoder()
        self.special_tokens_map: dict[str, Any] = saved["special_tokens_map"]
        self.bos_token: str | None = self.special_tokens_map.get("bos_token")
        self.eos_token_id: int | None = saved["eos_token_id"]
        self._chat_template: str | None = saved["chat_template"]
        self._tool_template: str | None = saved["tool_template"]
        self.response_template: dict[str, Any] | None = saved["response_template"]

    def __len__(self) -> int:
        return int(self.backend_tokenizer.get_vocab_size())

    def get_vocab(self) -> dict[str, int]:
        return dict(self.backend_tokenizer.get_vocab())

    def get_chat_template(self, *, tools: list[Any] | None = None) -> str:
        template = self._chat_template if tools is None else self._tool_template
        if template is None:
            raise ValueError("The tokenizer has no default chat template.")
        return template

    def encode(self, text: str, *, add_special_tokens: bool = True, verbose: bool = False) -> list[int]:
        # The batch form releases the GIL, and the fast one keeps no offsets.
        [encoding] = self.backend_tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return str(self.backend_tokenizer.decode(tokens, skip_special_tokens))


def load_tokenizer(folder: Path) -> Tokenizer:
    file = _cache_file(folder)
    with contextlib.suppress(Exception):  # missing or damaged; the Rust library raises plain Exceptions
        return Tokenizer(json.loads(file.read_bytes()))
    original = _load_with_transformers(folder)
    saved = _to_json(original)
    if saved is None:
        return cast(Tokenizer, original)
    with contextlib.suppress(OSError):  # a cache that cannot be written costs only time
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
            Path(scratch, file.name).write_text(json.dumps(saved))
            Path(scratch, file.name).replace(file)
    return Tokenizer(saved)


def end_token_of(folder: Path) -> int | None:
    """The tokenizer's `eos_token_id`. From the cache, that needs no tokenizer to be built."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return cast(int | None, json.loads(_cache_file(folder).read_bytes())["eos_token_id"])
    return load_tokenizer(folder).eos_token_id


def _cache_file(folder: Path) -> Path:
    digest = hashlib.sha256(f"{version('transformers')} {version('tokenizers')}".encode() + Path(__file__).read_bytes())
    for file in small_files(folder):
        try:
            digest.update(os.fsencode(file.relative_to(folder)) + hashlib.sha256(file.read_bytes()).digest())
        except OSError as error:
            raise UsageError(f"Cannot load the tokenizer in {folder}: {error}") from None
    return user_cache() / "tokenizers" / f"{digest.hexdigest()[:32]}.json"


def _load_with_transformers(folder: Path) -> Any:
    from transformers import AutoTokenizer

    # Mistral Small 3.1 was published with another model's splitting pattern, which transformers mends only if asked.
    is_mistral3 = (folder / "config.json").is_file() and read_json(folder / "config.json").get(
        "model_type"
    ) == "mistral3"
    options: dict[str, Any] = {"fix_mistral_regex": True} if is_mistral3 else {}
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True, **options)
    except Exception as error:
        raise UsageError(f"Cannot load the tokenizer in {folder}: {error}") from None
    if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        raise UsageError(f"{folder} has no usable tokenizer. It needs a tokenizer.json, as transformers saves it.")
    processor_template = folder / "chat_template.json"  # some multimodal checkpoints have no other
    if tokenizer.chat_template is None and processor_template.is_file():
        tokenizer.chat_template = read_json(processor_template).get("chat_template")
    return tokenizer


def _to_json(original: Any) -> dict[str, Any] | None:
    """What `Tokenizer` is made from. None for a class that encodes partly in Python, as Code Llama's does."""
    from transformers import PreTrainedTokenizerFast

    kind = type(original)
    if any(getattr(kind, name) is not getattr(PreTrainedTokenizerFast, name) for name in _ENCODERS):
        return None
    original.encode("")  # some of its settings reach the back end only with the first call
    return {
        "backend": original.backend_tokenizer.to_str(),
        "split_special_tokens": original.split_special_tokens,
        "special_tokens_map": original.special_tokens_map,
        "eos_token_id": original.eos_token_id,
        "chat_template": _template_of(original, tools=None),
        "tool_template": _template_of(original, tools=[]),
        "response_template": original.response_template,
    }


def _template_of(original: Any, tools: list[Any] | None) -> str | None:
    try:
        return str(original.get_chat_template(tools=tools))
    except ValueError:
        return None


def byte_fallback(tokenizer: Tokenizer) -> dict[int, int]:
    """The token of each byte, if it spells rare characters with tokens such as `<0xE6>`, as SentencePiece does."""
    tokens = {byte: tokenizer.backend_tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in range(256)}
    found = {byte: token for byte, token in tokens.items() if token is not None}
    return found if found.keys() >= set("\N{REPLACEMENT CHARACTER}".encode()) else {}
