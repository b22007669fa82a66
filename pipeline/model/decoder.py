"""The one decoder, for every family and every device."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.model.architecture import Architecture
from pipeline.model.rotary import rotary_table
from pipeline.model.weights import EMBEDDING, HEAD, Weights, expected_shapes
from reprise_kernels.interface import Buffer, Cache, Dtype, Kernels, Matrix, Rows, SamplerOutput, Step, Table


class _Layer(NamedTuple):
    attention_norm: Table
    qkv: Matrix
    head_norms: tuple[Table, Table] | None
    rotary: Table | None
    window: int
    output: Matrix
    after_attention: Table | None
    mlp_norm: Table
    gate_up: Matrix
    down: Matrix
    after_mlp: Table | None


class _Stream(NamedTuple):
    """The activations of one set of rows."""

    residual: Buffer
    normed: Buffer
    attended: Buffer
    inner: Buffer
    delta: Buffer


class _Loader:
    """Hands a checkpoint's tensors to the device, one kernel's worth at a time."""

    def __init__(self, model: Architecture, weights: Weights, dtype: Dtype, kernels: Kernels) -> None:
        self.model, self.weights, self.kernels = model, weights, kernels
        self.dtype, self.shapes = getattr(torch, dtype), expected_shapes(model)
        used = {kind.rotary for kind in model.layers if kind.rotary}
        self.rotaries = {one: kernels.table(torch.from_numpy(rotary_table(one, model.max_context))) for one in used}

    def tensor(self, name: str, dtype: torch.dtype) -> Tensor:
        return self.weights(name, self.shapes[name]).to(dtype)

    def matrix(self, *names: str) -> Matrix:
        biases = [self.tensor(f"{name}.bias", torch.float32) for name in names if f"{name}.bias" in self.shapes]
        parts = [self.tensor(f"{name}.weight", self.dtype) for name in names]
        return self.kernels.matrix(parts, torch.cat(biases) if biases else None)

    def gate_up(self, mlp: str) -> Matrix:
        if self.model.fused:
            return self.kernels.gated_matrix(*self.tensor(f"{mlp}.gate_up_proj.weight", self.dtype).chunk(2))
        return self.kernels.gated_matrix(*(self.tensor(f"{mlp}.{x}_proj.weight", self.dtype) for x in ("gate", "up")))

    def norm(self, name: str) -> Table:
        return self.kernels.table(self.tensor(f"{name}.weight", torch.float32) + (self.model.norms == "gemma"))

    def layer(self, index: int) -> _Layer:
        model, kind, gemma = self.model, self.model.layers[index], self.model.norms == "gemma"
        at = f"model.layers.{index}"
        attention = f"{at}.self_attn"
        return _Layer(
            attention_norm=self.norm(f"{at}.input_layernorm"),
            qkv=self.matrix(*(f"{attention}.{name}_proj" for name in (["qkv"] if model.fused else "qkv"))),
            head_norms=(self.norm(f"{attention}.q_norm"), self.norm(f"{attention}.k_norm"))
            if model.head_norms
            else None,
            rotary=self.rotaries[kind.rotary] if kind.rotary else None,
            window=kind.window,
            output=self.matrix(f"{attention}.o_proj"),
            after_attention=self.norm(f"{at}.post_attention_layernorm") if gemma else None,
            mlp_norm=self.norm(f"{at}.{'pre_feedforward' if gemma else 'post_attention'}_layernorm"),
            gate_up=self.gate_up(f"{at}.mlp"),
            down=self.matrix(f"{at}.mlp.down_proj"),
            after_mlp=self.norm(f"{at}.post_feedforward_layernorm") if gemma else None,
        )


class Decoder:
    """A model's weights, buffers and KV cache on a device. Call `allocate_cache` before the first step."""

    def __init__(self, model: Architecture, weights: Weights, dtype: Dtype, kernels: Kernels) -> None:
        self.model, self.kernels = model, kernels
        load = _Loader(model, weights, dtype, kernels)
        # The largest tensors go first, while there is little else in memory.
        self._embedding = load.matrix(EMBEDDING.removesuffix(".weight"))
        self._head = self._embedding if model.tied else load.matrix(HEAD.removesuffix(".weight"))
        self._layers = [load.layer(index) for index in range(len(model.layers))]
        self._final_norm = load.norm("model.norm")
        self._qkv = kernels.buffer(Rows.TOKENS, (model.heads.query + 2 * model.heads.kv) * model.heads.size)
        self._all, self._sampled = self._stream(Rows.TOKENS), self._stream(Rows.OUTPUTS)
        self._logits = kernels.buffer(Rows.OUTPUTS, model.vocabulary, float32=True)
        self._cache: Cache = None

    def _stream(self, rows: Rows) -> _Stream:
        model, buffer = self.model, self.kernels.buffer
        widths = model.width, model.heads.query * model.heads.size, model.mlp_width, model.width
        return _Stream(buffer(rows, model.width, float32=True), *(buffer(rows, width) for width in widths))

    def allocate_cache(self, blocks: int) -> None:
        self._cache = self.kernels.cache(len(self._layers), blocks, self.model.heads)

    def run(self, step: Step) -> SamplerOutput:
        return self.kernels.run(step, self._forward)

    def hidden_states(self) -> Tensor:
        """The final, normed state of each of the last step's output rows."""
        return self.kernels.read(self._sampled.normed)

    def logits(self) -> Tensor:
        """Of the last step's output rows. Those with edits or masks may have been overwritten."""
        return self.kernels.read(self._logits)

    def _forward(self) -> None:
        kernels, model, eps, x = self.kernels, self.model, self.model.eps, self._all
        kernels.copy_slots(self._cache)
        kernels.embed(self._embedding, model.embedding_scale, x.residual)
        delta = delta_norm = None
        for index, layer in enumerate(self._layers):
            kernels.add_norm(x.residual, delta, delta_norm, layer.attention_norm, eps, x.normed)
            kernels.linear(x.normed, layer.qkv, self._qkv)
            kernels.rotate_store(self._qkv, self._cache, index, layer.rotary, layer.head_norms, eps)
            kernels.attend(self._qkv, self._cache, index, model.attention_scale, layer.window, x.attended)
            if layer is self._layers[-1]:  # no keys or values follow, so only the sampled rows go on
                kernels.take(x.residual, self._sampled.residual)
                kernels.take(x.attended, self._sampled.attended)
                x = self._sampled
            kernels.linear(x.attended, layer.output, x.delta)
            kernels.add_norm(x.residual, x.delta, layer.after_attention, layer.mlp_norm, eps, x.normed)
            kernels.gated(x.normed, layer.gate_up, model.activation, x.inner)
            kernels.linear(x.inner, layer.down, x.delta)
            delta, delta_norm = x.delta, layer.after_mlp
        kernels.add_norm(x.residual, delta, delta_norm, self._final_norm, eps, x.normed)
        kernels.linear(x.normed, self._head, self._logits)
        kernels.sample(self._logits)
