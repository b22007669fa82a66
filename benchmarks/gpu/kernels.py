"""Each kernel beside torch's own, on the model's shapes: its time, its error, and whether its rows are invariant."""

from __future__ import annotations

import copy
import statistics
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu.shapes import Scale
from benchmarks.gpu.timing import Call, print_target, seconds_per_call
from pipeline.model.architecture import Architecture, read_architecture
from reprise_kernels.gpu.backend import GpuKernels
from reprise_kernels.gpu.device import Gpu
from reprise_kernels.gpu.storage import BLOCK_SIZE, Buffer
from reprise_kernels.interface import KVGroup, Limits, Rows, Step
from reprise_kernels.steps import Piece, plain_step

TOLERANCE = 0.03  # of the largest value, between two bfloat16 results


def _gated(x: Tensor, weight: Tensor) -> Tensor:
    gate, up = functional.linear(x, weight).chunk(2, 1)
    return functional.silu(gate) * up


class KernelBench:
    def __init__(self, gpu: Gpu, model: Architecture, scale: Scale) -> None:
        self._gpu, self._model, self._scale = copy.copy(gpu), model, scale
        self._gpu.graphs = False
        tokens = max(*scale.matmul_rows, *scale.batches, *(count * new for count, _, new in scale.attention))
        context = max(cached + new for _, cached, new in scale.attention)
        sequences = max(*scale.batches, *(count for count, _, _ in scale.attention))
        self._kernels = GpuKernels(self._gpu, "bfloat16", Limits(tokens, sequences, sequences, context))
        self.failures: list[str] = []
        self.matmul_shares: list[float] = []  # torch's time over ours

    def run(self) -> None:
        print("| Kernel | Shape | Ours, µs | torch, µs | Speed against torch |\n|---|---|--:|--:|--:|")
        model, heads = self._model, self._model.heads
        self._matmul("qkv", (heads.query + 2 * heads.kv) * heads.size, model.width, self._scale.matmul_rows)
        self._matmul("output", model.width, heads.query * heads.size, self._scale.matmul_rows)
        self._matmul("gate and up", 2 * model.mlp_width, model.width, self._scale.matmul_rows)
        self._matmul("down", model.width, model.mlp_width, self._scale.matmul_rows)
        self._matmul("head", model.vocabulary, model.width, self._scale.batches)
        for shape in self._scale.attention:
            self._attention(*shape)
        for rows in self._scale.batches:
            self._norm(rows)
            self._sampler(rows)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self._gpu.device)

    def _filled(self, rows: Rows, values: Tensor, *, float32: bool = False) -> Buffer:
        buffer = self._kernels.buffer(rows, values.shape[1], float32=float32)
        self._kernels.write(buffer, values)
        return buffer

    def _copies(self, size: int) -> int:
        return min(self._scale.uncached_bytes // size + 1, 32)

    def _row(
        self, name: str, shape: str, step: Step, ours: Sequence[Call], theirs: Sequence[Call]
    ) -> tuple[float, float]:
        self._kernels.run(step, ours[0])  # leaves the step on the device for the recording
        own, peer = (seconds_per_call(self._gpu, calls, self._scale.repeats) for calls in (ours, theirs))
        print(f"| {name} | {shape} | {own * 1e6:,.1f} | {peer * 1e6:,.1f} | {peer / own:.0%} |", flush=True)
        return own, peer

    def _expect_close(self, what: str, found: Tensor, expected: Tensor) -> None:
        if not (found - expected).abs().max() <= TOLERANCE * expected.abs().max():
            self.failures.append(f"{what} is far from torch's")

    def _matmul(self, name: str, outputs: int, inputs: int, row_counts: Sequence[int]) -> None:
        kernels, gated = self._kernels, name == "gate and up"
        kind, x = Rows.OUTPUTS if name == "head" else Rows.TOKENS, self._random(max(row_counts), inputs)
        source = self._filled(kind, x)
        out = kernels.buffer(kind, outputs // (1 + gated), float32=name == "head")
        weights = [self._random(outputs, inputs) * inputs**-0.5]
        weights += [weights[0].clone() for _ in range(self._copies(2 * outputs * inputs) - 1)]
        ours = [
            partial(kernels.gated, source, kernels.gated_matrix(*weight.chunk(2)), "silu", out)
            if gated
            else partial(kernels.linear, source, kernels.matrix([weight]), out)
            for weight in weights
        ]
        earlier = None
        for rows in row_counts:
            step = plain_step([Piece([0] * rows, range(rows))], None if kind == Rows.OUTPUTS else [])
            theirs = [partial(_gated if gated else functional.linear, x[:rows], weight) for weight in weights]
            own, peer = self._row(name, f"{rows} x {inputs} x {outputs}", step, ours, theirs)
            self.matmul_shares.append(peer / own)
            found = kernels.read(out)
            self._expect_close(f"{name} at {rows} rows", found, theirs[0]())
            if earlier is not None and not torch.equal(found[: len(earlier)], earlier):
                self.failures.append(f"{name} gives a row other bits at {rows} rows than at {len(earlier)}")
            earlier = found

    def _attention(self, sequences: int, cached: int, new: int) -> None:
        """torch reads contiguous keys of one length, which is easier than our paged ones."""
        kernels, heads, length = self._kernels, self._model.heads, cached + new
        blocks, rows = -(-length // BLOCK_SIZE), sequences * new
        layers = self._copies(sequences * length * heads.kv * heads.size * 4)
        cache = kernels.cache([KVGroup(layers, heads)], sequences * blocks)
        values = self._random(rows, (heads.query + 2 * heads.kv) * heads.size)
        qkv, out = self._filled(Rows.TOKENS, values), kernels.buffer(Rows.TOKENS, heads.query * heads.size)
        paged = cache.planes.normal_().view(layers, 2, heads.kv, sequences, -1, heads.size)
        plain = paged[..., :length, :].transpose(2, 3).contiguous()
        queries = values.view(sequences, new, -1, heads.size)[:, :, : heads.query].transpose(1, 2)
        pieces = [Piece([0] * new, range(s * blocks, (s + 1) * blocks), cached) for s in range(sequences)]
        step = plain_step(pieces, range(new - 1, rows, new))  # the outputs mark a decoding step as one
        ours = [partial(kernels.attend, qkv, cache, layer, heads.size**-0.5, 0, out) for layer in range(layers)]
        attend = partial(functional.scaled_dot_product_attention, is_causal=new > 1, enable_gqa=True)
        theirs = [partial(attend, queries, *layer) for layer in plain]
        shape = f"{sequences} x ({cached} + {new})"
        self._row("attention", shape, step, ours, theirs)
        last_layer = theirs[-1]().transpose(1, 2).reshape(rows, -1)
        self._expect_close(f"attention of {shape}", kernels.read(out), last_layer)

        angles = self._random(length, 2, heads.size // 2)
        store = partial(kernels.rotate_store, qkv, cache, 0, kernels.table(angles), None, 1e-5)
        cos, sin = angles[cached:].unbind(1)

        def rotate() -> None:
            split = values.view(sequences, new, -1, heads.size).transpose(1, 2)
            low, high = split[:, : -heads.kv].chunk(2, -1)
            rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
            plain[0, 0, :, :, cached:], plain[0, 1, :, :, cached:] = rotated[:, heads.query :], split[:, -heads.kv :]

        self._row("rotary and KV write", shape, step, [store], [rotate])

    def _norm(self, rows: int) -> None:
        kernels, width = self._kernels, self._model.width
        x, weight = self._random(rows, width), self._random(width)
        residual, delta, out = (self._filled(Rows.TOKENS, x, float32=wide) for wide in (True, False, False))
        ours = partial(kernels.add_norm, residual, delta, None, kernels.table(weight), 1e-5, out)
        step = plain_step([Piece([0] * rows, range(rows))], [])
        self._row(
            "residual and norm", f"{rows} x {width}", step, [ours], [lambda: torch.rms_norm(x + x, [width], weight)]
        )

    def _sampler(self, rows: int) -> None:
        x = self._random(rows, self._model.vocabulary).float() * 3
        ours = [partial(self._kernels.sample, self._filled(Rows.OUTPUTS, x, float32=True))]

        def race(logits: Tensor) -> Tensor:
            return (logits.softmax(1) / torch.empty_like(logits).exponential_()).argmax(1)

        def nucleus(ranked: Tensor) -> Tensor:
            mass = ranked.softmax(1)
            return race(ranked.masked_fill(mass.cumsum(1) - mass >= 0.9, -torch.inf))

        cases: dict[str, tuple[dict[str, float], Call]] = {
            "greedy": ({}, lambda: x.argmax(1)),
            "temperature": ({"temperature": 1}, lambda: race(x)),
            "top_p": ({"temperature": 1, "top_p": 0.9}, lambda: nucleus(x.sort(descending=True).values)),
            "top_k and top_p": ({"temperature": 1, "top_k": 50, "top_p": 0.9}, lambda: nucleus(x.topk(50).values)),
        }
        for name, (sampling, theirs) in cases.items():
            step = plain_step([Piece([0] * rows, range(rows))], None, (), 1, seeds=range(rows), **sampling)
            self._row(f"sampler, {name}", f"{rows} x {x.shape[1]}", step, ours, [theirs])


def measure_kernels(gpu: Gpu, scale: Scale) -> list[str]:
    bench = KernelBench(gpu, read_architecture(scale.config), scale)
    bench.run()
    print()
    print_target("Matmul against cuBLAS, geometric mean", statistics.geometric_mean(bench.matmul_shares), 0.9, ".0%")
    return bench.failures
