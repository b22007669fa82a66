"""Quantised checkpoints, each with the plain one that its format's library makes of it.

compressed-tensors and transformers write and read their own formats here. AWQ and GPTQ are packed by this file, and
tests/fixtures/packed-matrices.safetensors holds what their libraries wrote.
"""

import json
import re
import shutil
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from pipeline.model.quantization.methods import read_quantization
from pipeline.model.tensor_files import list_tensors

PROJECTIONS = r"layers\.\d+\..*(_proj|_proj_qkv|_proj_z|\.w\d|_linear)\.weight$"
TOWERS = r"vision|visual"
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
NVFP4 |= {"scale_dtype": "torch.float8_e4m3fn"}
MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}


class Writer(NamedTuple):
    config: dict  # the quantization_config
    write: Callable  # from a weight's name and values to its tensors by name, and the library's values of them


def calibrated(weight, args):
    """Round to nearest: the library's scales and zero points for each block's least and greatest weight."""
    rows, columns = weight.shape
    whole = (rows if args.strategy == "tensor" else 1, args.group_size or columns)
    height, width = args.block_structure or whole
    blocks = functional.pad(weight, (0, -columns % width, 0, -rows % height))
    blocks = blocks.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    found = {}
    if args.strategy == "tensor_group":
        found["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, found.get("weight_global_scale"))
    if args.strategy == "tensor":
        scale, zero = scale.flatten(), zero.flatten()
    return found | {"weight_scale": scale.to(weight.dtype), "weight_zero_point": zero}


def compressed(layout=None, **weights):
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    if weights.get("type") == "float" and weights.get("num_bits", 8) == 8:
        layout = "float-quantized"
    layout = layout or infer_module_format(torch.nn.Linear, scheme).value
    library = BaseCompressor.get_value_from_registry(layout)

    def write(name, weight):
        if weight.ndim == 3:
            each = [write(name, expert) for expert in weight]
            tensors = {key: torch.stack([one[key] for one, _ in each]) for key in each[0][0]}
            return tensors, torch.stack([values for _, values in each])
        stored = library.compress({"weight": weight} | calibrated(weight, scheme.weights), scheme)
        tensors = {name + key.removeprefix("weight"): tensor for key, tensor in stored.items()}
        if "weight_global_scale" not in stored:
            return tensors, library.decompress(stored, scheme)["weight"]
        # NVFP4's `decompress` makes these calls in bfloat16, whose rounding would hide a small fault of ours.
        codes = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape, torch.float32)
        scales = {"scale": stored["weight_scale"].float(), "global_scale": stored["weight_global_scale"]}
        return tensors, dequantize(codes, args=scheme.weights, **scales)

    config = QuantizationConfig(config_groups={"group_0": scheme}, format=layout, quantization_status="compressed")
    return Writer(config.model_dump(mode="json"), write)


def fp8(block, **fields):
    config = transformers.FineGrainedFP8Config(weight_block_size=block, **fields)
    quantizer = SimpleNamespace(quantization_config=config)

    def write(name, weight):
        tensors = Fp8Quantize(quantizer).convert({name: weight})
        return tensors, Fp8Dequantize(quantizer)._dequantize_one(*tensors.values(), torch.float32)

    return Writer(json.loads(config.to_json_string(use_diff=False)), write)


def mxfp4():
    """Random codes and scales, since transformers quantises on a GPU only."""

    def write(name, weight):
        experts, inputs, outputs = weight.shape
        random = {"generator": torch.Generator().manual_seed(len(name)), "dtype": torch.uint8}
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), **random)
        scales = torch.randint(120, 124, blocks.shape[:-1], **random)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales)

    return Writer({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, write)


def words(fields, bits, order=None):
    """Along the rows. A field of -1 borrows from the next."""
    fields = fields.long().unflatten(1, (-1, 32 // bits))
    return ((fields[..., order] if order else fields) << torch.arange(0, 32, bits)).sum(2).int()


def unsigned(weight, bits, g_idx, symmetric):
    """The codes, scales and zero points of AWQ and GPTQ, and the weight that they stand for."""
    top, groups = 2**bits - 1, [weight[:, g_idx == group].float() for group in range(int(g_idx.max()) + 1)]
    low = torch.stack([group.amin(1) for group in groups], 1).clamp(max=0)
    high = torch.stack([group.amax(1) for group in groups], 1).clamp(min=0)
    scales = ((2 * torch.maximum(high, -low) if symmetric else high - low) / top).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    codes = (weight.float() / scales[:, g_idx] + zeros[:, g_idx]).round().clamp(0, top)
    return codes, scales, zeros, (codes - zeros[:, g_idx]) * scales[:, g_idx]


def awq(group=32):
    def write(name, weight):
        codes, scales, zeros, values = unsigned(weight, 4, torch.arange(weight.shape[1]) // group, False)
        order, module = [0, 2, 4, 6, 1, 3, 5, 7], name.removesuffix(".weight")
        tensors = {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order), "scales": scales.T}
        return {f"{module}.{key}": tensor for key, tensor in tensors.items()}, values

    return Writer({"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}, write)


def gptq(bits=4, group=32, *, sym=True, desc_act=False):
    def write(name, weight):
        columns = weight.shape[1]
        ranks = torch.randperm(columns, generator=torch.Generator().manual_seed(0))
        g_idx = (ranks if desc_act else torch.arange(columns)) // group
        codes, scales, zeros, values = unsigned(weight, bits, g_idx, sym)
        tensors = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - 1, bits), "scales": scales.T}
        tensors["g_idx"] = g_idx.int()
        return {f"{name.removesuffix('.weight')}.{key}": tensor for key, tensor in tensors.items()}, values

    return Writer({"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym, "desc_act": desc_act}, write)


def load_tensors(folder):
    return {name: tensor.clone() for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def save_like(source, folder, tensors, **config):
    """The source's small files, with other tensors and some fields of its config.json changed."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return folder


def quantize(source, folder, writers, config=None):
    """Returns the checkpoint, and the library's values of its quantised weights.

    `writers` is one for all projections, or maps patterns of names to writers. The first that matches counts.
    """
    writers = {PROJECTIONS: writers} if isinstance(writers, Writer) else writers
    tensors, dequantized = {}, {}
    for name, weight in load_tensors(source).items():
        writer = next((writer for pattern, writer in writers.items() if re.search(pattern, name)), None)
        if writer is None or re.search(TOWERS, name):
            tensors[name] = weight
        else:
            stored, dequantized[name] = writer.write(name, weight)
            tensors |= stored
    if config is None:
        config = next(writer.config for writer in writers.values() if writer)
    return save_like(source, folder, tensors, quantization_config=config), dequantized


def read_matrix(folder, config, tensors, shape, name="m.weight"):
    """Our reading of one weight's tensors, and what their headers promised."""
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "matrix.safetensors")
    model_type = "gpt_oss" if config["quant_method"] == "mxfp4" else "llama"
    config = {"model_type": model_type, "quantization_config": config}
    found = read_quantization(config, SimpleNamespace(has_experts=False))
    stored = found.find(name, tuple(shape), list_tensors([folder / "matrix.safetensors"]))
    return stored.read(), stored


def compress_model(source, folder, groups, ignore=("lm_head",)):
    """A whole checkpoint, with its config.json, as llm-compressor has the library write one."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)), show_progress=False)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            for name, value in calibrated(module.weight.data, scheme.weights).items():
                getattr(module, name).data.copy_(value)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    compressor.decompress_model(model)
    return folder, {f"{name}.weight": module.weight.data for name, module in model.named_modules() if is_target(module)}


def is_target(module):
    return getattr(module, "quantization_scheme", None) is not None
