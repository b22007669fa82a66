"""What every back end's Gated DeltaNet must do. A subclass says how to open the device, and how close it is."""

import numpy as np
import pytest
import torch

from reprise_kernels import reference
from reprise_kernels.interface import DeltaHeads, DeltaWeights, Limits, Rows
from reprise_kernels.steps import Piece, plain_step
from tests.support.kernel_suite import noise, same_bits

LIMITS = Limits(tokens=64, outputs=16, sequences=4, context=64)
SMALL = DeltaHeads(key=1, value=2, key_size=12, value_size=20, taps=4)
SLOTS = 4
TREE = [-1, 0, 1, 1, 2, 3, 1, 4, 5]  # two known tokens, and a draft with three leaves


def ints(values):
    return np.array(values, np.int32)


def piece(count, cached=0, **more):
    return Piece([0] * count, range(4), cached, **more)


class Layer:
    """One layer, fed with rows of inputs, over slots that start full of NaN."""

    def __init__(self, kernels, heads):
        self.kernels, self.heads = kernels, heads
        self.width = heads.inputs + heads.value * heads.value_size
        self.weights = DeltaWeights(
            convolution=noise(1, heads.taps, heads.channels) / 2,
            log_rates=torch.linspace(-4, 0, heads.value),
            step_biases=noise(2, heads.value),
            norm=noise(3, heads.value_size) / 8 + 1,
        )
        self.recurrence = kernels.recurrence(heads, self.weights)
        self.states = kernels.recurrent_states(SLOTS, heads)
        self.x = kernels.buffer(Rows.TOKENS, self.width)
        self.out = kernels.buffer(Rows.TOKENS, heads.value * heads.value_size)
        self.run(torch.full((SLOTS, self.width), torch.nan), *(piece(1, state=slot) for slot in range(SLOTS)))

    def forward(self):
        self.kernels.delta_net(self.x, self.recurrence, self.states, 1e-5, self.out)

    def run(self, rows, *pieces, outputs=(), keep_from=0, **slots):
        step, slots = plain_step(pieces, outputs), {name: ints(value) for name, value in slots.items()}
        step = step._replace(states=step.states._replace(keep_from=keep_from, **slots))
        self.kernels.write(self.x, rows)
        self.kernels.run(step, self.forward)
        return self.kernels.read(self.out).cpu()

    def alone(self, rows):
        return self.run(rows, piece(len(rows), state=SLOTS - 1))


class DeltaSuite:
    tolerance = 1e-5  # of the largest value
    length = 37  # over two of the stretches that a kernel takes at a time
    shapes = (SMALL, DeltaHeads(2, 2, 128, 128, 4), DeltaHeads(2, 6, 33, 5, 2))

    def open(self, limits):
        raise NotImplementedError

    @pytest.fixture
    def layer(self):
        return Layer(self.open(LIMITS), SMALL)

    def test_it_matches_the_reference(self):
        for heads in self.shapes:
            layer = Layer(self.open(LIMITS), heads)
            rows = noise(4, self.length, layer.width)
            rows[3:5, heads.channels + heads.value : heads.inputs] = torch.tensor([[-96.0], [96.0]])  # softplus's ends
            expected = reference.delta_net(rows, heads, layer.weights, 1e-5)
            assert (layer.alone(rows) - expected).abs().max() <= self.tolerance * expected.abs().max(), heads

    def test_chunks_neighbours_and_slots_change_no_bit(self, layer):
        rows, other = noise(4, self.length, layer.width), noise(5, 2, layer.width)
        whole, first = layer.alone(rows), 0
        for count in (1, 2, 1, self.length - 5, 1):
            slot = first % 2  # each chunk moves the state to another slot, or leaves it where it is
            found = layer.run(
                torch.cat([other, rows[first : first + count]]),
                piece(2, state=2),
                piece(count, first, state=(first + count) % 2),
                reads=[-1, slot if first else -1],
            )
            assert same_bits(found[2:], whole[first : first + count])
            first += count

    def test_children_go_on_from_a_snapshot_in_the_middle_of_a_prefill(self, layer):
        rows = noise(4, 8, layer.width)
        whole = layer.alone(rows)
        layer.run(rows[:7], piece(7), writes=[-1, 1, -1, -1, -1, -1, 0])
        step = torch.cat([rows[2:4], rows[2:3], rows[7:]])
        found = layer.run(step, piece(2, 2, state=2), piece(1, 2, state=3), piece(1, 7), reads=[1, 1, 0])
        assert same_bits(found, whole[[2, 3, 2, 7]])

    def test_each_node_of_a_tree_gets_the_bits_of_its_path(self, layer):
        prompt, nodes = noise(4, 2, layer.width), noise(5, len(TREE), layer.width)
        layer.run(prompt, piece(2))
        found = layer.run(nodes, piece(len(TREE), 2, parents=TREE, drafted=7), outputs=range(1, 9))
        for path in ([0, 1, 2, 4, 7], [0, 1, 3, 5, 8], [0, 1, 6]):
            assert same_bits(found[path], layer.alone(torch.cat([prompt, nodes[path]]))[2:])

    @pytest.mark.parametrize("accepted", [[], [6], [3, 5, 8]])
    def test_the_state_advances_over_the_accepted_tokens_only(self, layer, accepted):
        """Beside a drafted path, whose sequence ends and leaves a snapshot, and before another draft."""
        nodes, path, after = noise(4, len(TREE), layer.width), noise(5, 4, layer.width), noise(6, 3, layer.width)
        nodes[7] = torch.nan  # rejected
        expected = layer.alone(torch.cat([nodes[[0, 1, *accepted]], after[:2]]))[-2:]
        expected_of_snapshot = layer.alone(torch.cat([path[:2], after[2:]]))[-1:]
        tree = piece(len(TREE), parents=TREE, drafted=7)
        layer.run(torch.cat([nodes, path]), tree, piece(4, state=1, drafted=3), outputs=range(1, 13))
        found = layer.run(
            after,
            piece(2, 2 + len(accepted), drafted=1),
            piece(1, 2, state=2),
            outputs=[0, 1],
            replay_reads=[1, 0][: 1 + bool(accepted)],
            replay_starts=[0, 2, 2 + len(accepted)][: 2 + bool(accepted)],
            replay_outputs=[9, 10, *(row - 1 for row in accepted)],
            replay_writes=[2, 1, *(0 if row == accepted[-1] else -1 for row in accepted)],
        )
        assert same_bits(found, torch.cat([expected, expected_of_snapshot]))

    def test_a_replay_may_visit_kept_rows_beyond_a_steps_own(self):
        """As the second of two steps in flight keeps them."""
        layer = Layer(self.open(LIMITS._replace(tokens=4, outputs=4)), SMALL)
        rows = noise(4, 4, layer.width)
        expected = layer.alone(rows)[3:]
        layer.run(rows[:3], piece(3, drafted=2), outputs=range(3), keep_from=4)
        replay = {"replay_reads": [0], "replay_starts": [0, 2], "replay_outputs": [5, 6], "replay_writes": [-1, 0]}
        assert same_bits(layer.run(rows[3:], piece(1, 3), **replay), expected)

    def test_a_step_with_wrong_state_slots_is_refused(self, layer):
        rows = noise(4, 2, layer.width)
        with pytest.raises(ValueError, match="writes no state slot"):
            layer.run(rows, piece(2), writes=[-1, -1])
        with pytest.raises(ValueError, match="must be an output row"):
            layer.run(rows, piece(2, drafted=1))
        with pytest.raises(ValueError, match="a read for each sequence"):
            layer.run(rows, piece(2), writes=[0])

    @pytest.mark.parametrize("function", ["sigmoid", "silu", "gelu_tanh"])
    def test_a_gate_matches_torch(self, function):
        kernels, gates, values = self.open(LIMITS), noise(1, 7, 41) * 32, noise(2, 7, 41)
        gate, x = kernels.buffer(Rows.TOKENS, 41), kernels.buffer(Rows.TOKENS, 41)
        gates[:3] /= 32
        kernels.write(gate, gates)
        kernels.write(x, values)
        kernels.run(plain_step([piece(7)], []), lambda: kernels.apply_gate(gate, function, x))
        gelu = torch.nn.functional.gelu(gates.double(), approximate="tanh").float()
        opened = {"sigmoid": gates.sigmoid(), "silu": gates * gates.sigmoid(), "gelu_tanh": gelu}[function]
        assert torch.allclose(kernels.read(x).cpu(), values * opened, rtol=self.tolerance, atol=1e-12)
