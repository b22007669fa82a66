"""The pool of KV blocks: who holds them, and which of the idle ones still hold a known prefix."""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from collections.abc import Iterator

import numpy as np


def block_names(tokens: np.ndarray, block_size: int) -> Iterator[bytes]:
    """A name for each full block, chained through the earlier ones, so that it stands for the whole prefix."""
    name, data, size = b"", tokens.tobytes(), block_size * tokens.itemsize
    for first in range(0, len(data) - size + 1, size):
        name = hashlib.blake2b(name + data[first : first + size], digest_size=16).digest()
        yield name


class BlockPool:
    def __init__(self, blocks: int) -> None:
        self.size = blocks
        self.holders = [0] * blocks
        self._blank = list(range(blocks - 1, -1, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # named and not held, the next to go first
        self._by_name: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_name[self._names.pop(block)]
        self.holders[block] = 1
        return block

    def share(self, block: int) -> None:
        self._idle.pop(block, None)
        self.holders[block] += 1

    def give_back(self, block: int, name: bytes | None) -> None:
        """With a name, the block's content stays to be found until the pool needs the room."""
        if name is not None and name not in self._by_name:
            self._by_name[name], self._names[block] = block, name
        self.holders[block] -= 1
        if self.holders[block] == 0:
            if block in self._names:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def find(self, names: Iterator[bytes]) -> list[int]:
        """The blocks of the longest known prefix."""
        found = []
        for name in names:
            if name not in self._by_name:
                break
            found.append(self._by_name[name])
        return found

    def check(self) -> None:
        unheld = [block for block, holders in enumerate(self.holders) if holders == 0]
        assert sorted([*self._blank, *self._idle]) == unheld, "free and held blocks do not add up"
        assert {block: name for name, block in self._by_name.items()} == self._names, "names disagree"
        assert self._names.keys().isdisjoint(self._blank), "a blank block has a name"
