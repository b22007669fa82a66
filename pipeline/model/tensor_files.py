"""The tensors in a checkpoint's safetensors files: their headers, their bytes and their values."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from safetensors import SafetensorError, safe_open

from pipeline.errors import UsageError
from pipeline.model.layers.parameters import Shape

if TYPE_CHECKING:
    from torch import Tensor

FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}  # by their names in a header
_DTYPES = FLOATS | {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "I8": "int8",
    "U8": "uint8",
    "I32": "int32",
    "I64": "int64",
}
_CHUNK_BYTES = 2**20
# Where a multimodal checkpoint has its text model: as transformers 5 names it, and as transformers 4 did.
_TEXT_MODEL = re.compile(r"(?<=^model\.)language_model\.|^language_model\.")


class StoredTensor(NamedTuple):
    file: Path
    name: str  # in that file
    shape: Shape
    dtype: str
    start: int  # of its bytes in the file
    end: int

    def chunks(self) -> Iterator[bytes]:
        """Its bytes, for the driver, which does not import torch."""
        with self.file.open("rb") as stream:
            stream.seek(self.start)
            for offset in range(self.start, self.end, _CHUNK_BYTES):
                yield stream.read(min(_CHUNK_BYTES, self.end - offset))

    def is_zero(self) -> bool:
        return not any(chunk.strip(b"\0") for chunk in self.chunks())

    def equals(self, other: StoredTensor) -> bool:
        if (self.shape, self.dtype) != (other.shape, other.dtype):
            return False
        return all(ours == theirs for ours, theirs in zip(self.chunks(), other.chunks(), strict=True))

    def read(self) -> Tensor:
        """The file is mapped anew for each tensor, so that its pages leave our memory with the tensor.

        `safe_open` would parse the header each time, and one of quantised experts may list 70,000 tensors.
        """
        import torch

        dtype = getattr(torch, _DTYPES[self.dtype])
        data = torch.from_file(str(self.file), shared=False, size=self.end, dtype=torch.uint8)[self.start :]
        aligned = data.clone() if self.start % dtype.itemsize else data
        return aligned.view(dtype).view(self.shape)


def text_model_name(stored: str) -> str:
    """The name that a tensor has in a text-only checkpoint, which is the one that families use."""
    return _TEXT_MODEL.sub("", stored)


def list_tensors(files: Iterable[Path]) -> dict[str, StoredTensor]:
    """By `text_model_name`."""
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        try:
            tensors |= {text_model_name(tensor.name): tensor for tensor in _listed_in(file)}
        except (SafetensorError, OSError) as error:
            raise UsageError(f"{file} is damaged or incomplete: {error}. Fetch it again.") from None
    return tensors


def _listed_in(file: Path) -> Iterator[StoredTensor]:
    with safe_open(file, "numpy") as checked:  # the library checks the header, but does not tell the offsets
        names = checked.keys()
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        data = stream.tell()
    for name in names:
        start, end = header[name]["data_offsets"]
        yield StoredTensor(file, name, tuple(header[name]["shape"]), header[name]["dtype"], data + start, data + end)
