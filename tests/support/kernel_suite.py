"""What every back end's kernels must do. A subclass says how to open the device, and how close it is."""

import numpy as np
import pytest
import torch

from reprise_kernels import reference
from reprise_kernels.interface import NOT_FINITE, NOTHING_ALLOWED, Heads, KVGroup, Limits, QkvOptions, Rows
from reprise_kernels.steps import Piece, plain_step

LIMITS = Limits(tokens=256, outputs=256, sequences=8, context=1024)


def noise(seed, *shape):
    """Random values that both 16-bit formats hold exactly."""
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 32).round().clamp(-127, 127) / 32


def same_bits(a, b):
    return torch.equal(a.cpu().view(torch.int32), b.cpu().view(torch.int32))


def sample(kernels, logits, **sampling):
    buffer = kernels.buffer(Rows.OUTPUTS, logits.shape[1], float32=True)
    kernels.write(buffer, logits)
    step = plain_step([Piece([0] * len(logits), range(16))], **sampling)
    return kernels.run(step, lambda: kernels.sample(buffer)), step.sampling


class Layer:
    """One layer's attention, fed with rows of queries, keys and values, over a cache that starts full of NaN."""

    def __init__(
        self, kernels, heads, *, window=0, pairs=None, norms=False, places=256, sinks=False, scaled=False, **options
    ):
        self.kernels, self.heads, self.window = kernels, heads, window
        self.sinks = noise(6, heads.query) * 2 if sinks else None
        self.sinks_table = kernels.table(self.sinks) if sinks else None
        self.scales = noise(7, LIMITS.context) / 4 + 1 if scaled else None
        self.options = QkvOptions(**options, query_scales=kernels.table(self.scales) if scaled else None)
        self.width = (heads.query + (len(self.options.parts) - 1) * heads.kv) * heads.size
        angles = noise(1, LIMITS.context, heads.size // 2 if pairs is None else pairs)
        self.angles = torch.stack([angles.cos(), angles.sin()], 1)
        self.norms = (noise(2, heads.size) / 8 + 1, noise(3, heads.size) / 8 + 1) if norms else None
        self.blocks = list(range(-(-places // kernels.block_size)))
        self.cache = kernels.cache([KVGroup(2, heads)], len(self.blocks))
        self.qkv = kernels.buffer(Rows.TOKENS, self.width)
        self.out = kernels.buffer(Rows.TOKENS, heads.query * heads.size)
        self.rotary = kernels.table(self.angles) if pairs != 0 else None
        self.tables = tuple(map(kernels.table, self.norms)) if norms else None
        for first in range(0, places, LIMITS.tokens):
            count = min(places - first, LIMITS.tokens)
            kernels.write(self.qkv, torch.full((count, self.width), torch.nan))
            kernels.run(plain_step([Piece([0] * count, self.blocks, first)], []), self.store)

    def store(self):
        self.kernels.copy_slots(self.cache)
        self.kernels.rotate_store(self.qkv, self.cache, 1, self.rotary, self.tables, 1e-5, self.options)

    def forward(self):
        self.store()
        self.kernels.attend(self.qkv, self.cache, 1, 0.2, self.window, self.out, self.sinks_table)

    def run(self, rows, *pieces, copies=()):
        self.kernels.write(self.qkv, rows)
        self.kernels.run(plain_step(pieces, [], copies), self.forward)
        return self.kernels.read(self.out).cpu()

    def expected(self, rows):
        heads = self.heads
        rows = rows.view(len(rows), -1, heads.size)
        q, k, v = rows[:, : heads.query], rows[:, heads.query :][:, : heads.kv], rows[:, -heads.kv :]
        if self.options.norms_values:
            v = reference.rms_norm(v, 1, 1e-5)
        if self.norms:
            q, k = (reference.rms_norm(x, weight, 1e-5) for x, weight in zip((q, k), self.norms, strict=True))
        angles = self.angles[: len(rows)]
        if self.options.pairs_halves:  # the other pairs turn by no angle
            still = torch.tensor([[1.0], [0.0]]).expand(len(rows), 2, heads.size // 2 - angles.shape[2])
            angles = torch.cat([angles, still], 2)
        q, k = (reference.rotate(x, angles) for x in (q, k))
        if self.scales is not None:
            q = q * self.scales[: len(rows), None, None]
        return reference.attend(q, k, v, 0.2, self.window, self.sinks).flatten(1)


class KernelSuite:
    dtype = torch.bfloat16
    tolerance = 1e-5  # of the largest value
    attention_tolerance = 2e-3  # which rounds keys to 16 bits
    row_counts = (1, 2, 3, 4, 5, 6, 7, 13, 64, 193)
    draw_rows = 200

    def open(self, limits):
        raise NotImplementedError

    @pytest.fixture
    def kernels(self):
        return self.open(LIMITS)

    def close_to(self, found, expected, tolerance=None):
        assert found.shape == expected.shape
        assert (found.cpu() - expected).abs().max() <= (tolerance or self.tolerance) * expected.abs().max()

    def check_rowwise(self, kernels, x, width, call, expected):
        """The kernel is right, and a row's bits are the same in any company and at any place."""
        source, out = kernels.buffer(Rows.TOKENS, x.shape[1]), kernels.buffer(Rows.TOKENS, width)

        def forward():
            call(source, out)

        def run(rows):
            kernels.write(source, rows)
            kernels.run(plain_step([Piece([0] * len(rows), range(16))], []), forward)
            return kernels.read(out)

        whole = run(x)
        self.close_to(whole, expected)
        for count in self.row_counts[:-1]:
            assert same_bits(run(x[-count:]), whole[-count:]), count

    @pytest.mark.parametrize(("columns", "depth", "biased"), [(1, 1, False), (45, 70, True), (130, 259, False)])
    def test_linear_is_right_and_row_invariant(self, kernels, columns, depth, biased):
        x, weight = noise(0, self.row_counts[-1], depth), noise(1, columns + 3, depth).to(self.dtype)
        bias = noise(2, columns + 3) if biased else None
        matrix = kernels.matrix([weight[:3], weight[3:]], bias)
        expected = reference.linear(x, weight, bias)
        self.check_rowwise(kernels, x, columns + 3, lambda a, b: kernels.linear(a, matrix, b), expected)

    @pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
    def test_gated_is_right_and_row_invariant(self, kernels, activation):
        x = noise(0, self.row_counts[-1], 70)
        gate, up = ((noise(seed, 41, 70) / 4).to(self.dtype) for seed in (1, 2))
        x[0] *= 16  # far into both tails
        matrix = kernels.gated_matrix(gate, up)
        expected = reference.gated(x, gate, up, activation)
        self.check_rowwise(kernels, x, 41, lambda a, b: kernels.gated(a, matrix, activation, b), expected)

    @pytest.mark.parametrize(("adds", "norms_delta"), [(False, False), (True, False), (True, True)])
    def test_add_norm_is_right_and_row_invariant(self, kernels, adds, norms_delta):
        width = 75
        delta, weight, delta_weight = noise(0, self.row_counts[-1], width), noise(1, width), noise(2, width)
        embedding = noise(3, 5, width).to(self.dtype)
        matrix, residual = kernels.matrix([embedding]), kernels.buffer(Rows.TOKENS, width, float32=True)
        tables = kernels.table(delta_weight) if norms_delta else None, kernels.table(weight)

        def call(source, out):
            kernels.embed(matrix, 1.0, residual)
            kernels.add_norm(residual, source if adds else None, *tables, 1e-3, out)

        added = embedding[0] + adds * (reference.rms_norm(delta, delta_weight, 1e-3) if norms_delta else delta)
        self.check_rowwise(kernels, delta, width, call, reference.rms_norm(added, weight, 1e-3))

    def test_embed_and_take_pick_rows(self, kernels):
        weight = noise(0, 37, 70).to(self.dtype)
        matrix = kernels.matrix([weight])
        x, out = kernels.buffer(Rows.TOKENS, 70, float32=True), kernels.buffer(Rows.OUTPUTS, 70, float32=True)

        def forward():
            kernels.embed(matrix, 2.0, x)
            kernels.take(x, out)

        kernels.run(plain_step([Piece(range(36, -1, -1), range(3))], [0, 9, 20, 36]), forward)
        assert torch.equal(kernels.read(out).cpu(), 2 * weight[[36, 27, 16, 0]].float())

    @pytest.mark.parametrize(
        ("heads", "options"),
        [
            (Heads(9, 3, 64), {}),
            (Heads(2, 2, 24), {"window": 21, "pairs": 9, "norms": True}),
            (Heads(7, 1, 128), {"window": 3, "pairs": 0}),
        ],
    )
    def test_attention_is_right_however_it_is_chunked_and_paged(self, kernels, heads, options):
        layer = Layer(kernels, heads, places=512, **options)
        rows, other = noise(4, 150, layer.width), noise(5, 4, layer.width)
        half = len(layer.blocks) // 2
        whole = layer.run(rows, Piece([0] * 150, layer.blocks))
        self.close_to(whole, layer.expected(rows), self.attention_tolerance)
        scattered, cached = layer.blocks[: half - 1 : -1], 0
        for count in (1, 14, 2, 17, 1, 92, 1, 22):
            pieces = Piece([0] * 4, layer.blocks), Piece([0] * count, scattered, cached)
            found = layer.run(torch.cat([other, rows[cached : cached + count]]), *pieces)
            assert same_bits(found[4:], whole[cached : cached + count]), cached
            cached += count

    @pytest.mark.parametrize(
        ("heads", "options"),
        [
            (Heads(4, 2, 24), {"window": 5, "sinks": True, "scaled": True, "norms_values": True}),
            (Heads(2, 1, 512), {"parts": "qk", "norms": True, "norms_values": True, "pairs": 64, "pairs_halves": True}),
        ],
    )
    def test_attentions_options_are_right_and_decode_as_they_prefill(self, kernels, heads, options):
        layer = Layer(kernels, heads, places=32, **options)
        rows = noise(4, 19, layer.width)
        whole = layer.run(rows, Piece([0] * 19, layer.blocks))
        self.close_to(whole, layer.expected(rows), self.attention_tolerance)
        assert same_bits(layer.run(rows[-1:], Piece([0], layer.blocks, 18)), whole[-1:])

    def test_queries_alone_read_what_another_layer_stored(self, kernels):
        layer = Layer(kernels, Heads(4, 2, 24), norms=True, places=32)
        rows, piece = noise(4, 19, layer.width), Piece([0] * 19, layer.blocks)
        expected = layer.run(rows, piece)
        layer.qkv, layer.options = kernels.buffer(Rows.TOKENS, 4 * 24), QkvOptions("q")
        kernels.write(layer.qkv, rows[:, : 4 * 24])
        kernels.write(layer.out, torch.zeros(19, 4 * 24))
        kernels.run(plain_step([piece], []), lambda: layer.forward())  # a new pass, not the recorded one
        assert same_bits(kernels.read(layer.out), expected)

    def test_add_norm_scales_the_sum_and_copies_it_if_there_is_no_weight(self, kernels):
        x, delta = noise(0, 5, 75), noise(1, 5, 75)
        residual, change, out = (kernels.buffer(Rows.TOKENS, 75, float32=True) for _ in range(3))
        kernels.write(residual, x)
        kernels.write(change, delta)
        step = plain_step([Piece([0] * 5, [0])], [])
        kernels.run(step, lambda: kernels.add_norm(residual, change, None, None, 1e-5, out, 0.75))
        for buffer in (residual, out):
            assert torch.equal(kernels.read(buffer).cpu(), (x + delta) * 0.75)

    def test_soft_cap_is_right_and_hides_nothing_that_is_not_finite(self, kernels):
        x = noise(0, 3, 2100) * torch.tensor([[0.01], [20], [5000]])
        x[0, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
        logits = kernels.buffer(Rows.OUTPUTS, 2100, float32=True)
        kernels.write(logits, x)
        kernels.run(plain_step([Piece([0] * 3, [0])]), lambda: kernels.soft_cap(logits, 30))
        expected = torch.where(x.isfinite(), 30 * torch.tanh(x / 30), torch.nan)
        torch.testing.assert_close(kernels.read(logits).cpu(), expected, atol=1e-5, rtol=0, equal_nan=True)

    @pytest.mark.parametrize("window", [0, 2, 19])
    def test_a_tree_node_has_the_bits_of_its_path_and_copies_commit_it(self, kernels, window):
        layer = Layer(kernels, Heads(4, 2, 16), window=window)
        parents = [-1, 0, 0, 1, 2, 2, 0, 4, 3, 7, 9, 1, 5, 10, 6, 13, 8, 15, 0, 17]
        prefix, nodes = noise(4, 29, layer.width), noise(5, len(parents) + 1, layer.width)
        nodes[12] = torch.nan  # a leaf, which nothing else may see
        blocks, half = layer.blocks, len(layer.blocks) // 2
        layer.run(prefix, Piece([0] * 29, blocks))
        tree = layer.run(nodes[:-1], Piece([0] * len(parents), blocks, 29, parents))
        for leaf in (11, 14, 16, 18, 19):
            path = [leaf]
            while parents[path[0]] >= 0:
                path.insert(0, parents[path[0]])
            rows = torch.cat([prefix, nodes[path], nodes[-1:]])
            plain = layer.run(rows, Piece([0] * len(rows), blocks[half:]))
            assert same_bits(tree[path], plain[29:-1]), leaf
        copies = [(29 + node, 29 + depth) for depth, node in enumerate(path) if node != depth]
        assert same_bits(layer.run(nodes[-1:], Piece([0], blocks, 29 + len(path)), copies=copies), plain[-1:])

    @pytest.mark.parametrize("other", [Heads(2, 1, 16), Heads(2, 1, 40)], ids=["one-size", "two-sizes"])
    def test_groups_share_one_pool_of_blocks_and_have_the_bits_of_caches_of_their_own(self, kernels, other):
        layers, parents = [Layer(kernels, Heads(4, 2, 16), places=32), Layer(kernels, other, places=32)], [-1, 0, 0]
        inputs = [noise(seed, 22, layer.width) for seed, layer in enumerate(layers)]
        path = [*range(19), 20, 21]  # the second of two drafted tokens is accepted
        expected = []
        for layer, rows in zip(layers, inputs, strict=True):
            layer.cache = kernels.cache([KVGroup(2, layer.heads)], 2)
            expected.append(layer.run(rows[path], Piece([0] * 21, [0, 1]))[-1:])
        cache = kernels.cache([KVGroup(3, layers[0].heads), KVGroup(2, other)], 4)

        def forward():
            kernels.copy_slots(cache)
            for layer, index in zip(layers, (2, 4), strict=True):
                kernels.rotate_store(layer.qkv, cache, index, layer.rotary, None, 1e-5)
            for layer, index in zip(layers, (2, 4), strict=True):
                kernels.attend(layer.qkv, cache, index, 0.2, 0, layer.out)

        def run(rows, piece, copies):
            for layer, values in zip(layers, inputs, strict=True):
                kernels.write(layer.qkv, values[rows])
            kernels.run(plain_step([piece], [], groups=2)._replace(copies=np.int32(copies).reshape(-1, 3)), forward)

        run(slice(18), Piece([0] * 18, [0, 1]), [])
        run(slice(18, 21), Piece([0] * 3, [0, 1], 18, parents), [])
        run(slice(21, 22), Piece([0], [0, 1], 20), [(0, 2 * 16 + 4, 2 * 16 + 3), (1, 3 * 16 + 4, 3 * 16 + 3)])
        for layer, wanted in zip(layers, expected, strict=True):
            assert same_bits(kernels.read(layer.out), wanted)

    @pytest.mark.parametrize("vocabulary", [5, 333, 2100])
    def test_mixed_draws_match_the_reference(self, kernels, vocabulary):
        random, rows = np.random.default_rng(vocabulary), self.draw_rows
        logits = (noise(0, rows, vocabulary) * 4).round() / 2  # with many ties
        edits = [random.permutation(vocabulary)[: random.choice([0, 0, 4, 40])] for _ in range(rows)]
        count = sum(map(len, edits))
        columns = [0, 3, -1, -np.inf], [1, 2, 0.5], [0, 0.5, -1]
        sampler_output, sampling = sample(
            kernels,
            logits,
            seeds=random.integers(0, 2**63, rows),
            indices=random.integers(0, 5000, rows),
            temperature=random.choice([0, 1e-30, 0.3, 1, 1, 100], rows),
            top_k=random.choice([0, 0, 1, 3, 50, 10**6], rows),
            top_p=random.choice([1, 1, 1e-9, 0.313, 0.907], rows),
            min_p=random.choice([0, 0, 0, 0.05, 1], rows),
            logprobs=random.choice([-1, 0, 1, 20], rows),
            edit_starts=np.cumsum([0, *map(len, edits)]),
            edit_tokens=np.concatenate(edits),
            edit_values=np.stack([random.choice(column, count) for column in columns], 1),
            mask_rows=random.choice([-1, -1, 0, 1], rows),
            masks=random.integers(-(2**31), 2**31, (2, -(-vocabulary // 32))),
        )
        assert sampler_output.tokens.tolist() == [reference.pick(logits[row], sampling, row) for row in range(rows)]
        logprobs = logits.double().log_softmax(1)
        for row in np.flatnonzero((sampling.logprobs >= 0) & (sampler_output.tokens >= 0)):
            assert sampler_output.logprobs[row] == pytest.approx(
                logprobs[row, sampler_output.tokens[row]].item(), abs=1e-5
            )
            best = logprobs[row].sort(descending=True, stable=True)
            wanted = min(sampling.logprobs[row], vocabulary)
            assert sampler_output.top_tokens[row, :wanted].tolist() == best.indices[:wanted].tolist()
            assert sampler_output.top_logprobs[row, :wanted] == pytest.approx(best.values[:wanted].numpy(), abs=1e-5)

    def test_a_row_without_a_token_to_pick_says_why(self, kernels):
        logits = noise(0, 6, 70)
        logits[1, 69], logits[2, 0], logits[3, 33] = torch.nan, torch.inf, -torch.inf
        masks = [[0, 0, 0], [0, 0, 1 << 5]]
        sampler_output, _ = sample(
            kernels, logits, temperature=[0, 1, 0, 1, 1, 1], mask_rows=[0, -1, -1, -1, 0, 1], masks=masks
        )
        assert sampler_output.tokens.tolist() == [
            NOTHING_ALLOWED,
            NOT_FINITE,
            NOT_FINITE,
            NOT_FINITE,
            NOTHING_ALLOWED,
            69,
        ]
