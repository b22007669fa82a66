"""How the state that a model's mixers declare is laid out in memory.

All KV blocks come from one pool, so that memory which a window frees can serve any layer. A block therefore has one
size, and the layers are dealt into groups that each fill about one block. A group's layers are alike in heads and
window, and share a block table. Recurrent states have a pool of their own, in which a slot holds all such layers.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pipeline.errors import UsageError
from pipeline.model.layers.layer import KVState, RecurrentState
from reprise_kernels.interface import KVGroup

_GROUP_COST = 0.02  # each block table costs the host time: one more must save this share of some layers' memory


class CacheLayout(NamedTuple):
    groups: tuple[KVGroup, ...]
    windows: tuple[int, ...]  # of each group; 0 is none
    cache_layers: tuple[int, ...]  # for each of the model's layers, the one of the KV cache that it reads, or -1
    slot_bytes: int  # of one sequence's recurrent state, in all layers; 0 without a recurrence
    output_bytes: int  # that the recurrent layers keep for each output row of a step

    @property
    def token_bytes(self) -> int:
        """Of one token's part of a block."""
        return max(group.token_bytes for group in self.groups)


def lay_out(states: Sequence[KVState | RecurrentState]) -> CacheLayout:
    """From each layer's state."""
    alike: dict[KVState, list[int]] = defaultdict(list)
    for index, state in enumerate(states):
        if isinstance(state, KVState) and state.source is None:
            alike[state].append(index)
    if not alike:
        raise UsageError("layer_types lists no attention layer, and a model without one is not implemented.")
    token_bytes = _choose_token_bytes({state: len(layers) for state, layers in alike.items()})
    groups, windows, order = [], [], []
    for state, layers in alike.items():
        most = token_bytes // KVGroup(1, state.heads).token_bytes
        for first in range(0, len(layers), most):
            groups.append(KVGroup(len(layers[first : first + most]), state.heads))
            windows.append(state.window)
        order += layers
    cache_layers = [
        order.index(_owner(states, index, state)) if isinstance(state, KVState) else -1
        for index, state in enumerate(states)
    ]
    recurrent = [state.heads for state in states if isinstance(state, RecurrentState)]
    return CacheLayout(
        groups=tuple(groups),
        windows=tuple(windows),
        cache_layers=tuple(cache_layers),
        slot_bytes=sum(heads.slot_bytes for heads in recurrent),
        output_bytes=sum(heads.output_bytes for heads in recurrent),
    )


def _owner(states: Sequence[KVState | RecurrentState], index: int, state: KVState) -> int:
    """The layer that stores the keys and values which this one reads."""
    if state.source is None:
        return index
    if state.source >= index or states[state.source] != state._replace(source=None):
        raise UsageError(f"layer {index} cannot share the keys and values of layer {state.source}, which is unlike it.")
    return state.source


def _choose_token_bytes(layers: Mapping[KVState, int]) -> int:
    """The size of block that wastes the least on padding, for the fewest groups.

    Layers with the same window hold as many tokens, so their padding is weighed together.
    """
    kinds = [(KVGroup(1, state.heads).token_bytes, count, state.window) for state, count in layers.items()]

    def cost(token_bytes: int) -> float:
        groups: Counter[int] = Counter()  # by window
        used_bytes: Counter[int] = Counter()
        for size, count, window in kinds:
            groups[window] += -(-count // (token_bytes // size))
            used_bytes[window] += count * size
        padding = max(groups[window] * token_bytes / used_bytes[window] for window in groups)
        return padding + _GROUP_COST * groups.total()

    widest = max(size for size, _, _ in kinds)
    filled = {size * some for size, count, _ in kinds for some in range(1, count + 1)}
    return min(sorted(size for size in filled if size >= widest), key=cost)
