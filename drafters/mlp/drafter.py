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

    def __init__(self, folder: Path, slots: int, device: str) -> None:
        self._device = torch.device(device)
        self._network = Speculator(folder, self._device)
        self._hidden = torch.zeros(slots, self._network.config.hidden_size, dtype=self._network.dtype, device=device)
        self._last = np.full(slots, -1)

    def start(self, slot: int, prompt: Ints, seed: int, settings: Any) -> None:
        self._last[slot] = -1

    @torch.no_grad()
    def extend(self, slots: Ints, starts: Ints, tokens: Ints, hidden: Tensor | None) -> None:
        shape = (len(slots), self._hidden.shape[1])
        if hidden is None or hidden.shape != shape:
            raise ValueError(f"The speculator needs hidden states of shape {shape}.")
        self._hidden[self._on_device(slots)] = hidden.to(self._hidden)
        self._last[slots] = tokens[starts[1:] - 1]

    def finish(self, slot: int) -> None:
        self._last[slot] = -1

    @torch.no_grad()
    def propose(self, slots: Ints, limits: Ints, floor: float) -> Drafts:
        limits, width = as_limits(limits, len(slots), floor)
        last = self._last[slots]
        if (last < 0).any():
            raise ValueError(f"Slot {slots[last.argmin()]} has no output token to draft from.")
        drafts, rows = Drafts.empty(len(slots), width), np.flatnonzero(limits)
        if not len(rows):
            return drafts
        tokens, parents, chances = self._search(slots[rows], last[rows], width, floor)
        # A child is never likelier than its parent and was found after it, so a stable sort keeps it behind.
        order = np.argsort(-chances, axis=1, kind="stable")
        places = np.pad(np.argsort(order, axis=1), ((0, 0), (0, 1)), constant_values=-1)
        best, kept = order[:, :width], slice(min(width, order.shape[1]))
        drafts.tokens[rows, kept] = np.take_along_axis(tokens, best, 1)
        drafts.parents[rows, kept] = np.take_along_axis(places, np.take_along_axis(parents, best, 1), 1)
        drafts.chances[rows, kept] = np.take_along_axis(chances, best, 1)
        drafts.counts[rows] = np.minimum(limits[rows], ((chances >= floor) & (chances > 0)).sum(axis=1))
        return drafts

    def _search(self, slots: Ints, last: Ints, width: int, floor: float) -> list[np.ndarray]:
        """The tokens, parents and chances of the beams, depth after depth."""
        network, beam = self._network, min(BEAM, width, self._network.config.vocabulary)
        states = network.first_state(self._hidden[self._on_device(slots)])[:, None]
        tokens = self._on_device(last)[:, None]
        chances, found = torch.ones(len(slots), 1, device=self._device), []
        for depth, stage in enumerate(network.stages[:width]):
            states, logits = network.advance(stage, states, tokens)
            shares, children = logits.softmax(-1).topk(beam)
            chances, sampler_output = (chances[..., None] * shares.nan_to_num(0.0)).flatten(1).topk(beam)
            tokens, parents = children.flatten(1).gather(1, sampler_output), sampler_output // beam
            found.append((tokens, parents + (depth - 1) * beam if depth else parents - 1, chances))
            states = states.take_along_dim(parents[..., None], 1)
            if floor and chances.max() <= floor:
                break
        return [torch.cat(parts, 1).cpu().numpy() for parts in zip(*found, strict=True)]

    def _on_device(self, values: Ints) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)
