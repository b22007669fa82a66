"""A checkpoint's weights by the names that families use: checking them, and reading them one at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.errors import UsageError
from pipeline.model.architecture import Architecture
from pipeline.model.layers.parameters import Shape, Shapes
from pipeline.model.quantization.format import Format, StoredMatrix
from pipeline.model.tensor_files import FLOATS, StoredTensor, list_tensors

if TYPE_CHECKING:
    from torch import Tensor

    from reprise_kernels.quantized import Quantized

# A tensor on the host, by its name and expected shape. A quantised stack of experts comes one matrix at a time.
Weights = Callable[[str, Shape], "Tensor | Quantized | Iterator[Quantized]"]

_QUANTIZED_HINT = "If the weights are quantised, config.json needs the quantization_config that says how."


def check_tensors(
    tensors: Mapping[str, StoredTensor], model: Architecture, quantization: Format | None, folder: Path
) -> dict[str, StoredMatrix]:
    """Refuse a tensor that is missing, misshapen or would go unused. Returns the matrices that are quantised."""

    def passes_over(name: str) -> bool:
        copy_of_tied_head = name in model.head.shapes()
        return copy_of_tied_head or model.passes_over(name)

    matrices = match_tensors(tensors, model.shapes(), passes_over, quantization, folder)
    if quantization and quantization.schemes and not matrices:
        raise UsageError(
            f"The config.json in {folder} calls for {quantization} weights, but none is stored so. "
            "If they were converted back, remove its quantization_config."
        )
    return matrices


def match_tensors(
    tensors: Mapping[str, StoredTensor],
    shapes: Shapes,
    passes_over: Callable[[str], bool],
    quantization: Format | None,
    folder: Path,
) -> dict[str, StoredMatrix]:
    """`check_tensors`, for any set of shapes. `passes_over` says which other tensors may go unused."""
    matrices, used = {}, set()
    for name, shape in shapes.items():
        if quantization and (matrix := quantization.find(name, shape, tensors)):
            matrices[name] = matrix
            used |= {part.name for part in matrix.parts.values()}
        else:
            _check_plain(name, shape, tensors, folder)
            used.add(tensors[name].name)
    for name, stored in tensors.items():
        if stored.name in used or passes_over(name):
            continue
        if not (quantization and quantization.passes_over(stored)):
            raise UsageError(f"The weights in {folder} include {stored.name}, which is not implemented for this model.")
    return matrices


def _check_plain(name: str, shape: Shape, tensors: Mapping[str, StoredTensor], folder: Path) -> None:
    if name not in tensors:
        module = name.removesuffix("weight")
        others = [other for other in tensors if other.startswith(module) and not other.endswith("bias")]
        hint = f" They have {others[0]}. {_QUANTIZED_HINT}" if others else ""
        raise UsageError(f"The weights in {folder} lack {name}, which config.json calls for.{hint}")
    if tensors[name].dtype not in FLOATS:
        raise UsageError(f"{name} in {folder} is {tensors[name].dtype}, not {', '.join(FLOATS)}. {_QUANTIZED_HINT}")
    if tensors[name].shape != shape:
        raise UsageError(f"{name} in {folder} has the shape {tensors[name].shape}, but config.json gives {shape}.")


def stored_dtype(tensors: Mapping[str, StoredTensor], model: Architecture) -> str:
    """Of a checked checkpoint: its embedding's, or its last norm's if the embedding is quantised."""
    dtypes = [tensors[name].dtype for name in model.embedding.shapes() | model.final_norm.shapes() if name in tensors]
    return next(FLOATS[dtype] for dtype in dtypes if dtype in FLOATS)


def has_own_head(tensors: Mapping[str, StoredTensor], model: Architecture, quantization: Format | None) -> bool:
    """Whether a head is stored that is no copy of the embedding. A quantised one counts as none."""
    ((head, shape),), (embedding,) = model.head.shapes().items(), model.embedding.shapes()
    if quantization and quantization.find(head, shape, tensors):
        return True
    if head not in tensors:
        return False
    if embedding not in tensors:
        return True
    return not tensors[head].equals(tensors[embedding])


def reader(files: Iterable[Path], quantization: Format | None = None) -> Weights:
    tensors = list_tensors(files)

    def read(name: str, shape: Shape) -> Tensor | Quantized | Iterator[Quantized]:
        matrix = quantization.find(name, shape, tensors) if quantization else None
        return matrix.read() if matrix else tensors[name].read()

    return read
