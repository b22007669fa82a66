"""The tensors in a checkpoint's safetensors files: which there must be, and reading them one at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from safetensors import SafetensorError, safe_open

from pipeline.errors import UsageError
from pipeline.model.architecture import Architecture

if TYPE_CHECKING:
    from torch import Tensor

Shape = tuple[int, ...]
Weights = Callable[[str, Shape], "Tensor"]  # a tensor on the host, by its name and expected shape

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


class Stored(NamedTuple):
    file: Path
    shape: Shape
    dtype: str


def expected_shapes(model: Architecture) -> dict[str, Shape]:
    width, heads = model.width, model.heads
    query, kv = heads.query * heads.size, heads.kv * heads.size
    qkv = {"qkv_proj": query + 2 * kv} if model.fused else {"q_proj": query, "k_proj": kv, "v_proj": kv}
    mlp = (
        {"gate_up_proj": 2 * model.mlp_width}
        if model.fused
        else dict.fromkeys(("gate_proj", "up_proj"), model.mlp_width)
    )
    norms = ["input", "post_attention"] + ["pre_feedforward", "post_feedforward"] * (model.norms == "gemma")
    layer: dict[str, Shape] = {
        **{f"self_attn.{name}.weight": (rows, width) for name, rows in qkv.items()},
        **{f"self_attn.{name}.bias": (rows,) for name, rows in qkv.items() if "qkv" in model.biases},
        **{f"self_attn.{name}_norm.weight": (heads.size,) for name in "qk" if model.head_norms},
        "self_attn.o_proj.weight": (width, query),
        **({"self_attn.o_proj.bias": (width,)} if "o" in model.biases else {}),
        **{f"mlp.{name}.weight": (rows, width) for name, rows in mlp.items()},
        "mlp.down_proj.weight": (width, model.mlp_width),
        **{f"{name}_layernorm.weight": (width,) for name in norms},
    }
    return {
        **dict.fromkeys([EMBEDDING] if model.tied else [EMBEDDING, HEAD], (model.vocabulary, width)),
        **{f"model.layers.{i}.{name}": shape for i in range(len(model.layers)) for name, shape in layer.items()},
        "model.norm.weight": (width,),
    }


def list_tensors(files: Iterable[Path]) -> dict[str, Stored]:
    tensors = {}
    for file in files:
        try:
            with safe_open(file, "numpy") as opened:
                for name in opened.keys():  # noqa: SIM118 (not a dict)
                    header = opened.get_slice(name)
                    tensors[name] = Stored(file, tuple(header.get_shape()), header.get_dtype())
        except (SafetensorError, OSError) as error:
            raise UsageError(f"{file} is damaged or incomplete: {error}. Fetch it again.") from None
    return tensors


def check_tensors(tensors: Mapping[str, Stored], model: Architecture, folder: Path) -> str:
    """Refuse a tensor that is missing, misshapen, quantised or would go unused. Returns the embedding's dtype."""
    expected = expected_shapes(model)
    for name, shape in expected.items():
        if name not in tensors:
            raise UsageError(f"The weights in {folder} lack {name}, which config.json calls for.")
        if tensors[name].dtype not in _DTYPES:
            raise UsageError(f"{name} in {folder} is {tensors[name].dtype}. Supported are {', '.join(_DTYPES)}.")
        if tensors[name].shape != shape:
            raise UsageError(f"{name} in {folder} has the shape {tensors[name].shape}, but config.json gives {shape}.")
    for name in tensors:
        if name not in expected and name != HEAD and not name.endswith("rotary_emb.inv_freq"):
            raise UsageError(f"The weights in {folder} include {name}, which this architecture does not implement.")
    return _DTYPES[tensors[EMBEDDING].dtype]


def reader(files: Iterable[Path]) -> Weights:
    """A file is mapped anew for each tensor, so that its pages leave our memory with the tensor."""
    tensors = list_tensors(files)

    def read(name: str, shape: Shape) -> Tensor:
        with safe_open(tensors[name].file, "pt") as opened:
            return opened.get_tensor(name)

    return read
