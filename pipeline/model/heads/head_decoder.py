"""A draft head's passes, on the kernels and the KV cache of its target's decoder.

Its steps are laid out as the target's are, with the same block tables. They write the head's own layers of the cache
and nothing else that the target keeps. They do overwrite the target's activations and logits.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor

from pipeline.model.decoder import Decoder
from pipeline.model.heads.stored_head import StoredHead
from pipeline.model.layers.self_attention import StoresKV
from pipeline.model.loaded_layer import LoadedLayer, Stream, Update
from pipeline.model.loader import Handles
from reprise_kernels.interface import Rows, SamplerOutput, Step

_NEVER_SAMPLED = -1e30  # the logit of a token outside the draft vocabulary: the sampler takes only finite ones


class HeadDecoder:
    """The target's architecture must have this head attached."""

    def __init__(self, target: Decoder, stored: StoredHead) -> None:
        head, model, kernels = stored.head, target.model, target.kernels
        self._head, self._target, self._kernels = head, target, kernels
        loader = replace(target.loader, weights=stored.weights, handles=Handles(), vector_names=set())
        self._embedding = loader.lookup_table(head.embedding) if head.embedding else target.embedding
        self._output = loader.matrix(head.output) if head.output else target.head
        self._aux_projection = head.aux_projection and head.aux_projection.load(loader)
        self._entry = head.entry and head.entry.load(loader)
        self._layers = []
        for index, layer in enumerate(head.layers):
            prefixed = replace(loader, prefix=head.layer_prefix(index), embedding=self._embedding)
            cache_layer = model.cache_layout.cache_layers[len(model.layers) + index]
            self._layers.append(LoadedLayer(layer, prefixed, cache_layer, Rows.TOKENS))
        self._final_norm = loader.norm(head.final_norm)

        self._stream = Stream(kernels, Rows.TOKENS, model.width, head.eps)
        self._hidden = kernels.buffer(Rows.TOKENS, model.width, float32=True)
        self._embedded = loader.buffer("embedded", Rows.TOKENS, model.width)
        self._sampled = kernels.buffer(Rows.OUTPUTS, model.width)
        self._inputs = [self._hidden]  # where the target's states go, side by side
        if projection := head.aux_projection:
            self._inputs = [kernels.buffer(Rows.TOKENS, projection.input_width) for _ in projection.norms]
        self._logits, self._token_ids = target.logits_buffer, None
        if stored.token_ids is not None:
            self._logits = kernels.buffer(Rows.OUTPUTS, len(stored.token_ids), float32=True)
            self._token_ids = torch.from_numpy(stored.token_ids).to(self.new_states(0).device)

    def new_states(self, count: int) -> Tensor:
        """Room for so many hidden states, on the device."""
        return self._kernels.read(self._hidden).new_zeros((count, self._target.model.width))

    def store(self, step: Step, target_states: Tensor) -> Tensor:
        """Compute the keys and values of real tokens, from a row of `Decoder.head_inputs` for each.

        Returns the hidden states that those rows became. The step has no outputs.
        """
        for buffer, values in zip(self._inputs, target_states.chunk(len(self._inputs), dim=1), strict=True):
            self._kernels.write(buffer, values)
        self._kernels.run(step, self._store)
        return self._kernels.read(self._hidden)

    def draft(self, step: Step, hidden: Tensor) -> tuple[SamplerOutput, Tensor]:
        """Sample after each of the step's rows, from a hidden state for each. Also returns the next rows' states."""
        kernels, x = self._kernels, self._stream
        kernels.write(self._hidden, hidden)
        sampled = kernels.run(step, self._draft)
        following = kernels.read(x.normed if self._head.feeds_back_normed else x.residual)
        if self._token_ids is not None:
            kernels.write(self._target.logits_buffer, self.logits())
            sampled = kernels.run(step, self._sample)
        return sampled, following

    def logits(self) -> Tensor:
        """Of the last draft, with a column for each of the target's tokens, since the noise goes by that column."""
        logits = self._kernels.read(self._logits)
        if self._token_ids is None:
            return logits
        spread = logits.new_full((len(logits), self._target.model.vocabulary), _NEVER_SAMPLED)
        return spread.index_copy_(1, self._token_ids, logits)

    def _store(self) -> None:
        if self._aux_projection:
            self._aux_projection(self._inputs, self._hidden)
        self._run_to_last_mixer()
        cast(StoresKV, self._layers[-1].mixer).store(self._stream.normed, self._target.cache)

    def _draft(self) -> None:
        kernels, x = self._kernels, self._stream
        self._run_to_last_mixer()
        x.add_norm(self._finish(self._layers[-1]), self._final_norm)
        kernels.take(x.normed, self._sampled)
        kernels.linear(self._sampled, self._output, self._logits)
        if self._token_ids is None:
            self._sample()

    def _sample(self) -> None:
        self._kernels.sample(self._target.logits_buffer)

    def _run_to_last_mixer(self) -> None:
        """From the tokens and `_hidden` to the last layer's normed input."""
        x = self._stream
        if self._entry:
            self._kernels.embed(self._embedding, 1.0, self._embedded)
            self._entry([self._embedded, self._hidden], x.residual)
        else:
            x.copy(self._hidden, x.residual)
        x.add_norm(Update(), self._layers[0].mixer_norm)
        if self._head.norms_residual:
            x.copy(x.normed, x.residual)
        for layer, following in pairwise(self._layers):
            x.add_norm(self._finish(layer), following.mixer_norm)

    def _finish(self, layer: LoadedLayer) -> Update:
        """Run a layer whose input has been normed."""
        layer.mixer(self._stream.normed, self._target.cache, layer.mixed)
        return layer.after_mixer(self._stream)
