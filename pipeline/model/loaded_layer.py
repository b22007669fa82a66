"""A layer on a device, and the residual stream that runs through it. The decoder and a draft head share both."""

from __future__ import annotations

from typing import NamedTuple

from pipeline.model.layers.layer import Branch, Layer
from pipeline.model.loader import Loader
from reprise_kernels.interface import Buffer, Cache, Kernels, Rows, Table


class Update(NamedTuple):
    """What a part has left for the next norm to do first: residual = (residual + norm(delta)) * scale."""

    delta: Buffer | None = None
    norm: Table | None = None
    scale: float = 1.0


class Stream:
    """The residual stream of one set of rows, with the input and the output of the part that is running."""

    def __init__(self, kernels: Kernels, rows: Rows, width: int, eps: float) -> None:
        self.residual = kernels.buffer(rows, width, float32=True)
        self.normed, self.delta = kernels.buffer(rows, width), kernels.buffer(rows, width)
        self._kernels, self._eps = kernels, eps

    def add_norm(self, update: Update, weight: Table | None) -> None:
        """Update the residual, and write its norm to `normed`."""
        self._kernels.add_norm(self.residual, update.delta, update.norm, weight, self._eps, self.normed, update.scale)

    def copy(self, source: Buffer, out: Buffer) -> None:
        """Between any two buffers of the stream's rows and width."""
        self._kernels.add_norm(source, None, None, None, self._eps, out)


class _LoadedBranch:
    def __init__(self, branch: Branch, loader: Loader, rows: Rows) -> None:
        self.norm = branch.norm and loader.norm(branch.norm)
        self.feed_forward = branch.feed_forward.load(loader, rows)
        self.post_norm = branch.post_norm and loader.norm(branch.post_norm)


class LoadedLayer:
    """Its output projection and its branches run on `rows`."""

    def __init__(self, layer: Layer, loader: Loader, cache_layer: int, rows: Rows) -> None:
        self.rows, self._kernels = rows, loader.kernels
        self.mixer_norm = loader.norm(layer.mixer_norm)
        self.mixer = layer.mixer.load(loader, cache_layer)
        self.cache: Cache = None  # where its mixer keeps its state
        self.mixed = loader.buffer("mixed", Rows.TOKENS, layer.mixer.output.inputs)
        self.output_input = loader.buffer("mixed", rows, layer.mixer.output.inputs)  # `mixed`, or its sampled rows
        self._output = loader.matrix(layer.mixer.output)
        self._post_mixer_norm = layer.post_mixer_norm and loader.norm(layer.post_mixer_norm)
        self._branches = [_LoadedBranch(branch, loader, rows) for branch in layer.branches]
        self.scale = loader.vector(layer.scale).item() if layer.scale else 1.0

    def after_mixer(self, x: Stream) -> Update:
        """Run the output projection, on `output_input`, and the branches."""
        self._kernels.linear(self.output_input, self._output, x.delta)
        delta_norm = self._post_mixer_norm
        for branch in self._branches:
            x.add_norm(Update(x.delta, delta_norm), branch.norm)
            branch.feed_forward(x.normed, x.residual, x.delta)
            delta_norm = branch.post_norm
        return Update(x.delta, delta_norm, self.scale)
