"""The sparse feed-forward: a router sends each token through a few of many gated MLPs, and weighs their outputs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pipeline.model.layers.expert_tensors import ExpertTensors
from pipeline.model.layers.gated_mlp import GatedMLP
from pipeline.model.layers.layer import RunFeedForward
from pipeline.model.layers.parameters import Linear, RMSNorm, Shapes
from reprise_kernels.interface import Activation, Buffer, ClampedGate, Mixture, Rows

if TYPE_CHECKING:
    from pipeline.model.loader import Loader


@dataclass(frozen=True)
class SharedExpert:
    """An MLP that every token goes through. Its weight is the sigmoid of a product with one output."""

    mlp: GatedMLP
    gate: str


@dataclass(frozen=True)
class RoutedExperts:
    router: Linear  # with an output for each expert
    tensors: ExpertTensors
    width: int  # of one expert's inner activations
    top_k: int
    activation: Activation | ClampedGate
    normalise: bool = True  # the router's softmax is over the chosen experts, or else over all
    scales: str | None = None  # a tensor with a factor for each expert
    shared: SharedExpert | None = None

    @property
    def mixture(self) -> Mixture:
        return Mixture(self.router.outputs, self.top_k, self.router.inputs, self.width, self.activation, self.normalise)

    @property
    def _logits(self) -> Linear:
        """The router and the shared expert's gate, as one product."""
        return replace(self.router, parts=self.router.parts | {self.shared.gate: 1}) if self.shared else self.router

    def shapes(self) -> Shapes:
        shapes = self._logits.shapes() | self.tensors.shapes(self.mixture)
        if self.scales:
            shapes[self.scales] = (self.mixture.experts,)
        return shapes | self.shared.mlp.shapes() if self.shared else shapes

    def load(self, loader: Loader, rows: Rows, router_input: Buffer | None = None) -> RunFeedForward:
        """The router reads what the experts do, unless it is given an input of its own."""
        kernels, mixture = loader.kernels, self.mixture
        router = loader.matrix(self._logits)
        logits = loader.buffer("router", rows, self._logits.outputs, float32=True)
        scales = loader.tensor(self.scales, (mixture.experts,)) if self.scales else None
        experts = loader.experts(mixture, self.tensors.read(loader, mixture), scales)
        shared_mlp = self.shared.mlp.load(loader, rows) if self.shared else None
        shared = loader.buffer("shared expert", rows, mixture.width) if self.shared else None

        def forward(x: Buffer, residual: Buffer, out: Buffer) -> None:
            kernels.linear(x if router_input is None else router_input, router, logits)
            if shared_mlp:
                shared_mlp(x, residual, shared)
            kernels.mix_experts(x, logits, experts, shared, out)

        return forward


@dataclass(frozen=True)
class ExpertsBesideMLP:
    """Gemma 4's: post_mlp_norm(mlp(x)) + post_experts_norm(experts(experts_norm(residual))).

    The router has its own norm of the residual, whose weight is `router_scale` over the root of the model's width.
    """

    mlp: GatedMLP
    experts: RoutedExperts
    router_scale: str
    experts_norm: RMSNorm
    post_mlp_norm: RMSNorm
    post_experts_norm: RMSNorm
    eps: float

    @property
    def width(self) -> int:
        return self.mlp.width

    def shapes(self) -> Shapes:
        shapes = self.mlp.shapes() | self.experts.shapes() | {self.router_scale: (self.experts.mixture.width,)}
        return shapes | self.experts_norm.shapes() | self.post_mlp_norm.shapes() | self.post_experts_norm.shapes()

    def load(self, loader: Loader, rows: Rows) -> RunFeedForward:
        kernels, width, eps = loader.kernels, self.experts.mixture.width, self.eps
        router_norm = loader.table(loader.tensor(self.router_scale, (width,)) * width**-0.5)
        experts_norm = loader.norm(self.experts_norm)
        post_mlp_norm, post_experts_norm = loader.norm(self.post_mlp_norm), loader.norm(self.post_experts_norm)
        router_input = loader.buffer("router input", rows, width)
        experts_input = loader.buffer("experts input", rows, width)
        branch, dense = loader.buffer("branch", rows, width), loader.buffer("dense branch", rows, width)
        mlp, experts = self.mlp.load(loader, rows), self.experts.load(loader, rows, router_input)

        def forward(x: Buffer, residual: Buffer, out: Buffer) -> None:
            mlp(x, residual, branch)
            kernels.add_norm(branch, None, None, post_mlp_norm, eps, dense)
            kernels.add_norm(residual, None, None, router_norm, eps, router_input)
            kernels.add_norm(residual, None, None, experts_norm, eps, experts_input)
            experts(experts_input, residual, branch)
            kernels.add_norm(dense, branch, post_experts_norm, None, eps, out)

        return forward
