"""The kernel interface on a CPU. A forward pass is recorded once, and then replayed by the thread team."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil
import torch
from numba.core.registry import cpu_target
from torch import Tensor

from reprise_kernels.cpu import attention, attention_task, kv, rowwise, sampler
from reprise_kernels.cpu.matrices import Packer, Run, record_product
from reprise_kernels.cpu.plan import plan_step
from reprise_kernels.cpu.program import ALL, Count, Program, Team
from reprise_kernels.cpu.simd import LANES
from reprise_kernels.cpu.storage import Activations, Cache, new_activations, new_cache, table
from reprise_kernels.interface import (
    EXACT,
    MAX_ALTERNATIVES,
    PLAIN_QKV,
    Activation,
    DeltaHeads,
    DeltaWeights,
    ExpertWeights,
    GateFunction,
    KVGroup,
    Limits,
    Mixture,
    QkvOptions,
    Recurrence,
    Rows,
    SamplerOutput,
    States,
    Step,
)
from reprise_kernels.quantized import Weight
from reprise_kernels.system import usable_memory
from reprise_kernels.walks import NO_WALKS, plan_walks

if TYPE_CHECKING:
    from reprise_kernels.cpu.experts import Experts, Workspace

_GRAIN = 3  # rows in a task of the light kernels
_SMALL_CACHE_BYTES = 3 << 29


def _delta_net() -> ModuleType:
    """Importing it compiles it, so only a model that needs it does."""
    return importlib.import_module("reprise_kernels.cpu.delta_net")


class CpuKernels:
    block_size = kv.BLOCK

    def __init__(self, limits: Limits, threads: int, *, exact: bool = False) -> None:
        self.numerics = EXACT if exact else "cpu-1"
        processor = cpu_target.target_context.codegen().magic_tuple()[1]
        self.name = f"numba kernels for {processor}, {threads} thread{'s' * (threads > 1)}"
        self.limits = limits
        self._threads, self._team = threads, Team(threads)
        self._packer = Packer(exact=exact)
        self._workspaces: dict[Mixture, Workspace] = {}
        self._programs: dict[Callable[[], None], Program] = {}
        self._recording = Program()
        self._recurrent = False
        self._counts = np.zeros(len(Count), np.int64)
        self._chunks = np.zeros((limits.tokens, 3), np.int32)
        one, several = (limits.outputs,), (limits.outputs, MAX_ALTERNATIVES)
        self._sampler_output = SamplerOutput(
            np.zeros(one, "i4"), np.zeros(one, "f4"), np.zeros(several, "i4"), np.zeros(several, "f4")
        )

    def matrix(self, parts: Sequence[Weight], bias: Tensor | None = None) -> list[Run]:
        return self._packer.matrix(parts, bias)

    def gated_matrix(self, gate: Weight, up: Weight) -> list[Run]:
        return self._packer.gated_matrix(gate, up)

    def experts(self, mixture: Mixture, weights: Iterable[ExpertWeights], scales: Tensor | None = None) -> Experts:
        from reprise_kernels.cpu import experts  # importing it compiles kernels, which a dense model has no use for

        if mixture not in self._workspaces:
            self._workspaces[mixture] = experts.new_workspace(mixture, self.limits.tokens)
        gate_up, down = experts.pack_experts(self._packer, mixture, weights)
        factors = self.table(torch.ones(mixture.experts) if scales is None else scales)
        return experts.Experts(mixture, gate_up, down, factors, self._workspaces[mixture])

    def table(self, values: Tensor) -> np.ndarray:
        return table(values.numpy())

    def recurrence(self, heads: DeltaHeads, weights: DeltaWeights) -> Recurrence:
        self._recurrent = True
        return _delta_net().pack_weights(heads, weights)

    def overwrite_matrix(self, matrix: list[Run], parts: Sequence[Weight], bias: Tensor | None = None) -> None:
        self._packer.overwrite_matrix(matrix, parts, bias)

    def overwrite_gated_matrix(self, matrix: list[Run], gate: Weight, up: Weight) -> None:
        (run,) = matrix
        self._packer.fill_gated(run.packed, gate, up)

    def overwrite_experts(
        self, experts: Experts, mixture: Mixture, weights: Iterable[ExpertWeights], scales: Tensor | None = None
    ) -> None:
        from reprise_kernels.cpu.experts import fill_experts

        fill_experts(self._packer, mixture, experts.gate_up, experts.down, weights)
        if scales is not None:
            self.overwrite_table(experts.scales, scales)

    def overwrite_table(self, table: np.ndarray, values: Tensor) -> None:
        table[:] = values.numpy()

    def overwrite_recurrence(self, recurrence: Recurrence, heads: DeltaHeads, weights: DeltaWeights) -> None:
        for old, new in zip(recurrence, self.recurrence(heads, weights), strict=True):
            old[:] = new

    def drop_recordings(self) -> None:
        self._programs.clear()

    def buffer(self, rows: Rows, width: int, *, float32: bool = False) -> Activations:
        return new_activations(self.limits[rows], rows, width)

    def cache_budget(self, weight_bytes: int) -> int:
        """Half of what is free, but no more than a laptop can spare for a model of this size."""
        free = usable_memory(psutil.virtual_memory().available)
        return min(free // 2, max(_SMALL_CACHE_BYTES, 2 * weight_bytes)) if weight_bytes else free

    def cache(self, groups: Sequence[KVGroup], blocks: int) -> Cache:
        return new_cache(groups, blocks)

    def recurrent_states(self, slots: int, heads: DeltaHeads) -> States:
        return _delta_net().new_states(slots, heads, self.limits)

    def submit(self, step: Step, forward: Callable[[], None]) -> Callable[[], SamplerOutput]:
        """The host's cores are the device, so a step runs when it is waited for."""
        return partial(self.run, step, forward)

    def run(self, step: Step, forward: Callable[[], None]) -> SamplerOutput:
        if len(step.tokens) > self.limits.tokens or len(step.outputs) > self.limits.outputs:
            raise ValueError(f"{len(step.tokens)} tokens and {len(step.outputs)} outputs are beyond {self.limits}")
        if forward not in self._programs:
            self._recording = Program()
            forward()
            self._programs[forward] = self._recording
        step, drawn = step._replace(blocks=np.ascontiguousarray(step.blocks)), len(step.outputs)
        slot_mapping, chunks = plan_step(step.starts, step.cached, step.blocks, self._threads, self._chunks)
        walks = plan_walks(step) if self._recurrent else NO_WALKS
        self._counts[:] = len(step.tokens), drawn, chunks, len(step.copies), walks.replays, walks.sequences
        # In the order of a View's fields. A step's last fields are `sampling` and `states`.
        given = [np.ascontiguousarray(array) for array in (walks.starts, walks.visits, *step[:-2], *step.sampling)]
        arrays: tuple[Any, ...] = (self._counts, self._chunks, slot_mapping, *given, *self._sampler_output)
        self._team.run(self._programs[forward], arrays, step.blocks.shape[2])
        return SamplerOutput._make([array[:drawn] for array in self._sampler_output])

    def read(self, buffer: Activations) -> Tensor:
        return torch.from_numpy(buffer.data[: self._counts[buffer.rows], : buffer.width].copy())

    def write(self, buffer: Activations, values: Tensor) -> None:
        buffer.data[: len(values), : buffer.width] = values.numpy()

    def copy_slots(self, cache: Cache) -> None:
        arguments = kv.Copy(cache.memory, cache.groups, cache.planes)
        self._recording.add(kv.copy_slots, arguments, Count.COPIES, ALL, across=cache.planes)

    def embed(self, matrix: list[Run], scale: float, out: Activations) -> None:
        (run,) = matrix
        run.packed.record_embed(self._recording, scale, out)

    def add_norm(
        self,
        residual: Activations,
        delta: Activations | None,
        delta_weight: np.ndarray | None,
        weight: np.ndarray | None,
        eps: float,
        out: Activations,
        scale: float = 1.0,
    ) -> None:
        arguments = rowwise.Norm(
            residual=residual.data,
            adds=delta is not None,
            delta=0 if delta is None else delta.data,
            norms_delta=delta_weight is not None,
            delta_weight=0 if delta_weight is None else delta_weight,
            scale=float(scale),
            norms_out=weight is not None,
            weight=0 if weight is None else weight,
            eps=float(eps),
            width=out.width,
            stride=out.stride,
            rows=out.rows,
            grain=_GRAIN,
            out=out.data,
        )
        self._recording.add(rowwise.add_norm, arguments, out.rows, _GRAIN, scratch=out.stride)

    def linear(self, x: Activations, matrix: list[Run], out: Activations) -> None:
        record_product(self._recording, x, matrix, None, out)

    def gated(self, x: Activations, matrix: list[Run], activation: Activation, out: Activations) -> None:
        record_product(self._recording, x, matrix, activation, out)

    def mix_experts(
        self, x: Activations, logits: Activations, experts: Experts, shared: Activations | None, out: Activations
    ) -> None:
        experts.record(self._recording, self._threads, x, logits, shared, out)

    def rotate_store(
        self,
        qkv: Activations,
        cache: Cache,
        layer: int,
        rotary: np.ndarray | None,
        norms: tuple[np.ndarray, np.ndarray] | None,
        eps: float,
        options: QkvOptions = PLAIN_QKV,
    ) -> None:
        pages = cache.layers[layer]
        heads, pairs = pages.heads, 0 if rotary is None else rotary.shape[2]
        arguments = kv.Store(
            qkv=qkv.data,
            stride=qkv.stride,
            layer=pages.data,
            block_stride=pages.block_stride,
            kv_group=pages.group,
            query_heads=heads.query,
            kv_heads=0 if options.parts == "q" else heads.kv,
            to_value=heads.kv * heads.size if options.parts == "qkv" else 0,
            size=heads.size,
            padded=pages.padded,
            rotary=0 if rotary is None else rotary,
            pairs=pairs,
            to_partner=heads.size // 2 if options.pairs_halves else pairs,
            norms=norms is not None,
            query_weight=0 if norms is None else norms[0],
            key_weight=0 if norms is None else norms[1],
            norms_values=options.norms_values,
            scales_queries=options.query_scales is not None,
            query_scales=0 if options.query_scales is None else options.query_scales,
            eps=float(eps),
            infinite_is_nan=self.numerics == EXACT,
            grain=_GRAIN,
        )
        self._recording.add(kv.rotate_store, arguments, Count.TOKENS, _GRAIN, scratch=LANES)

    def attend(
        self,
        qkv: Activations,
        cache: Cache,
        layer: int,
        scale: float,
        window: int,
        out: Activations,
        sinks: np.ndarray | None = None,
    ) -> None:
        pages, limits = cache.layers[layer], self.limits
        heads = pages.heads
        arguments = attention_task.Attention(
            qkv=qkv.data,
            stride=qkv.stride,
            layer=pages.data,
            block_stride=pages.block_stride,
            kv_group=pages.group,
            kv_groups=len(cache.groups),
            group=heads.query // heads.kv,
            kv_heads=heads.kv,
            size=heads.size,
            padded=pages.padded,
            scale=float(scale),
            window=window or ALL,
            has_sinks=sinks is not None,
            sinks=0 if sinks is None else sinks,
            out=out.data,
            out_stride=out.stride,
        )
        # A tree's KV indices can pass the context's end, though its positions cannot.
        kv_indices = limits.context + limits.tokens
        scratch = attention_task.scratch_floats(arguments.group, pages.padded, kv_indices, limits.tokens)
        self._recording.add(attention.attend, arguments, Count.CHUNKS, 1, heads.kv, scratch)

    def apply_gate(self, gate: Activations, function: GateFunction, x: Activations) -> None:
        from reprise_kernels.cpu.gating import FUNCTIONS, Gate, apply_gate  # importing it compiles it

        arguments = Gate(gate.data, FUNCTIONS.index(function), x.data, x.width, x.stride, x.rows, _GRAIN)
        self._recording.add(apply_gate, arguments, x.rows, _GRAIN)

    def delta_net(self, x: Activations, recurrence: Recurrence, states: States, eps: float, out: Activations) -> None:
        _delta_net().record(self._recording, x, recurrence, states, eps, out)

    def take(self, x: Activations, out: Activations) -> None:
        self._recording.add(rowwise.take, rowwise.Take(x.data, x.stride, _GRAIN, out.data), Count.OUTPUTS, _GRAIN)

    def soft_cap(self, x: Activations, cap: float) -> None:
        from reprise_kernels.cpu.soft_cap import Cap, soft_cap

        self._recording.add(soft_cap, Cap(x.data, x.stride, x.width, float(cap)), x.rows, 1)

    def sample(self, logits: Activations) -> None:
        arguments = sampler.Sample(logits.data, logits.stride, logits.width)
        self._recording.add(sampler.sample, arguments, Count.OUTPUTS, 1, scratch=sampler.scratch_floats(logits.width))
