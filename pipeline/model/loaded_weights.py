"""A model's weights on a device, which can be overwritten where they lie.

Each part of a model, such as a layer, is loaded by a function that reads tensors and has the device pack them. To
overwrite a part, that function runs again. It makes the same calls in the same order, and each now goes to the handle
that it made the first time. So a layer says only once how its tensors are cut, stacked and scaled.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from pipeline.model.layers.parameters import Shape, Shapes
from pipeline.model.loader import Handles, Loader

Loaded = TypeVar("Loaded")


class _Part(NamedTuple):
    load: Callable[[Loader], Any]
    loader: Loader  # with the part's handles
    shapes: Shapes  # of the tensors that it reads


class LoadedWeights:
    def __init__(self) -> None:
        self._parts: list[_Part] = []
        # The tensors that are no matrices. They are small, and a copy on the host saves reading them back.
        self.vectors: dict[str, Tensor] = {}

    def load(self, loader: Loader, load: Callable[[Loader], Loaded]) -> Loaded:
        """Put one part on the device."""
        part = _Part(load, replace(loader, handles=Handles()), {})

        def read(name: str, shape: Shape) -> Any:
            part.shapes[name] = shape
            return loader.weights(name, shape)

        loaded = load(replace(part.loader, weights=read))
        for name in part.shapes.keys() & loader.vector_names:
            vector = loader.weights(name, part.shapes[name])
            assert isinstance(vector, Tensor)
            self.vectors[name] = vector.clone()
        self._parts.append(part)
        return loaded

    def overwrite(self, tensors: Mapping[str, Tensor]) -> None:
        """With host tensors that have the names and shapes of the checkpoint's. All other weights keep their values."""
        self.vectors |= {name: tensors[name].clone() for name in self.vectors.keys() & tensors.keys()}

        def read(name: str, shape: Shape) -> Tensor:
            if name in tensors:
                return tensors[name]
            if name in self.vectors:
                return self.vectors[name]
            return torch.empty(shape, device="meta")  # which the kernels take for a matrix to keep

        for part in self._parts:
            if not part.shapes.keys().isdisjoint(tensors):
                part.loader.handles.rewind()
                with torch.inference_mode():  # or a model that was loaded in that mode could not be written to
                    part.load(replace(part.loader, weights=read))
