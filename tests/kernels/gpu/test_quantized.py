"""Products with quantised weights: those of exact-1 against the specification, and fp8 against float64."""

import numpy as np
import pytest
import torch

from reprise_kernels import reference
from reprise_kernels.exact import experts, products, rowwise
from reprise_kernels.gpu import matmul, tiling
from reprise_kernels.gpu.backend import GpuKernels
from reprise_kernels.interface import DeviceError, ExpertWeights, Limits, Mixture, Rows
from reprise_kernels.quantized import Quantized
from reprise_kernels.steps import Piece, plain_step
from tests.kernels.gpu.test_invariance import watched
from tests.support.exact_suite import assert_same, filled
from tests.support.expert_suite import CASES
from tests.support.quantized import STORAGES, ExactProductSuite, activations, apply, linear, random_weight

FEW_ROWS = Limits(tokens=16, outputs=16, sequences=8, context=1024)  # one tile, so there is nothing to prove
MANY_ROWS = FEW_ROWS._replace(tokens=1024, outputs=1024)


@pytest.fixture(params=["gpu", "engine_gpu"], ids=["ampere", "hopper"])
def either_gpu(request):
    return request.getfixturevalue(request.param)


def random_experts(storage, mixture, *, biases=False):
    shapes = (mixture.inner, mixture.width), (mixture.inner, mixture.width), (mixture.width, mixture.inner)
    return [
        ExpertWeights(
            *(random_weight(storage, 3 * expert + part, *shape) for part, shape in enumerate(shapes)),
            tuple(torch.from_numpy(activations(expert + part, 1, shape[0])[0]) for part, shape in enumerate(shapes))
            if biases
            else None,
        )
        for expert in range(mixture.experts)
    ]


def mix(kernels, layer, x, logits, shared=None):
    own_logits = kernels.buffer(Rows.TOKENS, logits.shape[1], float32=True)
    kernels.write(own_logits, torch.from_numpy(logits))
    own_shared = None if shared is None else filled(kernels, shared)
    return apply(
        kernels, x, x.shape[1], lambda rows, out: kernels.mix_experts(rows, own_logits, layer, own_shared, out)
    )


class TestExact(ExactProductSuite):
    row_counts = (13,)

    @pytest.fixture
    def kernels(self, either_gpu):
        return GpuKernels(either_gpu, "bfloat16", FEW_ROWS, exact=True)

    def test_large_sums_keep_their_last_bit_whatever_their_signs(self, kernels):
        """A tensor core cuts its terms below the largest one, and here the accumulator nears 2**24."""
        random = np.random.default_rng(0)
        x, codes = random.integers(2040, 2048, (16, 64)), random.integers(-128, -124, (64, 64))
        x[:, 0], x[8:, 48:], codes[32:, 40:] = 2047, random.integers(-3, 4, (8, 16)), random.integers(-1, 2, (32, 24))
        x[::2, 32:] *= -1
        weight = Quantized("int8", torch.from_numpy(codes).to(torch.int8), 64, torch.ones(64, 1))
        assert np.array_equal(linear(kernels, x.astype("f4"), [weight]), x @ codes.T)

    @pytest.mark.parametrize(
        ("activation", "storage"), [("silu", "16 bits"), ("gelu_tanh", "int4 with zeros and an order")]
    )
    def test_gated_has_the_specified_bits(self, kernels, activation, storage):
        gate, up = (random_weight(storage, seed, 41, 70) for seed in (0, 1))
        matrix, x = (
            kernels.gated_matrix(gate, up),
            activations(0, 15, 70) * np.geomspace(0.01, 9, 15, dtype="f4")[:, None],
        )
        found = apply(kernels, x, 41, lambda source, out: kernels.gated(source, matrix, activation, out))
        assert_same(found, rowwise.activate(products.linear(x, gate), products.linear(x, up), activation))


@pytest.mark.parametrize(("kind", "group"), [("int8", 16), ("int4", 16), ("fp4", 64)])
def test_the_other_groups_and_weights_in_several_slabs(engine_gpu, monkeypatch, kind, group):
    monkeypatch.setattr("reprise_kernels.gpu.quantized_storage.SLAB", 64)
    codes = random_weight("mxfp4" if kind == "fp4" else kind, 0, 100, 150).codes.T  # so not contiguous
    scales = torch.from_numpy(activations(1, 150, -(-100 // group))).half()
    zeros = None if kind == "fp4" else codes[:, : scales.shape[1]]
    weight, x = Quantized(kind, codes, group, scales, zeros, scales[:, 0].float()), activations(2, 3, 100)
    assert_same(
        linear(GpuKernels(engine_gpu, "float16", FEW_ROWS, exact=True), x, [weight]), products.linear(x, weight)
    )


def test_every_tile_has_the_specified_bits(gpu, monkeypatch):
    kernels, weight = GpuKernels(gpu, "bfloat16", MANY_ROWS, exact=True), random_weight("int8", 0, 130, 100)
    x = activations(0, 131, 100)
    for tile in tiling.quantized_tiles(kernels.matrix([weight])[0].quantization):
        monkeypatch.setattr(matmul, "choose_tile", lambda *_, tile=tile: tile._replace(stages=3))
        assert_same(linear(kernels, x, [weight]), products.linear(x, weight))


@pytest.mark.parametrize(
    ("case", "storage"), list(zip(CASES, ["16 bits", "int8 with zeros", "int4", "nvfp4", "mxfp4"], strict=True))
)
def test_experts_have_the_specified_bits(gpu, case, storage):
    mixture, options = CASES[case]
    kernels, weights = (
        GpuKernels(gpu, "bfloat16", FEW_ROWS, exact=True),
        random_experts(storage, mixture, biases="biases" in options),
    )
    scales = activations(3, 1, mixture.experts)[0] if "scales" in options else None
    x, logits = activations(0, 16, mixture.width) / 4, activations(1, 16, mixture.experts + ("shared" in options)) / 8
    logits[8:] = logits[8:].round()  # ties
    logits[0, 1], logits[1, 0], logits[2], logits[3, 1], x[4, 7] = np.nan, np.inf, -np.inf, -np.inf, np.inf
    shared = activations(2, 16, mixture.width) if "shared" in options else None
    layer = kernels.experts(mixture, iter(weights), None if scales is None else torch.from_numpy(scales))
    with np.errstate(invalid="ignore"):
        expected = experts.mix_experts(x, logits, mixture, weights, scales, shared)
    assert np.isnan(expected).all(1).nonzero()[0].tolist() == [0, 1, 2, 4]
    assert_same(mix(kernels, layer, x, logits, shared), expected)


@pytest.mark.parametrize("storage", ["16 bits", *STORAGES])
def test_a_matrix_stays_packed(engine_gpu, storage):
    kernels = GpuKernels(engine_gpu, "bfloat16", FEW_ROWS, exact=storage != "fp8")
    [run] = kernels.matrix([random_weight(storage, 0, 256, 1024)])
    size = sum(field.nbytes for field in (*run, *run.quantization) if torch.is_tensor(field))
    assert size <= (0.32 if "4" in storage else 0.55) * 2 * 256 * 1024


def test_a_graph_replays_the_rounding_and_the_products(gpu):
    kernels, mixture = GpuKernels(gpu, "bfloat16", FEW_ROWS, exact=True), Mixture(3, 2, 70, 140, "silu", True)
    weight, weights = random_weight("int8", 0, 3, 70), random_experts("int4", mixture)
    router, layer = kernels.matrix([weight]), kernels.experts(mixture, weights)
    x, logits, out = (kernels.buffer(Rows.TOKENS, width) for width in (70, 3, 70))

    def forward():
        kernels.linear(x, router, logits)
        kernels.mix_experts(x, logits, layer, None, out)

    for count in (2, 9):  # the second step is a replay
        rows = activations(count, count, 70)
        kernels.write(x, torch.from_numpy(rows))
        kernels.run(plain_step([Piece([0] * count)], []), forward)
        assert_same(kernels.read(out), experts.mix_experts(rows, products.linear(rows, weight), mixture, weights))
    assert forward in kernels._graphs


@pytest.mark.parametrize("storage", ["int8", "fp8"])
def test_a_gpu_whose_quantised_tiles_differ_is_refused_though_its_others_agree(gpu, storage):
    def flip_a_bit(name, arguments):
        if name == "matmul_kernel" and arguments["HEIGHT"] == 32 and arguments["GROUP"] == 64:
            arguments["out"].view(torch.int32)[9, 4] ^= 1

    kernels = GpuKernels(watched(gpu, flip_a_bit), "bfloat16", FEW_ROWS._replace(tokens=32), exact=storage == "int8")
    x, outputs = activations(0, 1, 64), 64 * gpu.chip.processors
    linear(kernels, x, [random_weight("int4" if storage == "int8" else "16 bits", 0, outputs, 64)])
    with pytest.raises(DeviceError, match=r"the matmul's .* give different sums"):
        linear(kernels, x, [random_weight(storage, 0, outputs, 64)])


class TestFp8:
    @pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
    def test_every_code_is_widened_exactly(self, either_gpu, dtype):
        kernels, weight = GpuKernels(either_gpu, dtype, FEW_ROWS), random_weight("fp8", 0, 256, 64)
        codes = weight.codes.view(torch.uint8)
        codes[:], weight.scales[:] = 0, 1
        codes[range(256), torch.arange(256) * 7 % 64] = torch.arange(256, dtype=torch.uint8)
        assert_same(linear(kernels, np.ones((1, 64), "f4"), [weight])[0], weight.codes.float().sum(1).numpy())

    def test_it_is_right_and_row_invariant_between_16_bit_parts(self, either_gpu):
        kernels = GpuKernels(either_gpu, "bfloat16", FEW_ROWS._replace(tokens=64))
        parts = [random_weight(storage, seed, 45, 203) for seed, storage in enumerate(["16 bits", "fp8", "16 bits"])]
        x, bias = torch.from_numpy(activations(0, 40, 203)).bfloat16().float(), torch.arange(135.0)
        whole = linear(kernels, x.numpy(), parts, bias)
        expected = reference.linear(x, torch.cat([parts[0], parts[1].dequantized(), parts[2]]), bias).numpy()
        assert np.abs(whole - expected).max() < 1e-5 * np.abs(expected).max()
        assert_same(linear(kernels, x[-3:].numpy(), parts, bias), whole[-3:])

    def test_embed_gives_the_dequantised_rows(self, gpu):
        kernels, weight = GpuKernels(gpu, "bfloat16", FEW_ROWS), random_weight("fp8", 0, 50, 70)
        weight.codes.view(torch.uint8)[49, 3] = 255
        matrix, out = kernels.matrix([weight]), kernels.buffer(Rows.TOKENS, 70, float32=True)
        kernels.run(plain_step([Piece([49, 0, 33])], []), lambda: kernels.embed(matrix, 1.5, out))
        assert_same(kernels.read(out), weight.dequantized()[[49, 0, 33]].numpy() * 1.5)

    def test_experts_are_right_and_row_invariant(self, gpu):
        kernels, mixture = (
            GpuKernels(gpu, "bfloat16", FEW_ROWS._replace(tokens=64)),
            Mixture(3, 2, 70, 41, "silu", True),
        )
        weights = random_experts("fp8", mixture)
        x, logits = torch.from_numpy(activations(0, 40, 70) / 8).bfloat16().float(), activations(1, 40, 3)
        layer = kernels.experts(mixture, iter(weights))
        whole = mix(kernels, layer, x.numpy(), logits)
        plain = [ExpertWeights(*(weight.dequantized() for weight in expert[:3])) for expert in weights]
        expected = reference.mix_experts(x, torch.from_numpy(logits), mixture, plain).numpy()
        assert np.abs(whole - expected).max() < 2**-7 * np.abs(expected).max()
        assert_same(mix(kernels, layer, x[-3:].numpy(), logits[-3:]), whole[-3:])

    def test_integers_are_refused_without_their_numerics(self, gpu):
        with pytest.raises(ValueError, match="only under exact-1"):
            GpuKernels(gpu, "bfloat16", FEW_ROWS).matrix([random_weight("int4", 0, 4, 64)])
