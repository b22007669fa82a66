"""What all formats share: finding a matrix's tensors, and checking their headers."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from pipeline.errors import UsageError
from pipeline.model.layers.parameters import Shape
from pipeline.model.quantization.scheme import Scheme
from pipeline.model.tensor_files import StoredTensor

if TYPE_CHECKING:
    from torch import Tensor

    from reprise_kernels.quantized import Quantized

Tensors = Mapping[str, StoredTensor]
_ACTIVATION_SCALE = re.compile(r"[._](input|output|activation|q|k|v|kv|prob)(_global)?_(scale|zero_point)$")


class Part(NamedTuple):
    """One of the tensors that hold a matrix. In a stack of experts its shape begins with their number."""

    name: str
    dtypes: Collection[str]
    shapes: Sequence[Shape]  # any of them


def grid_shapes(down: int, across: int) -> list[Shape]:
    """Of a value for each block. Writers differ in whether they keep the last dimensions of 1."""
    if across > 1:
        return [(down, across)]
    return [(down, 1), (down,)] + ([()] if down == 1 else [])


def require_field(config: Mapping[str, Any], field: str, *allowed: Any) -> None:
    """Refuse a field that is set to anything else. Text is compared in lower case."""
    value = config.get(field)
    if value is not None and (value.lower() if isinstance(value, str) else value) not in allowed:
        raise UsageError(f"{field}={value!r} is not implemented; {' and '.join(map(repr, allowed))} can be read.")


def module_names(weight: str) -> list[str]:
    """What a config may call a weight's module: in a text model, and in multimodal ones of transformers 5 and 4."""
    module = weight.removesuffix(".weight")
    return [module, module.replace("model.", "model.language_model.", 1), f"language_model.{module}"]


class Format(ABC):
    """Made from a `quantization_config`, of which it refuses all that it would not read as the format's library does.

    Which matrices are quantised is told by their tensors. Lists of modules that were left out say the same, but
    by names that vary with the version of transformers.
    """

    method: ClassVar[str]  # its `quant_method`
    codes_suffix: ClassVar[tuple[str, str]] = ("", "")  # how the name of packed codes ends, and the weight's instead
    schemes: Sequence[Scheme]  # all that the config names
    quantizes_activations = False  # or the KV cache

    @abstractmethod
    def __init__(self, config: Mapping[str, Any]) -> None: ...

    def scheme_of(self, name: str, tensors: Tensors) -> Scheme:
        """Of a weight that is quantised."""
        return self.schemes[0]

    @abstractmethod
    def parts(self, name: str, scheme: Scheme, rows: int, columns: int, tensors: Tensors) -> dict[str, Part]:
        """The tensors that must hold that weight, by their role. `codes` and `scales` are among them."""

    @abstractmethod
    def unpack(self, parts: Mapping[str, Tensor], scheme: Scheme, rows: int, columns: int) -> Quantized:
        """One matrix from those tensors. Raises UsageError for values that cannot be."""

    def __str__(self) -> str:
        kinds = " and ".join(sorted({scheme.kind for scheme in self.schemes}))
        return self.method if kinds in self.method else f"{self.method} {kinds}"

    @property
    def has_integers(self) -> bool:
        return any(scheme.kind != "fp8" for scheme in self.schemes)

    def weight_names(self, tensors: Tensors) -> set[str]:
        """The stored names, and for packed codes that of their weight too."""
        packed, plain = self.codes_suffix
        return {*tensors, *(name.removesuffix(packed) + plain for name in tensors if name.endswith(packed))}

    def codes_of(self, name: str, tensors: Tensors) -> StoredTensor | None:
        """The codes of a weight, if it is quantised."""
        packed, plain = self.codes_suffix
        return tensors.get(name.removesuffix(plain) + packed)

    def stored_shape(self, name: str, shape: Shape) -> Shape:
        """That of a 16-bit weight, as (any experts, outputs, inputs)."""
        return shape

    def find(self, name: str, shape: Shape, tensors: Tensors) -> StoredMatrix | None:
        """The checked tensors of a weight, or None if it is not quantised."""
        codes = self.codes_of(name, tensors)
        if codes is None or len(shape) < 2 or not self.schemes:
            return None
        shape, scheme = self.stored_shape(name, shape), self.scheme_of(name, tensors)
        parts = self.parts(name, scheme, shape[-2], shape[-1], tensors)
        for part in parts.values():
            if fault := _fault(part, shape[:-2], tensors):
                raise UsageError(
                    f"{part.name} in {codes.file.parent} {fault}, for {self.method} {scheme.kind} weights of the shape "
                    f"{shape}. The files are damaged, or are not those that config.json describes."
                )
        return StoredMatrix(self, scheme, shape, {role: tensors[part.name] for role, part in parts.items()})

    def passes_over(self, tensor: StoredTensor) -> bool:
        """Whether a tensor that no matrix claims may go unused. Some writers give every matrix a bias of zeros."""
        if _ACTIVATION_SCALE.search(tensor.name) or tensor.name.endswith(".weight_shape"):
            return True
        return tensor.name.endswith((".bias", ".weight_zero_point")) and tensor.is_zero()


def _fault(part: Part, experts: Shape, tensors: Tensors) -> str | None:
    if part.name not in tensors:
        return "is missing"
    stored, shapes = tensors[part.name], [experts + shape for shape in part.shapes]
    if stored.dtype not in part.dtypes:
        return f"is {stored.dtype}, not {' or '.join(part.dtypes)}"
    return None if stored.shape in shapes else f"has the shape {stored.shape}, not {shapes[0]}"


@dataclass(frozen=True)
class StoredMatrix:
    """A quantised weight in the files."""

    format: Format
    scheme: Scheme
    shape: Shape  # (any experts, outputs, inputs)
    parts: dict[str, StoredTensor]

    @property
    def device_bytes(self) -> int:
        rows = math.prod(self.shape[:-1])
        scale_bytes = 4 if self.parts["scales"].dtype == "F32" else 2
        row_scales = 4 * rows if "global_scale" in self.parts else 0
        return self.scheme.device_bytes(rows, self.shape[-1], scale_bytes) + row_scales

    def read(self) -> Quantized | Iterator[Quantized]:
        """A stack's experts are unpacked in turn, as all together may take gigabytes."""
        parts = {role: part.read() for role, part in self.parts.items()}
        if len(self.shape) == 2:
            return self._unpack(parts)
        return (self._unpack({role: part[expert] for role, part in parts.items()}) for expert in range(self.shape[0]))

    def _unpack(self, parts: Mapping[str, Tensor]) -> Quantized:
        try:
            return self.format.unpack(parts, self.scheme, *self.shape[-2:])
        except UsageError as error:
            codes = self.parts["codes"]
            raise UsageError(f"Cannot read {codes.name} in {codes.file.parent}: {error}") from None
