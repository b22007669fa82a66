"""The one decoder, for every family and every device."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.model.architecture import Architecture
from pipeline.model.layers.layer import Branch, Layer, RecurrentState
from pipeline.model.loaded_weights import LoadedWeights
from pipeline.model.loader import Loader
from pipeline.model.weights import Weights
from reprise_kernels.interface import NO_STATE_SLOTS, Buffer, Cache, Dtype, Kernels, Rows, SamplerOutput, Step


class _LoadedBranch:
    def __init__(self, branch: Branch, loader: Loader, rows: Rows) -> None:
        self.norm = branch.norm and loader.norm(branch.norm)
        self.feed_forward = branch.feed_forward.load(loader, rows)
        self.post_norm = branch.post_norm and loader.norm(branch.post_norm)


class _LoadedLayer:
    """A `Layer` on a device. Its output projection and its branches run on `rows`."""

    def __init__(self, layer: Layer, loader: Loader, cache_layer: int, rows: Rows) -> None:
        self.mixer_norm = loader.norm(layer.mixer_norm)
        self.mixer = layer.mixer.load(loader, cache_layer)
        self.cache: Cache = None  # where its mixer keeps its state
        self.mixed = loader.buffer("mixed", Rows.TOKENS, layer.mixer.output.inputs)
        self.output_input = loader.buffer("mixed", rows, layer.mixer.output.inputs)  # `mixed`, or its sampled rows
        self.output = loader.matrix(layer.mixer.output)
        self.post_mixer_norm = layer.post_mixer_norm and loader.norm(layer.post_mixer_norm)
        self.branches = [_LoadedBranch(branch, loader, rows) for branch in layer.branches]
        self.scale = loader.vector(layer.scale).item() if layer.scale else 1.0


class _Stream(NamedTuple):
    """The residual stream of one set of rows, with the input and the output of the part that is running."""

    residual: Buffer
    normed: Buffer
    delta: Buffer


class Decoder:
    """A model's weights, buffers and KV cache on a device. Call `allocate_cache` before the first step."""

    def __init__(self, model: Architecture, weights: Weights, dtype: Dtype, kernels: Kernels) -> None:
        self.model, self.kernels = model, kernels
        loader = Loader(kernels, weights, getattr(torch, dtype), model.max_context)
        self._weights = LoadedWeights()
        load = self._weights.load
        # The largest tensors go first, while there is little else in memory.
        self._embedding = load(loader, partial(Loader.lookup_table, table=model.embedding))
        self._head = self._embedding if model.tied else load(loader, partial(Loader.matrix, linear=model.head))
        self._layers = []
        for index, layer in enumerate(model.layers):
            rows = Rows.OUTPUTS if index == len(model.layers) - 1 else Rows.TOKENS
            prefixed = replace(loader, prefix=model.layer_prefix(index), embedding=self._embedding)
            cache_layer = model.cache_layout.cache_layers[index]
            self._layers.append(load(prefixed, partial(_LoadedLayer, layer, cache_layer=cache_layer, rows=rows)))
        # The head is linear, so dividing its input divides the logits, and the norm's weight is in float32.
        self._final_norm = load(loader, partial(Loader.norm, norm=model.final_norm, divisor=model.logits_divisor))
        self._all, self._sampled = self._stream(Rows.TOKENS), self._stream(Rows.OUTPUTS)
        self._logits = kernels.buffer(Rows.OUTPUTS, model.vocabulary, float32=True)
        self._cache: Cache = None

    def _stream(self, rows: Rows) -> _Stream:
        width, buffer = self.model.width, self.kernels.buffer
        return _Stream(buffer(rows, width, float32=True), buffer(rows, width), buffer(rows, width))

    def allocate_cache(self, blocks: int, slots: int = 1) -> None:
        """So many KV blocks, for all groups together, and so many slots in each recurrent layer."""
        self._cache = self.kernels.cache(self.model.cache_layout.groups, blocks)
        for layer, loaded in zip(self.model.layers, self._layers, strict=True):
            if isinstance(state := layer.mixer.state, RecurrentState):
                loaded.cache = self.kernels.recurrent_states(slots, state.heads)
            else:
                loaded.cache = self._cache

    @property
    def vector_names(self) -> Collection[str]:
        """Of the tensors that are kept in float32. All others are matrices."""
        return self._weights.vectors.keys()

    def overwrite(self, tensors: Mapping[str, Tensor]) -> None:
        """As `LoadedWeights.overwrite`, with no step in flight. The caller must drop what the caches hold."""
        self._weights.overwrite(tensors)
        for index, (layer, loaded) in enumerate(zip(self.model.layers, self._layers, strict=True)):
            if layer.scale:  # the one weight that a recorded pass holds by value
                scale = self._weights.vectors[self.model.layer_prefix(index) + layer.scale.name].item()
                if scale != loaded.scale:
                    self.kernels.drop_recordings()
                    loaded.scale = scale

    def submit(self, step: Step) -> Callable[[], SamplerOutput]:
        """As `Kernels.submit`."""
        return self.kernels.submit(step, self._forward)

    def run(self, step: Step) -> SamplerOutput:
        return self.kernels.run(step, self._forward)

    def hidden_states(self) -> Tensor:
        """The final, normed state of each of the last step's output rows."""
        return self.kernels.read(self._sampled.normed) * self.model.logits_divisor

    def logits(self) -> Tensor:
        """Of the last step's output rows. Those with edits or masks may have been overwritten."""
        return self.kernels.read(self._logits)

    def unedited_logits(self, step: Step) -> Tensor:
        """Of the last step, which is given. Only the head is run again: a recurrent state cannot take a step twice."""
        if len(step.sampling.edit_tokens) or len(step.sampling.masks):
            self.kernels.run(step._replace(states=NO_STATE_SLOTS), self._project)
        return self.logits()

    def _forward(self) -> None:
        kernels, eps, x = self.kernels, self.model.eps, self._all
        kernels.copy_slots(self._cache)
        kernels.embed(self._embedding, self.model.embedding_scale, x.residual)
        delta, delta_norm, scale = None, None, 1.0  # what the next `add_norm` still has to do to the residual
        for layer in self._layers:
            kernels.add_norm(x.residual, delta, delta_norm, layer.mixer_norm, eps, x.normed, scale)
            layer.mixer(x.normed, layer.cache, layer.mixed)
            if layer is self._layers[-1]:  # no mixer follows, so only the sampled rows go on
                kernels.take(x.residual, self._sampled.residual)
                kernels.take(layer.mixed, layer.output_input)
                x = self._sampled
            kernels.linear(layer.output_input, layer.output, x.delta)
            delta, delta_norm, scale = x.delta, layer.post_mixer_norm, layer.scale
            for branch in layer.branches:
                kernels.add_norm(x.residual, delta, delta_norm, branch.norm, eps, x.normed)
                branch.feed_forward(x.normed, x.residual, x.delta)
                delta_norm = branch.post_norm
        kernels.add_norm(x.residual, delta, delta_norm, self._final_norm, eps, x.normed, scale)
        self._project()
        kernels.sample(self._logits)

    def _project(self) -> None:
        self.kernels.linear(self._sampled.normed, self._head, self._logits)
        if self.model.logits_cap:
            self.kernels.soft_cap(self._logits, self.model.logits_cap)
