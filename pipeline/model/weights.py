"""The tensors in a checkpoint's safetensors files: checking them, and reading them one at a time."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from safetensors import SafetensorError, safe_open

from pipeline.errors import UsageError
from pipeline.model.architecture import Architecture
from pipeline.model.layers.parameters import Shape

if TYPE_CHECKING:
    from torch import Tensor

Weights = Callable[[str, Shape], "Tensor"]  # a tensor on the host, by its name and expected shape

_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_CHUNK_BYTES = 2**20
# Where a multimodal checkpoint has its text model: as transformers 5 names it, and as transformers 4 did.
_TEXT_MODEL = re.compile(r"(?<=^model\.)language_model\.|^language_model\.")


class StoredTensor(NamedTuple):
    file: Path
    name: str  # in that file
    shape: Shape
    dtype: str


def text_model_name(stored: str) -> str:
    """The name that a tensor has in a text-only checkpoint, which is the one that families use."""
    return _TEXT_MODEL.sub("", stored)


def list_tensors(files: Iterable[Path]) -> dict[str, StoredTensor]:
    """By `text_model_name`."""
    tensors = {}
    for file in files:
        try:
            with safe_open(file, "numpy") as opened:
                for name in opened.keys():  # noqa: SIM118 (not a dict)
                    header = opened.get_slice(name)
                    stored = StoredTensor(file, name, tuple(header.get_shape()), header.get_dtype())
                    tensors[text_model_name(name)] = stored
        except (SafetensorError, OSError) as error:
            raise UsageError(f"{file} is damaged or incomplete: {error}. Fetch it again.") from None
    return tensors


def check_tensors(tensors: Mapping[str, StoredTensor], model: Architecture, folder: Path) -> str:
    """Refuse a tensor that is missing, misshapen, quantised or would go unused. Returns the embedding's dtype."""
    expected = model.shapes()
    for name, shape in expected.items():
        if name not in tensors:
            raise UsageError(f"The weights in {folder} lack {name}, which config.json calls for.")
        if tensors[name].dtype not in _DTYPES:
            raise UsageError(f"{name} in {folder} is {tensors[name].dtype}. Supported are {', '.join(_DTYPES)}.")
        if tensors[name].shape != shape:
            raise UsageError(f"{name} in {folder} has the shape {tensors[name].shape}, but config.json gives {shape}.")
    for name, stored in tensors.items():
        # Some checkpoints store a copy of the tied head or the rotary frequencies, and transformers needs neither.
        redundant = name in model.head.shapes() or name.endswith("rotary_emb.inv_freq")
        if name not in expected and not redundant and not name.startswith(model.unused):
            raise UsageError(f"The weights in {folder} include {stored.name}, which is not implemented for this model.")
    (embedding,) = model.embedding.shapes()
    return _DTYPES[tensors[embedding].dtype]


def has_own_head(tensors: Mapping[str, StoredTensor], model: Architecture) -> bool:
    """Whether a head is stored that is no copy of the embedding."""
    (head,), (embedding,) = model.head.shapes(), model.embedding.shapes()
    if head not in tensors:
        return False
    if (tensors[head].shape, tensors[head].dtype) != (tensors[embedding].shape, tensors[embedding].dtype):
        return True
    pairs = zip(_chunks(tensors[head]), _chunks(tensors[embedding]), strict=True)
    return any(ours != theirs for ours, theirs in pairs)


def _chunks(tensor: StoredTensor) -> Iterator[bytes]:
    """A tensor's bytes. The library gives bfloat16 only to torch, which the driver does not import."""
    with tensor.file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start, end = header[tensor.name]["data_offsets"]
        stream.seek(stream.tell() + start)
        for offset in range(start, end, _CHUNK_BYTES):
            yield stream.read(min(_CHUNK_BYTES, end - offset))


def reader(files: Iterable[Path]) -> Weights:
    """A file is mapped anew for each tensor, so that its pages leave our memory with the tensor."""
    tensors = list_tensors(files)

    def read(name: str, shape: Shape) -> Tensor:
        with safe_open(tensors[name].file, "pt") as opened:
            return opened.get_tensor(tensors[name].name)

    return read
