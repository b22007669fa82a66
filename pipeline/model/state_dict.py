"""The names that transformers gives a model's tensors in memory, and where each lies among the checkpoint's.

They differ in three ways: a multimodal model nests its text model, some families were renamed after they were
published, and transformers stacks the experts that a checkpoint stores one by one.
"""

from __future__ import annotations

import difflib
from typing import NamedTuple

from pipeline.model.architecture import Architecture
from pipeline.model.layers.expert_tensors import InterleavedExperts, SeparateExperts
from pipeline.model.layers.parameters import Index, Shape


class Entry(NamedTuple):
    shape: Shape
    pieces: dict[str, Index]  # the checkpoint's tensors that it holds, and which of its elements each is
    inputs_first: bool = False  # it is a stack of matrices [inputs, outputs]


def entries_of(model: Architecture) -> dict[str, Entry]:
    """By transformers' names as `text_model_name` gives them, and by the checkpoint's too. A tied head has none."""
    entries = {name: Entry(shape, {name: ()}) for name, shape in model.shapes().items()}
    for index, layer in enumerate(model.layers):
        if experts := model.experts_of(layer):
            prefix, tensors, mixture = model.layer_prefix(index), experts.tensors, experts.mixture
            if isinstance(tensors, SeparateExperts):
                for name, shape in tensors.stacked.shapes(mixture).items():
                    pieces = {prefix + piece: where for piece, where in tensors.pieces_of(name, mixture).items()}
                    entries[prefix + name] = Entry(shape, pieces)
            elif isinstance(tensors, InterleavedExperts):
                for name, shape in tensors.shapes(mixture).items():
                    entries[prefix + name] = entries[prefix + name]._replace(inputs_first=len(shape) == 3)
    for stored, in_memory in model.renamed.items():
        entries |= {name.replace(stored, in_memory): entry for name, entry in entries.items() if stored in name}
    return entries


def nearest_name(name: str, entries: dict[str, Entry]) -> str:
    """For a message about a name that is none of these."""
    wrapped = [known for known in entries if name.endswith(f".{known}")]
    return (wrapped or difflib.get_close_matches(name, entries, n=1, cutoff=0))[0]
