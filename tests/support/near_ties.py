"""Where transformers' routers nearly chose another expert. From there on, rounding alone may part two engines."""

import torch
from torch.overrides import TorchFunctionMode

NEAR = 1e-3  # between logits: what a 16-bit KV cache can move them by


class RouterMargins(TorchFunctionMode):
    """Within it, each `topk` over [tokens, experts] notes by how much the last choice beat the next logit."""

    def __init__(self):
        super().__init__()
        self.margins = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in (torch.topk, torch.Tensor.topk) and (k := result.values.shape[-1]) < args[0].shape[-1]:
            ranked = args[0].flatten(0, -2).sort(descending=True).values
            if (ranked >= 0).all() and torch.allclose(ranked.sum(1), torch.tensor(1.0)):  # after a softmax
                ranked = ranked.log()
            self.margins.append(ranked[:, k - 1] - ranked[:, k])
        return result

    def first_tie(self, near=NEAR):
        """The first token with a near tie in any layer, or None."""
        tied = [int(token) for margins in self.margins for token in (margins < near).nonzero()]
        return min(tied, default=None)
