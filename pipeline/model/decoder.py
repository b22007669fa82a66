"""The one decoder, for every family and every device."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pipeline.model.architecture import Architecture
from pipeline.model.layers.layer import RecurrentState
from pipeline.model.loaded_layer import LoadedLayer, Stream, Update
from pipeline.model.loaded_weights import LoadedWeights
from pipeline.model.loader import Loader
from pipeline.model.weights import Weights
from reprise_kernels.interface import NO_STATE_SLOTS, Cache, Dtype, Kernels, Rows, SamplerOutput, Step


def _last_layer_rows(model: Architecture) -> Rows:
    """No mixer follows that layer's, so only the sampled rows go on, unless a draft head reads what it gives."""
    head = model.draft_head
    is_read = head is not None and (not head.aux_layers or len(model.layers) in head.aux_layers)
    return Rows.TOKENS if is_read else Rows.OUTPUTS


class Decoder:
    """A model's weights, buffers and KV cache on a device. Call `allocate_cache` before the first step.

    A draft head shares its `loader`, `embedding`, `head`, `logits_buffer` and `cache`.
    """

    def __init__(self, model: Architecture, weights: Weights, dtype: Dtype, kernels: Kernels) -> None:
        self.model, self.kernels = model, kernels
        loader = self.loader = Loader(kernels, weights, getattr(torch, dtype), model.max_context)
        self._weights = LoadedWeights()
        load = self._weights.load
        # The largest tensors go first, while there is little else in memory.
        self.embedding = load(loader, partial(Loader.lookup_table, table=model.embedding))
        self.head = self.embedding if model.tied else load(loader, partial(Loader.matrix, linear=model.head))
        self._layers = []
        for index, layer in enumerate(model.layers):
            rows = _last_layer_rows(model) if index == len(model.layers) - 1 else Rows.TOKENS
            prefixed = replace(loader, prefix=model.layer_prefix(index), embedding=self.embedding)
            cache_layer = model.cache_layout.cache_layers[index]
            self._layers.append(load(prefixed, partial(LoadedLayer, layer, cache_layer=cache_layer, rows=rows)))
        # The head is linear, so dividing its input divides the logits, and the norm's weight is in float32.
        self._final_norm = load(loader, partial(Loader.norm, norm=model.final_norm, divisor=model.logits_divisor))
        self._all = Stream(kernels, Rows.TOKENS, model.width, model.eps)
        self._sampled = Stream(kernels, Rows.OUTPUTS, model.width, model.eps)
        aux_layers = model.draft_head.aux_layers if model.draft_head else ()
        self._aux_states = {index: kernels.buffer(Rows.TOKENS, model.width) for index in aux_layers}
        self.logits_buffer = kernels.buffer(Rows.OUTPUTS, model.vocabulary, float32=True)
        self.cache: Cache = None

    def allocate_cache(self, blocks: int, slots: int = 1) -> None:
        """So many KV blocks, for all groups together, and so many slots in each recurrent layer."""
        self.cache = self.kernels.cache(self.model.cache_layout.groups, blocks)
        for layer, loaded in zip(self.model.layers, self._layers, strict=True):
            if isinstance(state := layer.mixer.state, RecurrentState):
                loaded.cache = self.kernels.recurrent_states(slots, state.heads)
            else:
                loaded.cache = self.cache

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

    def copy_slots(self, step: Step) -> None:
        """Apply a step's KV copies, and do nothing else with it."""
        self.kernels.run(step, self._copy_slots)

    def head_inputs(self) -> Tensor:
        """What the model's draft head reads of each of the last step's rows, with several states side by side."""
        return torch.cat([self.kernels.read(buffer) for buffer in self._aux_states.values() or [self._all.normed]], 1)

    def hidden_states(self) -> Tensor:
        """The final, normed state of each of the last step's output rows."""
        return self.kernels.read(self._sampled.normed) * self.model.logits_divisor

    def logits(self) -> Tensor:
        """Of the last step's output rows. Those with edits or masks may have been overwritten."""
        return self.kernels.read(self.logits_buffer)

    def unedited_logits(self, step: Step) -> Tensor:
        """Of the last step, which is given. Only the head is run again: a recurrent state cannot take a step twice."""
        if len(step.sampling.edit_tokens) or len(step.sampling.masks):
            self.kernels.run(step._replace(states=NO_STATE_SLOTS), self._project)
        return self.logits()

    def _forward(self) -> None:
        kernels, x, update = self.kernels, self._all, Update()
        self._copy_slots()
        kernels.embed(self.embedding, self.model.embedding_scale, x.residual)
        for index, layer in enumerate(self._layers):
            x.add_norm(update, layer.mixer_norm)
            self._keep_aux_state(index)
            layer.mixer(x.normed, layer.cache, layer.mixed)
            if layer.rows == Rows.OUTPUTS:
                kernels.take(x.residual, self._sampled.residual)
                kernels.take(layer.mixed, layer.output_input)
                x = self._sampled
            update = layer.after_mixer(x)
        x.add_norm(update, self._final_norm)
        if x is self._all:
            self._keep_aux_state(len(self._layers))
            kernels.take(x.normed, self._sampled.normed)
        self._project()
        kernels.sample(self.logits_buffer)

    def _copy_slots(self) -> None:
        self.kernels.copy_slots(self.cache)

    def _keep_aux_state(self, layers_done: int) -> None:
        if layers_done in self._aux_states:
            self._all.copy(self._all.residual, self._aux_states[layers_done])

    def _project(self) -> None:
        self.kernels.linear(self._sampled.normed, self.head, self.logits_buffer)
        if self.model.logits_cap:
            self.kernels.soft_cap(self.logits_buffer, self.model.logits_cap)
