"""The kernel interface on a GPU: steps of bucketed sizes, replayed as CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
import triton
from torch import Tensor

from reprise_kernels.gpu import delta_net, invariance, kv, rowwise, sampler, storage
from reprise_kernels.gpu.attention import Attention, Tiling
from reprise_kernels.gpu.device import GIB, Gpu
from reprise_kernels.gpu.exact_attention import ExactAttention
from reprise_kernels.gpu.products import Products
from reprise_kernels.gpu.storage import Buffer, Cache
from reprise_kernels.gpu.transfer import Division, Transfer
from reprise_kernels.interface import (
    EXACT,
    PLAIN_QKV,
    Activation,
    DeltaHeads,
    DeltaWeights,
    Dtype,
    Experts,
    ExpertWeights,
    GateFunction,
    Heads,
    KVGroup,
    Limits,
    Matrix,
    Mixture,
    QkvOptions,
    Rows,
    SamplerOutput,
    Step,
)
from reprise_kernels.quantized import Weight
from reprise_kernels.walks import NO_WALKS, plan_walks

VERSION = 1  # of the numerics: raise it with any change that can move a bit
SMALLEST_BUCKET = 16
DECODED_ROWS = 4  # the most rows for each sequence of a step that counts as decoding

Forward = Callable[[], None]
Bucket = tuple[int, int]  # the tokens and outputs that a step's grids have room for


def _bucket(rows: int, limit: int) -> int:
    """Programs past a step's own rows return at once, so coarse buckets waste next to nothing."""
    return rows and min(max(storage.power_of_two(rows), SMALLEST_BUCKET), limit)


def buckets(limits: Limits) -> list[Bucket]:
    sizes = [2**power for power in range(limits.tokens.bit_length() + 1)]
    pairs = ((tokens, outputs) for tokens in sizes for outputs in [0, *sizes] if outputs <= tokens)
    return sorted({(_bucket(tokens, limits.tokens), _bucket(outputs, limits.outputs)) for tokens, outputs in pairs})


def _decodes(bucket: Bucket, limits: Limits) -> bool:
    """Whether its steps are likely to have few rows for each sequence. A wrong guess costs only time."""
    tokens, outputs = bucket
    return 2 * outputs > tokens and tokens <= max(DECODED_ROWS * limits.sequences, SMALLEST_BUCKET)


class GpuKernels:
    """Implements `Kernels`."""

    block_size = storage.BLOCK_SIZE

    def __init__(self, gpu: Gpu, dtype: Dtype, limits: Limits, *, exact: bool = False) -> None:
        self.gpu, self.limits, self.exact = gpu, limits, exact
        precision, graphs = EXACT if exact else dtype, "on" if gpu.graphs else "off"
        self.name = f"Triton {triton.__version__}, {gpu.chip.name}, {precision}, graphs {graphs}"
        own_numerics = f"{gpu.kind}-{VERSION}-sm{gpu.chip.architecture}-{dtype}-{gpu.compiler}{gpu.variants.numerics}"
        self.numerics = EXACT if exact else own_numerics
        self._dtype: torch.dtype = torch.float32 if exact else getattr(torch, dtype)  # of activations
        self._kv_dtype = torch.float16 if exact else self._dtype
        self._transfer = Transfer(gpu, limits)
        sizes = {rows: {bucket[rows] for bucket in buckets(limits)} - {0} for rows in Rows}
        self._products = Products(gpu, self._dtype, limits, sizes, exact=exact)
        self._delta_scratch: dict[DeltaHeads, delta_net.Scratch] = {}
        self._groups: tuple[KVGroup, ...] = ()  # of the newest cache
        self._attention: dict[Heads, Attention | ExactAttention] = {}
        self._counts: tuple[int, int] = (0, 0)
        self._bucket: Bucket = (0, 0)
        self._merging = True  # whether attention launches its merge
        self._has_run: set[Forward] = set()
        self._graphs: dict[Forward, dict[tuple[Bucket, bool], Forward]] = {}

    def matrix(self, parts: Sequence[Weight], bias: Tensor | None = None) -> Matrix:
        return self._products.matrix(parts, bias)

    def gated_matrix(self, gate: Weight, up: Weight) -> Matrix:
        return self._products.gated_matrix(gate, up)

    def experts(self, mixture: Mixture, weights: Iterable[ExpertWeights], scales: Tensor | None = None) -> Experts:
        factors = self.table(torch.ones(mixture.experts) if scales is None else scales)
        return self._products.experts(mixture, weights, factors)

    def table(self, values: Tensor) -> Tensor:
        with self.gpu.allocating("a table", 4 * values.numel(), "Lower model.max_context."):
            return self.gpu.empty(tuple(values.shape), torch.float32).copy_(values)

    def recurrence(self, heads: DeltaHeads, weights: DeltaWeights) -> DeltaWeights:
        if heads not in self._delta_scratch:
            self._delta_scratch[heads] = delta_net.new_scratch(self.gpu, heads, self.limits)
        return DeltaWeights(*map(self.table, weights))

    def overwrite_matrix(self, matrix: Matrix, parts: Sequence[Weight], bias: Tensor | None = None) -> None:
        self._products.overwrite_matrix(matrix, parts, bias)

    def overwrite_gated_matrix(self, matrix: Matrix, gate: Weight, up: Weight) -> None:
        self._products.overwrite_gated_matrix(matrix, gate, up)

    def overwrite_experts(
        self, experts: Experts, mixture: Mixture, weights: Iterable[ExpertWeights], scales: Tensor | None = None
    ) -> None:
        self._products.overwrite_experts(experts, mixture, weights)
        if scales is not None:
            self.overwrite_table(experts.scales, scales)

    def overwrite_table(self, table: Tensor, values: Tensor) -> None:
        table.copy_(values)

    def overwrite_recurrence(self, recurrence: DeltaWeights, heads: DeltaHeads, weights: DeltaWeights) -> None:
        for table, values in zip(recurrence, weights, strict=True):
            self.overwrite_table(table, values)

    def drop_recordings(self) -> None:
        self.gpu.wait()  # a graph may still be running
        self._graphs.clear()

    def buffer(self, rows: Rows, width: int, *, float32: bool = False) -> Buffer:
        return storage.new_buffer(self.gpu, torch.float32 if float32 else self._dtype, self.limits, rows, width)

    def cache_budget(self, weight_bytes: int) -> int:
        """What is free, less room for the graphs, the compiled code and the scratch memory."""
        free, total = self.gpu.memory()
        return max(free - GIB - total // 50, 0)

    def cache(self, groups: Sequence[KVGroup], blocks: int) -> Cache:
        if tuple(groups) != self._groups:
            self.gpu.wait()  # a step in flight uses the graphs and the scratch memory that are dropped here
            shapes = dict.fromkeys(group.heads for group in groups)
            kind = ExactAttention if self.exact else Attention
            self._attention = {heads: kind(self.gpu, heads, self.limits) for heads in shapes}
            for attention in self._attention.values():
                if isinstance(attention, Attention):
                    invariance.prove_attention(self.gpu, self._dtype, attention, groups)
            self._groups = tuple(groups)
            self._transfer.add_groups(len(groups))
            self._graphs.clear()
        return storage.new_cache(self.gpu, self._kv_dtype, groups, blocks)

    def recurrent_states(self, slots: int, heads: DeltaHeads) -> delta_net.States:
        return delta_net.new_states(self.gpu, self._dtype, slots, heads, self.limits, exact=self.exact)

    def run(self, step: Step, forward: Forward) -> SamplerOutput:
        return self.submit(step, forward)()

    def submit(self, step: Step, forward: Forward) -> Callable[[], SamplerOutput]:
        """The host waits for the device here only to prove a kernel, to record graphs or to enlarge the upload."""
        limits, transfer = self.limits, self._transfer
        tokens, outputs = self._counts = len(step.tokens), len(step.outputs)
        if tokens > limits.tokens or outputs > limits.outputs:
            raise ValueError(f"A step of {tokens} tokens and {outputs} outputs is beyond {limits}.")
        # A pass that runs only once is not worth recording.
        if self.gpu.graphs and forward in self._has_run and forward not in self._graphs:
            self._record(forward)
        self._has_run.add(forward)
        bucket = _bucket(tokens, limits.tokens), _bucket(outputs, limits.outputs)
        divisions = [self._tiling(group.heads, bucket).division for group in self._groups]
        walks = plan_walks(step) if self._delta_scratch else NO_WALKS
        if transfer.upload(step, divisions or [Division(limits.tokens, 1, 0)], walks):
            self._graphs.clear()
        merging = transfer.has_merges or not self._may_skip_merges(bucket)
        if forward in self._graphs:
            self._graphs[forward][bucket, merging]()
        else:
            self._launch(forward, bucket, merging)
        return transfer.download(outputs)

    def _tiling(self, heads: Heads, bucket: Bucket) -> Tiling:
        attention = self._attention[heads]
        return attention.short if _decodes(bucket, self.limits) else attention.tall

    def _may_skip_merges(self, bucket: Bucket) -> bool:
        """That takes a second graph, which is worth it only for short steps."""
        merges = bool(self._groups) and not self.exact
        return merges and self.gpu.variants.skip_merges and _decodes(bucket, self.limits)

    def _launch(self, forward: Forward, bucket: Bucket, merging: bool = True) -> None:
        self._bucket, self._merging = bucket, merging
        forward()

    def _record(self, forward: Forward) -> None:
        """Record every bucket at once, so that no later step pauses to compile and misleads the scheduler's timing."""
        self._transfer.clear()
        keys = [(bucket, True) for bucket in buckets(self.limits)]
        keys += [(bucket, False) for bucket in buckets(self.limits) if self._may_skip_merges(bucket)]
        self._graphs[forward] = {key: self.gpu.capture(partial(self._launch, forward, *key)) for key in keys}

    def read(self, buffer: Buffer) -> Tensor:
        return buffer.values[: self._counts[buffer.rows], : buffer.width].to(torch.float32, copy=True)

    def write(self, buffer: Buffer, values: Tensor) -> None:
        buffer.values[: len(values), : buffer.width].copy_(values)

    def copy_slots(self, cache: Cache) -> None:
        kv.copy_slots(self.gpu, self._transfer.words, cache)

    def embed(self, matrix: Matrix, scale: float, out: Buffer) -> None:
        self._products.embed(self._transfer.words, self._bucket[Rows.TOKENS], matrix, scale, out)

    def add_norm(
        self,
        residual: Buffer,
        delta: Buffer | None,
        delta_weight: Tensor | None,
        weight: Tensor | None,
        eps: float,
        out: Buffer,
        scale: float = 1.0,
    ) -> None:
        if rows := self._bucket[out.rows]:
            count, weights = self._transfer.count(out.rows), (delta_weight, weight)
            rowwise.add_norm(self.gpu, count, rows, residual, delta, weights, eps, out, scale, exact=self.exact)

    def linear(self, x: Buffer, matrix: Matrix, out: Buffer) -> None:
        self._multiply(x, matrix, None, out)

    def gated(self, x: Buffer, matrix: Matrix, activation: Activation, out: Buffer) -> None:
        self._multiply(x, matrix, activation, out)

    def _multiply(self, x: Buffer, matrix: Matrix, activation: Activation | None, out: Buffer) -> None:
        self._products.multiply(self._transfer.count(out.rows), self._bucket[out.rows], x, matrix, activation, out)

    def mix_experts(self, x: Buffer, logits: Buffer, experts: Experts, shared: Buffer | None, out: Buffer) -> None:
        count, rows = self._transfer.count(out.rows), self._bucket[out.rows]
        self._products.mix_experts(count, rows, x, logits, experts, shared, out)

    def rotate_store(
        self,
        qkv: Buffer,
        cache: Cache,
        layer: int,
        rotary: Tensor | None,
        norms: tuple[Tensor, Tensor] | None,
        eps: float,
        options: QkvOptions = PLAIN_QKV,
    ) -> None:
        rows, pages = self._bucket[Rows.TOKENS], cache.layers[layer]
        words = self._transfer.group_words[pages.group]
        kv.rotate_store(self.gpu, words, rows, qkv, pages, rotary, norms, eps, options, exact=self.exact)

    def attend(
        self, qkv: Buffer, cache: Cache, layer: int, scale: float, window: int, out: Buffer, sinks: Tensor | None = None
    ) -> None:
        pages = cache.layers[layer]
        if [group.heads for group in self._groups[pages.group : pages.group + 1]] != [pages.heads]:
            raise ValueError(f"Steps are planned for the heads of the newest cache, which are not {pages.heads}.")
        words, rows = self._transfer.group_words[pages.group], self._bucket[Rows.TOKENS]
        attention, tiling = self._attention[pages.heads], self._tiling(pages.heads, self._bucket)
        if isinstance(attention, Attention):
            attention(words, rows, qkv, pages, scale, window, out, sinks, tiling, merging=self._merging)
        else:
            attention(words, rows, qkv, pages, scale, window, out, sinks, tiling)

    def apply_gate(self, gate: Buffer, function: GateFunction, x: Buffer) -> None:
        if rows := self._bucket[x.rows]:
            rowwise.apply_gate(self.gpu, self._transfer.count(x.rows), rows, gate, function, x)

    def delta_net(self, x: Buffer, recurrence: DeltaWeights, states: delta_net.States, eps: float, out: Buffer) -> None:
        rows, scratch = self._bucket[Rows.TOKENS], self._delta_scratch[states.heads]
        bucket = rows, min(rows, self.limits.sequences)
        delta_net.delta_net(self.gpu, self._transfer.words, bucket, x, recurrence, states, scratch, eps, out)

    def take(self, x: Buffer, out: Buffer) -> None:
        if rows := self._bucket[Rows.OUTPUTS]:
            rowwise.take(self.gpu, self._transfer.words, rows, x, out)

    def soft_cap(self, x: Buffer, cap: float) -> None:
        if rows := self._bucket[x.rows]:
            rowwise.soft_cap(self.gpu, self._transfer.count(x.rows), rows, x, cap)

    def sample(self, logits: Buffer) -> None:
        if rows := self._bucket[Rows.OUTPUTS]:
            sampler.sample(
                self.gpu, self._transfer.words, rows, logits, self._transfer.sampler_output, exact=self.exact
            )
