"""A checkpoint's files: finding them, fetching them from the hub, and hashing them."""

from __future__ import annotations

import hashlib
import json
import logging
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.errors import UsageError

log = logging.getLogger(__name__)

_INDEX = "model.safetensors.index.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"  # takes the place of the default one for chats with tools
_SMALL_FILES = (
    "*config.json",
    "*token*.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.*",
    TOOL_TEMPLATE,
    _INDEX,
)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Source(NamedTuple):
    """Where a checkpoint or an adapter was found."""

    name: str  # as it was given
    folder: Path
    commit: str | None  # the hub's; None for a folder


def is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name))


def locate(name: str, revision: str | None, key: str) -> tuple[Path, str | None]:
    """The folder that has a checkpoint's small files, and its commit if it is from the hub. `key` is for messages."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision:
            raise UsageError(f"{key} is the folder {name}, which has no revision {revision!r}. Leave the revision out.")
        return folder.resolve(), None
    if not is_hub_id(name):
        raise UsageError(f"{key}={name} is neither a folder nor a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct.")
    folder = _download(name, revision, _SMALL_FILES, key, progress=False)
    return folder, folder.name


def small_files(folder: Path) -> list[Path]:
    """Those that describe the model and its tokenizer."""
    patterns = (*_SMALL_FILES, "*.model", "tekken.json", "additional_chat_templates/*")
    return sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})


def fetch_weights(name: str, folder: Path, commit: str | None, key: str) -> list[Path]:
    """Those of a located checkpoint."""
    return fetch_files(Source(name, folder, commit), weight_files(folder), key)


def fetch_files(source: Source, files: list[Path], key: str) -> list[Path]:
    """Safetensors files in a source's folder, downloaded if they are not here yet."""
    name, folder, commit = source
    if commit and not all(file.is_file() for file in files):
        log.info("Downloading the weights of %s into %s.", name, folder.parents[1])
        _download(name, commit, [str(file.relative_to(folder)) for file in files], key, progress=True)
    for file in files:
        if not file.is_file():
            raise UsageError(f"{key}={name} has no {file.name}. Weights are read from safetensors files only.")
    return files


def weight_files(folder: Path) -> list[Path]:
    if not (folder / _INDEX).is_file():
        return [folder / "model.safetensors"]
    names = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(names, dict) or any(Path(str(name)).name != name for name in names.values()):
        raise UsageError(f"{folder / _INDEX} needs a weight_map from tensors to files in its own folder.")
    return [folder / name for name in sorted(set(names.values()))]


def _download(name: str, revision: str | None, patterns: Sequence[str], key: str, *, progress: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with nullcontext() if progress else disable_progress_bars():
            folder = snapshot_download(name, revision=revision, allow_patterns=[*patterns], ignore_patterns="*/*.json")
            return Path(folder)
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise UsageError(
            f"{key}={name} is no folder, and could not be fetched from the Hugging Face hub: {cause} "
            "Check the name, the revision and the network; a gated model needs `hf auth login`."
        ) from None


def read_json(file: Path) -> dict[str, Any]:
    try:
        value = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {file}: {error}. Is the checkpoint complete?") from None
    if not isinstance(value, dict):
        raise UsageError(f"{file} must hold a JSON object.")
    return value


def hash_of(files: list[Path]) -> str:
    """Of those that exist, in order."""
    with ThreadPoolExecutor(8) as pool:
        return hashlib.sha256(" ".join(pool.map(sha256, filter(Path.is_file, files))).encode()).hexdigest()


def sha256(file: Path) -> str:
    """The hub's cache names a large file by this hash, which saves reading many gigabytes."""
    if file.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", file.name):
        return file.name
    if file.is_symlink():  # one link at a time: a blob may be a link too, to a file named by its Xet hash
        return sha256(file.parent / file.readlink())
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
