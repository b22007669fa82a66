"""Tensors that are to replace a loaded model's: checked, brought to the host, and named as the checkpoint's are."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from pipeline.errors import UsageError
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.state_dict import Entry, entries_of, nearest_name
from pipeline.model.tensor_files import FLOATS, text_model_name

NamedTensors = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]

_DTYPES = [getattr(torch, name) for name in FLOATS.values()]
_ELEMENTS_AT_ONCE = 1 << 18  # so that a converted copy stays in the processor's cache
_EXPECTED = "load_weights takes pairs of a name and a tensor, such as model.state_dict().items()"


class NewWeightsReader:
    def __init__(self, checkpoint: Checkpoint, vector_names: Collection[str]) -> None:
        """`vector_names` are the tensors that the decoder takes in float32. All others are rounded to 16 bits."""
        model = checkpoint.architecture
        self._checkpoint, self._vector_names = checkpoint, vector_names
        self._entries = entries_of(model)
        if model.tied:
            (head,), (embedding,) = model.head.shapes(), model.embedding.shapes()
            self._entries[head] = self._entries[embedding]

    def read(self, weights: NamedTensors) -> dict[str, Tensor]:
        """Raises UsageError for the first tensor that does not fit. The result may be views of the caller's tensors."""
        # An iterator may yield views of one buffer that it fills again and again, as a broadcast from a trainer does.
        may_change = not isinstance(weights, Collection)
        found: dict[str, Tensor] = {}
        given_as: dict[str, str] = {}
        for given, tensor in _pairs(weights):
            name = text_model_name(given)
            if name not in self._entries and self._checkpoint.architecture.passes_over(name):
                continue
            for piece, index in self._checked_entry(given, tensor).pieces.items():
                values = tensor.detach()[index]
                if may_change or not values.is_cpu:
                    values = values.to("cpu", self._dtype_of(piece), copy=True)
                if piece in found and not self._are_equal(piece, found[piece], values):
                    raise UsageError(
                        f"{given_as[piece]} and {given} differ, but in the loaded model they are one tensor. "
                        "Give it once, or both times with the same values."
                    )
                found[piece], given_as[piece] = values, given
        return found

    def sha256(self, name: str, tensor: Tensor) -> str:
        """Of one tensor that `read` gave, as the decoder takes it."""
        digest = hashlib.sha256()
        for chunk in self._bytes(name, tensor):
            digest.update(chunk.numpy().data)
        return digest.hexdigest()

    def _are_equal(self, name: str, a: Tensor, b: Tensor) -> bool:
        return a.is_set_to(b) or all(map(torch.equal, self._bytes(name, a), self._bytes(name, b)))

    def _bytes(self, name: str, tensor: Tensor) -> Iterator[Tensor]:
        for chunk in tensor.flatten().contiguous().split(_ELEMENTS_AT_ONCE):
            yield chunk.to(self._dtype_of(name)).view(torch.uint8)

    def _dtype_of(self, name: str) -> torch.dtype:
        return torch.float32 if name in self._vector_names else getattr(torch, self._checkpoint.dtype)

    def _checked_entry(self, given: str, tensor: Tensor) -> Entry:
        name, model = text_model_name(given), self._checkpoint.name
        if name not in self._entries:
            raise UsageError(
                f"{model} has no tensor {given}; the nearest name is {nearest_name(name, self._entries)}. Use the "
                "names of transformers' own model: unwrap one from torch.compile, DDP or PEFT, and merge its adapter."
            )
        entry = self._entries[name]
        if any(piece in self._checkpoint.quantized for piece in entry.pieces):
            raise UsageError(
                f"{given} is stored as {self._checkpoint.quantization} in {model}, so it cannot be replaced. "
                "Load the model's 16-bit form; with model.quantize=int8 new weights are rounded as they come."
            )
        if tensor.is_meta or tensor.layout != torch.strided or hasattr(tensor, "full_tensor"):
            raise UsageError(
                f"{given} does not hold all its values: it is sharded, sparse or on the meta device. "
                "Gather it first, as a DTensor's full_tensor() does."
            )
        if tuple(tensor.shape) != entry.shape:
            raise UsageError(f"{given} has the shape {tuple(tensor.shape)}, but in {model} it has {entry.shape}.")
        if tensor.dtype not in _DTYPES:
            raise UsageError(f"{given} is {tensor.dtype}. Convert it to one of {', '.join(FLOATS.values())}.")
        return entry


def _pairs(weights: Any) -> Iterator[tuple[str, Tensor]]:
    if not isinstance(weights, Iterable) or isinstance(weights, str):
        raise UsageError(f"{_EXPECTED}, not a {type(weights).__name__}.")
    pair = None
    for pair in weights.items() if isinstance(weights, Mapping) else weights:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise UsageError(f"{_EXPECTED}, but one of its items is a {type(pair).__name__}: {pair!r:.80}")
        name, tensor = pair
        if not isinstance(tensor, Tensor):
            raise UsageError(f"{name} is a {type(tensor).__name__}, not a torch tensor. {_EXPECTED}.")
        yield name, tensor
    if pair is None:
        raise UsageError(f"{_EXPECTED}, and got none. An iterator can be used only once.")
