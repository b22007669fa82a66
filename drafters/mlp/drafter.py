"""Drafts a tree from the target's last hidden state, by a beam search through the speculator's stages."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drafters.calls import as_limits
from drafters.mlp.network import Speculator
from drafters.protocol import Drafter, Drafts, Ints

BEAM = 4  # tokens kept at each depth


class MlpDrafter(Drafter):
    wants_hidden = True

    def __init__(self, folder: Path, max_sequences: int, device: str) -> None:
        self._device = torch.device(device)
        self._network = Speculator(folder, self._device)
        self._hidden = torch.zeros(
            max_sequences, self._network.config.hidden_size, dtype=self._network.dtype, device=device
        )
        self._last = np.full(max_sequences, -1)

    def start(self, seq_id: int, prompt: Ints, seed: int, params: Any) -> None:
        self._last[seq_id] = -1

    @torch.no_grad()
    def extend(self, seq_ids: Ints, starts: Ints, tokens: Ints, hidden: Tensor | None) -> None:
        shape = (len(seq_ids), self._hidden.shape[1])
        if hidden is None or hidden.shape != shape:
            raise ValueError(f"The speculator needs hidden states of shape {shape}.")
        self._hidden[self._on_device(seq_ids)] = hidden.to(self._hidden)
        self._last[seq_ids] = tokens[starts[1:] - 1]

    def finish(self, seq_id: int) -> None:
        self._last[seq_id] = -1

    @torch.no_grad()
    def propose(self, seq_ids: Ints, limits: Ints, min_prob: float) -> Drafts:
        limits, width = as_limits(limits, len(seq_ids), min_prob)
        last = self._last[seq_ids]
        if (last < 0).any():
            raise ValueError(f"Sequence {seq_ids[last.argmin()]} has no output token to draft from.")
        drafts, rows = Drafts.empty(len(seq_ids), width), np.flatnonzero(limits)
        if not len(rows):
            return drafts
        tokens, parents, probs = self._search(seq_ids[rows], last[rows], width, min_prob)
        # A child is never likelier than its parent and was found after it, so a stable sort keeps it behind.
        order = np.argsort(-probs, axis=1, kind="stable")
        # Each node's index after the sort. The extra last column maps the parent -1 to itself.
        new_indices = np.pad(np.argsort(order, axis=1), ((0, 0), (0, 1)), constant_values=-1)
        best, kept = order[:, :width], slice(min(width, order.shape[1]))
        drafts.tokens[rows, kept] = np.take_along_axis(tokens, best, 1)
        drafts.parents[rows, kept] = np.take_along_axis(new_indices, np.take_along_axis(parents, best, 1), 1)
        drafts.probs[rows, kept] = np.take_along_axis(probs, best, 1)
        drafts.counts[rows] = np.minimum(limits[rows], ((probs >= min_prob) & (probs > 0)).sum(axis=1))
        return drafts

    def _search(self, seq_ids: Ints, last: Ints, width: int, min_prob: float) -> list[np.ndarray]:
        """The tokens, parents and probabilities of the beams, depth after depth."""
        network, beam = self._network, min(BEAM, width, self._network.config.vocabulary)
        states = network.first_state(self._hidden[self._on_device(seq_ids)])[:, None]
        tokens = self._on_device(last)[:, None]
        probs, found = torch.ones(len(seq_ids), 1, device=self._device), []
        for depth, stage in enumerate(network.stages[:width]):
            states, logits = network.advance(stage, states, tokens)
            shares, children = logits.softmax(-1).topk(beam)
            probs, best = (probs[..., None] * shares.nan_to_num(0.0)).flatten(1).topk(beam)
            tokens, parents = children.flatten(1).gather(1, best), best // beam
            found.append((tokens, parents + (depth - 1) * beam if depth else parents - 1, probs))
            states = states.take_along_dim(parents[..., None], 1)
            if min_prob and probs.max() <= min_prob:
                break
        return [torch.cat(parts, 1).cpu().numpy() for parts in zip(*found, strict=True)]

    def _on_device(self, values: Ints) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)
