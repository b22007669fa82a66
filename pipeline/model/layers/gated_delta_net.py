"""The Gated DeltaNet mixer: a short convolution, and a recurrence over one matrix for each value head."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pipeline.model.layers.layer import RecurrentState, RunMixer
from pipeline.model.layers.parameters import Linear, Shapes, Vector
from reprise_kernels.interface import Buffer, DeltaWeights, Rows, States

if TYPE_CHECKING:
    from pipeline.model.loader import Loader


@dataclass(frozen=True)
class GatedDeltaNet:
    state: RecurrentState
    inputs: Linear  # in the order that `Kernels.delta_net` reads them
    convolution: str  # the name of its weight
    log_rates: Vector
    step_biases: Vector
    norm: Vector  # the weight of the RMSNorm on each value head
    output: Linear
    eps: float  # of that norm

    def shapes(self) -> Shapes:
        heads = self.state.heads
        shapes = self.inputs.shapes() | {self.convolution: (heads.channels, 1, heads.taps)}
        return shapes | self.log_rates.shapes() | self.step_biases.shapes() | self.norm.shapes() | self.output.shapes()

    def load(self, loader: Loader, cache_layer: int) -> RunMixer:
        kernels = loader.kernels
        matrix = loader.matrix(self.inputs)
        convolution = loader.tensor(self.convolution, self.shapes()[self.convolution])
        weights = DeltaWeights(
            convolution=convolution[:, 0].T,
            log_rates=loader.vector(self.log_rates),
            step_biases=loader.vector(self.step_biases),
            norm=loader.vector(self.norm),
        )
        recurrence = loader.recurrence(self.state.heads, weights)
        inputs = loader.buffer("delta inputs", Rows.TOKENS, self.inputs.outputs)

        def forward(x: Buffer, states: States, out: Buffer) -> None:
            kernels.linear(x, matrix, inputs)
            kernels.delta_net(inputs, recurrence, states, self.eps, out)

        return forward
