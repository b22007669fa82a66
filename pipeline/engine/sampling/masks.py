"""Masks of allowed tokens, one bit for each, and the walk that finds one for each token of a draft."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np

from pipeline.errors import RowError


def allows(mask: np.ndarray | None, token: int) -> bool:
    word, bit = divmod(token, 32)
    return mask is None or bool((mask[word] >> bit) & 1)


def with_tokens(mask: np.ndarray, tokens: Iterable[int]) -> np.ndarray:
    bits = mask.view(np.uint32).copy()
    for token in tokens:
        bits[token // 32] |= np.uint32(1 << token % 32)
    return bits.view(np.int32)


def without_tokens(mask: np.ndarray, tokens: Iterable[int]) -> np.ndarray:
    return ~with_tokens(~mask, tokens)


class MaskCursor(ABC):
    """Says which tokens may follow any output of one sequence, drafted or real.

    A mask depends on the tokens before it alone, so a drafted token meets the mask that plain decoding would.
    """

    def __init__(self, end_tokens: np.ndarray) -> None:
        self._end_tokens: list[int] = end_tokens.tolist()

    @abstractmethod
    def seek(self, output: list[int]) -> None:
        """Move to the end of the real output."""

    @abstractmethod
    def mask(self, output: list[int]) -> np.ndarray | None:
        """`output` is the one that was sought last, and any drafted tokens. None allows every token."""

    @abstractmethod
    def forced(self, output: list[int]) -> list[int]:
        """The tokens that must follow."""

    def draft_masks(
        self, output: list[int], draft: np.ndarray, parents: np.ndarray
    ) -> tuple[dict[int, np.ndarray], list[int]]:
        """The mask after each drafted token that needs one, by node, and the nodes that are forbidden.

        Node -1 is the output's last token. If its mask fails, this raises RowError.
        """
        self.seek(output)
        outputs, masks, forbidden = {-1: output}, {-1: self.mask(output)}, []
        for node, (token, parent) in enumerate(zip(draft.tolist(), parents.tolist(), strict=False)):
            if parent not in masks or not allows(masks[parent], token):
                forbidden.append(node)
            elif token not in self._end_tokens:
                outputs[node] = [*outputs[parent], token]
                try:
                    masks[node] = self.mask(outputs[node])
                except RowError:  # if it is the right token, the failure comes again once it is the output's last
                    forbidden.append(node)
        return {node: mask for node, mask in masks.items() if mask is not None}, forbidden
