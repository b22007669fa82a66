"""One matrix in each layout, against the values that the format's own library gives it."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from pipeline.errors import UsageError
from reprise_kernels.cpu.matrices import Packer
from tests.support.formats import MXFP4, NVFP4, awq, compressed, fp8, gptq, mxfp4, read_matrix

FIXTURE = Path(__file__).parents[3] / "fixtures" / "packed-matrices.safetensors"
with safe_open(FIXTURE, "pt") as opened:
    CONFIGS = {name: json.loads(config) for name, config in sorted(opened.metadata().items())}

INTEGERS = {
    f"{layout}-{bits}-{blocks}-{'symmetric' if symmetric else 'zeros'}": compressed(
        layout, num_bits=bits, symmetric=symmetric, **fields
    )
    for layout in ("pack-quantized", "int-quantized")
    for bits in (4, 8)
    for symmetric in (True, False)
    for blocks, fields in {
        "tensor": {"strategy": "tensor"},
        "channel": {"strategy": "channel"},
        "128": {"group_size": 128},
        "48": {"group_size": 48},
    }.items()
}
WRITERS = INTEGERS | {
    "mxfp4": compressed(**MXFP4),
    "float-tensor": compressed(type="float", strategy="tensor"),
    "float-channel": compressed(type="float", strategy="channel"),
    "float-block": compressed(type="float", strategy="block", block_structure=[32, 256]),
    "fp8-tensor": fp8(None),
    "fp8-block": fp8((14, 128)),
    "fp8-powers-of-two": fp8((7, 32), scale_fmt="ue8m0"),
}


def weight(*shape, dtype=torch.bfloat16):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return (values * torch.logspace(-2, 0, shape[-1]) * torch.logspace(-1, 0, shape[-2])[:, None]).to(dtype)


def written(folder, writer, values, edit=None, **changes):
    tensors, expected = writer.write("m.weight", values)
    if edit:
        edit(tensors)
    return *read_matrix(folder, writer.config | changes, tensors, values.shape), expected


def assert_equal(found, expected):
    """The libraries round their values to the scales' dtype, and we do not."""
    assert torch.equal(found.dequantized().to(expected.dtype), expected)


@pytest.mark.parametrize("name", WRITERS)
def test_a_matrix_has_the_librarys_values(tmp_path, name):
    found, _, expected = written(tmp_path, WRITERS[name], weight(42, 384))
    assert_equal(found, expected)
    assert (found.zeros is not None) == name.endswith("zeros")


@pytest.mark.parametrize("name", [name for name in WRITERS if "channel" in name or "tensor" in name])
def test_a_row_may_end_within_a_word_and_within_a_group(tmp_path, name):
    found, _, expected = written(tmp_path, WRITERS[name], weight(5, 101, dtype=torch.float16))
    assert_equal(found, expected)


def test_nvfp4_has_the_librarys_values_but_for_a_reciprocals_rounding(tmp_path):
    found, _, expected = written(tmp_path, compressed(**NVFP4), weight(42, 384))
    torch.testing.assert_close(found.dequantized(), expected, rtol=2**-21, atol=0)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_matrix_that_another_library_packed_has_its_values(tmp_path, name):
    tensors = load_file(FIXTURE)
    found, _ = read_matrix(tmp_path, CONFIGS[name], tensors, (32, 96), f"{name}.weight")
    assert_equal(found, tensors[f"{name}.dequantized"])
    assert (found.order is not None) == ("act-order" in name)
    assert (found.zeros is None) == CONFIGS[name].get("sym", False)


def test_a_gptq_zero_point_of_0_borrows_from_its_neighbour(tmp_path):
    values = weight(16, 64)
    values[1::3] = values[1::3].abs()
    found, _, expected = written(tmp_path, gptq(sym=False), values)
    assert (found.zeros == -8).any()
    assert_equal(found, expected)


@pytest.mark.parametrize("writer", [fp8((16, 32)), fp8(None), compressed(type="float", strategy="channel")])
def test_stacked_experts_come_one_at_a_time(tmp_path, writer):
    found, _, expected = written(tmp_path, writer, weight(3, 48, 64))
    for ours, theirs in zip(found, expected, strict=True):
        assert_equal(ours, theirs)


def test_gpt_oss_has_a_row_for_each_output(tmp_path):
    found, _, expected = written(tmp_path, mxfp4(), weight(3, 64, 40))
    for ours, theirs in zip(found, expected, strict=True):
        assert torch.equal(ours.dequantized(), theirs.T.float())


def test_autofp8_has_a_scalar_under_another_name_and_no_block_size(tmp_path):
    tensors, expected = fp8(None).write("m.weight", weight(200, 200))
    tensors["m.weight_scale"] = tensors.pop("m.weight_scale_inv").reshape(())
    found, _ = read_matrix(tmp_path, {"quant_method": "fp8", "activation_scheme": "static"}, tensors, (200, 200))
    assert_equal(found, expected)


@pytest.mark.parametrize(
    ("writer", "share"),
    [
        (compressed(strategy="channel"), 0.516),
        (compressed(group_size=128, symmetric=False), 0.547),
        (fp8((128, 128)), 0.532),
        (gptq(4, 128), 0.266),
        (awq(128), 0.274),
        (awq(32), 0.297),
        (compressed(**MXFP4), 0.282),
        (compressed(**NVFP4), 0.315),
    ],
)
def test_the_headers_tell_the_packed_size_which_is_a_share_of_16_bits(tmp_path, writer, share):
    found, stored, expected = written(tmp_path, writer, weight(128, 1024))
    [run] = Packer(exact=found.kind != "fp8").matrix([found], None)
    assert run.packed.nbytes == stored.device_bytes
    assert share - 0.001 < stored.device_bytes / (2 * expected.numel()) <= share


def change(name, function):
    return lambda tensors: tensors.update({name: function(tensors[name])})


def drop(name):
    return lambda tensors: tensors.pop(name)


@pytest.mark.parametrize(
    ("writer", "edit", "message"),
    [
        (awq(), drop("m.scales"), r"m\.scales in .* is missing"),
        (awq(), change("m.qweight", torch.t), r"m\.qweight in .* has the shape \(4, 64\), not \(64, 4\)"),
        (fp8((16, 32)), drop("m.weight_scale_inv"), r"m\.weight_scale_inv in .* is missing"),
        (fp8((16, 32)), change("m.weight_scale_inv", lambda scales: scales[:1]), r"\(1, 2\), not \(2, 2\)"),
        (fp8(None), change("m.weight", lambda codes: codes.view(torch.float8_e5m2)), "is F8_E5M2, not F8_E4M3"),
        (compressed(symmetric=False), drop("m.weight_zero_point"), "weight_zero_point in .* is missing"),
        (compressed(**NVFP4), drop("m.weight_global_scale"), "weight_global_scale in .* is missing"),
        (compressed("int-quantized", num_bits=4), change("m.weight", lambda codes: 2 * codes), "integers need more"),
        (gptq(desc_act=True), drop("m.g_idx"), r"m\.g_idx in .* is missing"),
        (gptq(desc_act=True), change("m.g_idx", torch.zeros_like), r"m\.qweight in .*g_idx does not give each group"),
        (gptq(), change("m.g_idx", lambda groups: groups + 1), "g_idx does not give each group"),
        (gptq(), change("m.qzeros", lambda zeros: zeros + 0x11111111), "sym=true, but the zero points"),
    ],
)
def test_damaged_tensors_are_named(tmp_path, writer, edit, message):
    with pytest.raises(UsageError, match=message):
        written(tmp_path, writer, weight(32, 64), edit)


@pytest.mark.parametrize("changes", [{"bits": 8}, {"group_size": 16}, {"group_size": -1}])
def test_a_config_that_is_not_the_tensors_is_refused(tmp_path, changes):
    with pytest.raises(UsageError, match=r"has the shape .* not those that config\.json describes"):
        written(tmp_path, gptq(), weight(32, 64), **changes)
