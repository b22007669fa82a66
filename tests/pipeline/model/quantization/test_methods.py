"""What a config.json says of quantisation, before any weights are fetched."""

import json
import shutil
import subprocess
import sys

import pytest

from pipeline.errors import UsageError
from pipeline.model.checkpoint import resolve
from pipeline.model.model_config import ModelConfig
from pipeline.model.quantization.scheme import WHOLE, Scheme
from tests.support.formats import compressed, quantize

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
EXPERTS = {"model_type": "mixtral"}


def groups(layout="pack-quantized", **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}


@pytest.fixture
def checkpoint_with(tiny_model, tmp_path):
    def checkpoint_with(**fields):
        folder = shutil.copytree(tiny_model, tmp_path / "model", dirs_exist_ok=True)
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
        return resolve(ModelConfig(str(folder)), weights=False)

    return checkpoint_with


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "'bitsandbytes' is not implemented; awq, "),
        ({"quant_method": "modelopt"}, "'modelopt' is not implemented"),
        ({"group_size": 64, "bits": 4}, "'unnamed' is not implemented"),
        ("awq", "quantization_config must be an object"),
        (GPTQ | {"bits": 3, "group_size": -1}, "gptq quantization_config, bits=3 is not implemented"),
        (GPTQ | {"group_size": 24}, "groups of 24 weights"),
        (GPTQ | {"group_size": "128"}, "group_size must be a positive integer or -1, not '128'"),
        (GPTQ | {"sym": "false"}, "sym='false'"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format=True"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype='int16'"),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter is not implemented"),
        (GPTQ | {"rotation": "hadamard"}, "rotation is not implemented"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 2}}}, "bits=2"),
        (GPTQ | {"dynamic": {"+:(mlp": {}}}, r"'\(mlp' .* is no regular expression"),
        (AWQ | {"version": "gemv"}, "version='gemv'"),
        (AWQ | {"bits": 8}, "bits=8"),
        (AWQ | {"zero_point": False}, "zero_point=False"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt='e5m2'"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype='fp4'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size must be two positive integers"),
        ({"quant_method": "mxfp4"}, "gpt-oss's, and is not implemented for llama"),
        (groups(num_bits=6), "num_bits=6"),
        (groups("marlin-24"), "format='marlin-24'"),
        (groups("dense"), "format='dense'"),
        (groups("mxfp8-quantized", type="float", group_size=32), "format='mxfp8-quantized'"),
        (groups(type="codebook"), "type='codebook'"),
        (groups(type="float", num_bits=4, group_size=64), "num_bits=4 and group_size=64"),
        (groups(type="float", symmetric=False), "symmetric=false"),
        (groups(strategy="attn_head"), "strategy='attn_head'"),
        (groups(strategy="tensor_group", group_size=16), "tensor_group"),
        (groups() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config .*sparse-24-bitmask"),
        (groups() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        (groups() | {"config_groups": {"W4A16": ["Linear"]}}, "W4A16 only names a preset"),
    ],
)
def test_a_scheme_that_is_not_implemented_is_refused_by_name(checkpoint_with, config, message):
    with pytest.raises(UsageError, match=message):
        checkpoint_with(quantization_config=config)


@pytest.mark.parametrize("config", [GPTQ | {"desc_act": True}, groups(group_size=32, actorder="group")])
def test_act_order_is_refused_for_experts_only(checkpoint_with, config):
    assert checkpoint_with(quantization_config=config).quantization.schemes[0].ordered
    with pytest.raises(UsageError, match=r"act-order .* with experts"):
        checkpoint_with(quantization_config=config, **EXPERTS)


@pytest.mark.parametrize(
    ("fields", "scheme"),
    [
        ({"quantization_config": GPTQ | {"desc_act": True, "group_size": -1}} | EXPERTS, Scheme("int4", 1, WHOLE)),
        ({"quantization_config": GPTQ | {"desc_act": True, "static_groups": True}}, Scheme("int4", 1, 128)),
        ({"quantization_config": groups(group_size=32, actorder="weight")} | EXPERTS, Scheme("int8", 1, 32)),
        ({"quantization_config": groups(group_size=-1)}, Scheme("int8", 1, WHOLE)),
        ({"compression_config": groups() | {"sparsity_config": {"format": "dense"}}}, Scheme("int8", WHOLE, WHOLE)),
        ({"text_config": {"quantization_config": AWQ}}, Scheme("int4", 1, 128, zeros=True)),
    ],
)
def test_the_other_ways_to_say_a_scheme_are_read(checkpoint_with, fields, scheme):
    checkpoint = checkpoint_with(**fields)
    assert checkpoint.quantization.schemes == [scheme]
    assert checkpoint.exact


def test_a_scheme_for_the_kv_cache_alone_leaves_the_weights_plain(checkpoint_with):
    config = {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {"type": "float"}}
    checkpoint = checkpoint_with(quantization_config=config)
    assert (checkpoint.exact, checkpoint.describe_weights()) == (False, "bfloat16 weights")


def test_modelopt_is_known_by_its_own_file(checkpoint_with):
    folder = checkpoint_with().folder
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    with pytest.raises(UsageError, match="ModelOpt's NVFP4 is not implemented"):
        checkpoint_with()


def test_a_quantised_checkpoint_is_checked_without_torch(tiny_model, tmp_path):
    folder, _ = quantize(tiny_model, tmp_path / "int8", compressed(strategy="channel"))
    resolve(ModelConfig(str(folder)))  # the first look at a tokenizer needs transformers
    code = (
        "import sys; from pipeline.model.checkpoint import ModelConfig, resolve; "
        "print(len(resolve(ModelConfig(sys.argv[1])).quantized), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, folder], text=True) == "14 False\n"
