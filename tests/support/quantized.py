"""Random quantised weights of every storage, and what any back end's products must make of them."""

import numpy as np
import pytest
import torch

from reprise_kernels.exact import products
from reprise_kernels.interface import Limits, Rows
from reprise_kernels.quantized import Quantized
from reprise_kernels.steps import Piece, plain_step

LIMITS = Limits(tokens=256, outputs=256, sequences=8, context=1024)
_CODES = {"int8": range(-128, 128), "int4": range(-8, 8), "fp4": [0, 1, 2, 3, 4, 6, 8, 12, -1, -2, -3, -4, -6, -8, -12]}
# The kind, the group, the scales' dtype, and which of the optional fields it has.
STORAGES = {
    "int8": ("int8", 64, torch.float32, ()),
    "int8 with zeros": ("int8", 32, torch.float16, ("zeros",)),
    "int4": ("int4", 32, torch.bfloat16, ()),
    "int4 with zeros and an order": ("int4", 64, torch.float16, ("zeros", "order")),
    "mxfp4": ("fp4", 32, torch.bfloat16, ()),
    "nvfp4": ("fp4", 16, torch.bfloat16, ("row_scales",)),
    "fp8": ("fp8", 64, torch.float32, ()),
}


def random_weight(storage, seed, outputs, inputs):
    """`storage` is a key of STORAGES, or "16 bits". All weights with an order and these inputs have the same one."""
    random = np.random.default_rng(seed)
    if storage == "16 bits":
        return torch.from_numpy(random.normal(size=(outputs, inputs)) / 8).bfloat16()
    kind, group, dtype, fields = STORAGES[storage]
    groups = (outputs, -(-inputs // group))
    if kind == "fp8":
        finite = [code for code in range(256) if code & 127 != 127]
        codes = torch.from_numpy(random.choice(finite, (outputs, inputs)).astype("u1")).view(torch.float8_e4m3fn)
    else:
        codes = torch.from_numpy(random.choice(_CODES[kind], (outputs, inputs)).astype("i1"))
    scales = random.uniform(0.1, 0.4, groups) / {"int8": 128, "fp8": 448}.get(kind, 8)
    optional = {
        "zeros": lambda: random.choice(_CODES[kind], groups).astype("i1"),
        "row_scales": lambda: random.uniform(0.5, 2, outputs).astype("f4"),
        "order": lambda: np.random.default_rng(inputs).permutation(inputs).astype("i4"),
    }
    extras = {name: torch.from_numpy(optional[name]()) for name in fields}
    return Quantized(kind, codes, group, torch.from_numpy(scales).to(dtype), **extras)


def activations(seed, rows, width):
    """With outliers, as real ones have."""
    random = np.random.default_rng(seed)
    return (random.normal(size=(rows, width)) * random.choice([1, 1, 1, 30], (rows, width))).astype("f4")


def apply(kernels, x, width, call):
    """The rows that `call(source, out)` makes of these."""
    source, out = (kernels.buffer(Rows.TOKENS, size, float32=True) for size in (x.shape[1], width))
    kernels.write(source, torch.from_numpy(x))
    kernels.run(plain_step([Piece([0] * len(x), range(16))], []), lambda: call(source, out))
    return kernels.read(out).cpu().numpy()


def linear(kernels, x, parts, bias=None):
    matrix = kernels.matrix(parts, bias)
    return apply(kernels, x, sum(map(len, parts)), lambda source, out: kernels.linear(source, matrix, out))


class ExactProductSuite:
    """A subclass says how to open a device under `exact-1`."""

    row_counts = (1, 13, 200)

    def open(self, limits):
        raise NotImplementedError

    @pytest.fixture
    def kernels(self):
        return self.open(LIMITS)

    @pytest.mark.parametrize("storage", ["16 bits", *STORAGES])
    @pytest.mark.parametrize(("outputs", "inputs"), [(45, 203), (64, 128)])
    def test_linear_has_the_specified_bits(self, kernels, storage, outputs, inputs):
        weight, bias = random_weight(storage, 0, outputs, inputs), activations(1, 1, outputs)[0]
        for rows in self.row_counts:
            x = activations(rows, rows, inputs)
            found = linear(kernels, x, [weight[:3], weight[3:]], torch.from_numpy(bias))
            assert np.array_equal(found, products.linear(x, weight, bias)), rows

    def test_parts_may_be_stored_unlike(self, kernels):
        sizes = {"int4 with zeros and an order": 37, "16 bits": 26, "int8 with zeros": 1}
        parts = [random_weight(storage, 0, outputs, 70) for storage, outputs in sizes.items()]
        x, bias = activations(0, 5, 70), activations(1, 1, 64)[0]
        expected = np.hstack([products.linear(x, part) for part in parts]) + bias
        assert np.array_equal(linear(kernels, x, parts, torch.from_numpy(bias)), expected)

    @pytest.mark.parametrize(("group", "zero"), [(64, None), (32, 127)])
    def test_the_largest_sums_are_exact(self, kernels, group, zero):
        codes = torch.full((2, 64), -128, dtype=torch.int8)
        codes[1, 5] = -127
        zeros = zero and torch.full((2, 2), zero, dtype=torch.int8)
        weight = Quantized("int8", codes, group, torch.ones(2, 64 // group), zeros)
        total = 64 * 2047 * (-128 - (zero or 0))
        found = linear(kernels, np.full((1, 64), 2047, "f4"), [weight])
        assert np.array_equal(found, np.float32([[total, total + 2047]]))

    @pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
    def test_an_activation_that_is_not_finite_makes_its_row_alone_nan(self, kernels, value):
        weight, x = random_weight("int8", 0, 20, 130), activations(0, 3, 130)
        weight.codes[:, 70], x[1, 70] = 0, value
        found = linear(kernels, x, [weight])
        assert np.isnan(found[1]).all()
        assert np.array_equal(found[::2], products.linear(x[::2], weight))

    def test_groups_of_zeros_and_of_extreme_sizes(self, kernels):
        weight, x = random_weight("int8", 0, 20, 128), activations(0, 6, 128)
        x *= np.array([0, 1e-44, 1e-38, 3e-37, 1e-35, 1e34], "f4")[:, None]
        expected = products.linear(x, weight)
        assert np.isfinite(expected).all()
        assert np.array_equal(linear(kernels, x, [weight]), expected)

    @pytest.mark.parametrize("storage", ["16 bits", *(name for name in STORAGES if "order" not in name)])
    def test_embed_has_the_specified_bits(self, kernels, storage):
        weight, tokens = random_weight(storage, 0, 50, 70), np.array([0, 49, 17, 32], "i4")
        matrix, out = kernels.matrix([weight]), kernels.buffer(Rows.TOKENS, 70, float32=True)
        kernels.run(plain_step([Piece(tokens.tolist())], []), lambda: kernels.embed(matrix, 1.7, out))
        assert np.array_equal(kernels.read(out).cpu().numpy(), products.embed(tokens, weight, 1.7))
