"""A back end under exact-1 has the bits of the specification. A subclass opens the device.

The products alone have their own suite, in `quantized.py`.
"""

import numpy as np
import pytest
import torch

from reprise_kernels.exact import attention, delta_net, experts, products, rowwise, sampler
from reprise_kernels.interface import NOT_FINITE, NOTHING_ALLOWED, DeltaHeads, Heads, QkvOptions, Rows
from reprise_kernels.steps import Piece, plain_step
from tests.support import delta_suite, expert_suite, kernel_suite
from tests.support.kernel_suite import LIMITS, sample


def normal(seed, *shape):
    """Values that use all of float32's bits, so that any other order of a sum shows."""
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_same(found, expected):
    """But for a NaN's payload and a zero's sign, which are not specified."""
    np.testing.assert_array_equal(found.cpu().numpy() if torch.is_tensor(found) else found, expected, strict=True)


def filled(kernels, values, rows=Rows.TOKENS):
    buffer = kernels.buffer(rows, values.shape[1])
    kernels.write(buffer, torch.from_numpy(values))
    return buffer


def run_rows(kernels, count, forward):
    kernels.run(plain_step([Piece([0] * count, range(16))]), forward)


class Layer(kernel_suite.Layer):
    """Takes and gives numpy arrays. Its cache starts full of NaN."""

    def run(self, rows, *pieces, outputs=False):
        """A GPU takes a step whose rows are all outputs to be decoding."""
        self.kernels.write(self.qkv, torch.from_numpy(rows))
        self.kernels.run(plain_step(pieces, None if outputs else []), lambda: self.forward())  # never recorded
        return self.kernels.read(self.out).cpu().numpy()

    def expected(self, rows):
        def host(table):
            return None if table is None else table.numpy()

        heads, parts = self.heads, rows.reshape(len(rows), -1, self.heads.size)
        qkv = parts[:, : heads.query], parts[:, heads.query :][:, : heads.kv], parts[:, -heads.kv :]
        rotary, norms = None if self.rotary is None else host(self.angles), self.norms and tuple(map(host, self.norms))
        qkv = attention.rotate_store(*qkv, rotary, norms, 1e-5, self.options._replace(query_scales=host(self.scales)))
        return attention.attend(*qkv, 0.2, self.window, host(self.sinks)).reshape(len(rows), -1)


def path_to(leaf, parents):
    return [] if leaf < 0 else [*path_to(parents[leaf], parents), leaf]


class ExactSuite:
    draw_rows = 60

    def open(self, limits):
        raise NotImplementedError

    @pytest.fixture
    def kernels(self):
        return self.open(LIMITS)

    @pytest.fixture(autouse=True)
    def _overflow_is_specified(self):
        with np.errstate(all="ignore"):
            yield

    @pytest.mark.parametrize(
        ("width", "adds", "norms_delta", "norms"),
        [(75, True, True, True), (1, False, False, True), (1104, True, False, True), (20, True, False, False)],
    )
    def test_add_norm(self, kernels, width, adds, norms_delta, norms):
        x, delta, weights = normal(0, 19, width), normal(1, 19, width), normal(2, 2, width)
        x[1] *= 1e-21  # its squares are denormal
        x[2, 0], x[3, -1], x[4] = np.nan, np.inf, 0
        given = delta if adds else None, weights[0] if norms_delta else None, weights[1] if norms else None
        residual, change, out = filled(kernels, x), filled(kernels, delta), kernels.buffer(Rows.TOKENS, width)
        tables = [None if one is None else kernels.table(torch.from_numpy(one)) for one in given[1:]]
        run_rows(kernels, 19, lambda: kernels.add_norm(residual, change if adds else None, *tables, 1e-42, out, 0.3))
        for buffer, expected in zip((residual, out), rowwise.add_norm(x, *given, 1e-42, 0.3), strict=True):
            assert_same(kernels.read(buffer), expected)

    @pytest.mark.parametrize("function", ["sigmoid", "silu", "gelu_tanh"])
    def test_apply_gate(self, kernels, function):
        gates, x = normal(0, 4, 333) * np.float32([[1e-3], [1], [8], [70]]), normal(1, 4, 333)
        gates[0, :3] = np.nan, np.inf, -np.inf
        gate, buffer = filled(kernels, gates), filled(kernels, x)
        run_rows(kernels, 4, lambda: kernels.apply_gate(gate, function, buffer))
        assert_same(kernels.read(buffer), rowwise.apply_gate(gates, function, x))

    @pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
    def test_a_gated_mlps_activation(self, kernels, activation):
        x = normal(0, 3, 70) * np.float32([[0.01], [0.3], [9]])
        gate, up = (torch.from_numpy(normal(seed, 41, 70)).bfloat16() for seed in (1, 2))
        source, matrix, out = filled(kernels, x), kernels.gated_matrix(gate, up), kernels.buffer(Rows.TOKENS, 41)
        run_rows(kernels, 3, lambda: kernels.gated(source, matrix, activation, out))
        assert_same(kernels.read(out), rowwise.activate(products.linear(x, gate), products.linear(x, up), activation))

    @pytest.mark.parametrize("case", expert_suite.CASES)
    def test_routed_experts(self, case):
        (mixture, options), kernels = expert_suite.CASES[case], self.open(delta_suite.LIMITS._replace(tokens=16))
        block = expert_suite.Block(kernels, mixture, torch.bfloat16, **options)
        x, shared, logits = normal(0, 7, mixture.width), normal(1, 7, mixture.width), normal(2, 7, block.logits.width)
        logits[0], logits[1, 1], x[2, 3] = logits[0].round(), np.nan, np.inf
        for buffer, values in ((block.x, x), (block.shared, shared), (block.logits, logits)):
            kernels.write(buffer, torch.from_numpy(values))
        run_rows(kernels, 7, block.forward)
        scales, shared = None if block.scales is None else block.scales.numpy(), shared if block.has_shared else None
        assert_same(kernels.read(block.out), experts.mix_experts(x, logits, mixture, block.weights, scales, shared))

    @pytest.mark.parametrize("cap", [30, 7.3])
    def test_soft_cap(self, kernels, cap):
        x = normal(0, 3, 2100) * np.float32([[0.01], [20], [5000]])
        x[0, :3] = np.nan, np.inf, -np.inf
        logits = filled(kernels, x, Rows.OUTPUTS)
        run_rows(kernels, 3, lambda: kernels.soft_cap(logits, cap))
        assert_same(kernels.read(logits), rowwise.soft_cap(x, cap))

    @pytest.mark.parametrize(
        ("heads", "length", "options"),
        [
            (Heads(3, 1, 32), 150, {}),
            (Heads(2, 2, 24), 70, {"window": 21, "pairs": 9, "norms": True}),
            (Heads(4, 2, 5), 30, {"window": 5, "pairs": 0, "sinks": True, "scaled": True, "norms_values": True}),
            (Heads(2, 1, 256), 20, {"parts": "qk", "norms": True, "pairs": 32, "pairs_halves": True, "sinks": True}),
        ],
    )
    def test_attention_in_chunks_and_decoding_beside_another_sequence(self, kernels, heads, length, options):
        layer = Layer(kernels, heads, places=176, **options)
        rows, other, blocks = normal(0, length, layer.width), normal(1, 2, layer.width), layer.blocks[:0:-1]
        expected, cached = layer.expected(rows), 0
        for count in (length - 12, 1, 7, 4):
            pieces, chunk = (Piece([0, 0], [0]), Piece([0] * count, blocks, cached)), slice(cached, cached + count)
            found = layer.run(np.concatenate([other, rows[chunk]]), *pieces, outputs=count != 7 and cached > 0)
            assert_same(found[2:], expected[chunk])
            cached += count

    def test_queries_alone_read_what_another_layer_stored(self, kernels):
        layer = Layer(kernels, Heads(4, 2, 24), norms=True, places=32)
        rows, piece = normal(0, 19, layer.width), Piece([0] * 19, layer.blocks)
        layer.run(rows, piece)
        rows[:, : 4 * 24] = normal(1, 19, 4 * 24)
        expected = layer.expected(rows)
        layer.qkv, layer.options = kernels.buffer(Rows.TOKENS, 4 * 24), QkvOptions("q")
        assert_same(layer.run(rows[:, : 4 * 24], piece), expected)

    @pytest.mark.parametrize(
        ("group", "cached", "window", "outputs"), [(2, 125, 0, False), (2, 13, 3, True), (1, 29, 19, False)]
    )
    def test_each_node_of_a_tree_has_the_bits_of_its_path(self, kernels, group, cached, window, outputs):
        layer = Layer(kernels, Heads(group, 1, 16), window=window, places=160)
        parents = [-1, 0, 0, 1, 2, 2, 0, 4, 3, 7, 9, 1, 5, 10]
        prefix, nodes = normal(0, cached, layer.width), normal(1, len(parents), layer.width)
        nodes[12] = np.nan  # a leaf, which nothing else may see
        layer.run(prefix, Piece([0] * cached, layer.blocks))
        tree = layer.run(nodes, Piece([0] * len(parents), layer.blocks, cached, parents), outputs=outputs)
        for leaf in set(range(len(parents))) - set(parents):
            path = path_to(leaf, parents)
            assert_same(tree[path], layer.expected(np.concatenate([prefix, nodes[path]]))[cached:])

    def test_the_cache_rounds_to_float16_and_saturates(self, kernels):
        layer = Layer(kernels, Heads(1, 1, 16), window=2, pairs=0, places=16)
        rows = normal(0, 12, layer.width)
        rows[:, 32:] *= np.logspace(-9, 7, 16, dtype=np.float32)  # values from under a denormal to over the range
        rows[3, 32:36] = 65519.9, 65520, 1 + 2**-11, 1 + 3 * 2**-11
        rows[:, 0], rows[:, 16] = rows[:, 0] * 1e-4, rows[:, 16] * 1e5  # keys that saturate
        expected = layer.expected(rows)
        assert np.isfinite(expected).all()
        assert_same(layer.run(rows, Piece([0] * 12, layer.blocks)), expected)

    @pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
    def test_what_is_not_finite_reaches_exactly_the_tokens_that_attend_to_it(self, kernels, fault):
        layer = Layer(kernels, Heads(1, 1, 16), window=4, pairs=0, places=32)
        rows = normal(0, 24, layer.width)
        rows[2, 5] = rows[7, 16 + 5] = rows[14, 32 + 5] = fault  # a query, a key and a value
        found, expected = layer.run(rows, Piece([0] * 24, layer.blocks)), layer.expected(rows)
        spoilt = np.isnan(found).any(axis=1)
        assert np.flatnonzero(spoilt).tolist() == [2, *range(7, 11), *range(14, 18)]
        assert_same(np.isnan(expected).any(axis=1), spoilt)
        assert_same(found[~spoilt], expected[~spoilt])

    @pytest.mark.parametrize("heads", [delta_suite.SMALL, DeltaHeads(2, 2, 100, 24, 2)], ids=["small", "two-strips"])
    def test_delta_net_over_a_prefill_a_tree_and_its_replay(self, heads):
        layer = delta_suite.Layer(self.open(delta_suite.LIMITS), heads)
        rows, parents = normal(0, 9, layer.width), [-1, 0, 1, 1, 2]
        rows[:2, heads.channels + heads.value : heads.inputs] = [[-96], [96]]  # softplus's ends

        def check(found, path):
            assert_same(found, delta_net.delta_net(rows[path], heads, layer.weights, 1e-5)[-len(found) :])

        def run(own, *pieces, **more):
            return layer.run(torch.from_numpy(rows[own]), *pieces, **more)

        check(run(slice(3), delta_suite.piece(3)), [0, 1, 2])
        tree = run(slice(3, 8), delta_suite.piece(5, 3, parents=parents, drafted=3), outputs=range(1, 5))
        check(tree[[0, 1, 2, 4]], [0, 1, 2, 3, 4, 5, 7])
        check(tree[[3]], [0, 1, 2, 3, 4, 6])
        replay = {"replay_reads": [0], "replay_starts": [0, 1], "replay_outputs": [2], "replay_writes": [0]}
        check(run(slice(8, 9), delta_suite.piece(1, 6), **replay), [0, 1, 2, 3, 4, 6, 8])

    @pytest.mark.parametrize("vocabulary", [5, 333, 4200])
    def test_draws_and_log_probabilities(self, kernels, vocabulary):
        random, rows = np.random.default_rng(vocabulary), self.draw_rows
        logits = normal(0, rows, vocabulary) * 3
        logits[::3] = logits[::3].round()  # with many ties
        edits = [random.permutation(vocabulary)[: random.choice([0, 0, 4, 40])] for _ in range(rows)]
        columns = [0, 3.1, -1, -np.inf], [1, 1.3, 0.7], [0, 0.3, -1]
        output, sampling = sample(
            kernels,
            torch.from_numpy(logits),
            seeds=random.integers(0, 2**63, rows),
            indices=random.integers(0, 5000, rows),
            temperature=random.choice([0, 1e-30, 0.3, 1, 1.7, 100], rows),
            top_k=random.choice([0, 0, 1, 3, 50, 10**6], rows),
            top_p=random.choice([1, 1, 1e-9, 0.313, 0.907], rows),
            min_p=random.choice([0, 0, 0, 0.05, 1], rows),
            logprobs=random.choice([0, 1, 20], rows),
            edit_starts=np.cumsum([0, *map(len, edits)]),
            edit_tokens=np.concatenate(edits),
            edit_values=np.stack([random.choice(column, sum(map(len, edits))) for column in columns], 1),
            mask_rows=random.choice([-1, -1, 0, 1], rows),
            masks=random.integers(-(2**31), 2**31, (2, -(-vocabulary // 32))),
        )
        assert output.tokens.tolist() == [sampler.pick(logits[row], sampling, row) for row in range(rows)]
        for row in np.flatnonzero(output.tokens >= 0):
            logprobs, best = sampler.log_softmax(logits[row]), sampler.ranking(logits[row])[: sampling.logprobs[row]]
            assert output.logprobs[row].tobytes() == logprobs[output.tokens[row]].tobytes()
            assert output.top_tokens[row, : len(best)].tolist() == best.tolist()
            assert output.top_logprobs[row, : len(best)].tobytes() == logprobs[best].tobytes()

    def test_the_nucleus_ends_at_the_same_float(self, kernels):
        """Between two neighbouring values of `top_p` the pick changes, so the last bit of each mass counts."""
        logits, settings = normal(0, 3000), {"temperature": 1.3, "seeds": 3}

        def pick(bits):
            one = plain_step([Piece([0])], top_p=np.int32(bits).view(np.float32), **settings)
            return sampler.pick(logits, one.sampling, 0)

        low, high = np.float32([1e-3, 1]).view(np.int32).tolist()
        widest = pick(high)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if pick(middle) == widest else (middle, high)
        edges = np.int32([low, high]).view(np.float32)
        output, _ = sample(kernels, torch.from_numpy(logits).expand(2, -1), top_p=edges, **settings)
        assert output.tokens.tolist() == [pick(low), widest]
        assert pick(low) != widest

    def test_a_row_without_a_token_to_pick_says_why(self, kernels):
        logits = normal(0, 5, 70)
        logits[0, 69], logits[1, 3] = np.nan, -np.inf
        overflow = {"edit_starts": [0, 0, 0, 0, 1, 2], "edit_tokens": [9, 9], "edit_values": [[100, 1e-38, 0]] * 2}
        masks = {"mask_rows": [-1, -1, 0, -1, 1], "masks": [[0, 0, 0], [1 << 4, 0, 0]]}
        output, sampling = sample(kernels, torch.from_numpy(logits), temperature=1, **overflow, **masks)
        expected = [NOT_FINITE, NOT_FINITE, NOTHING_ALLOWED, NOT_FINITE, 4]
        assert output.tokens.tolist() == [sampler.pick(logits[row], sampling, row) for row in range(5)] == expected
