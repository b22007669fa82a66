"""The one interface between the decoder and a device.

Every kernel is row-invariant: what it writes for a token depends on that token, its ancestors and the
weights, and never on what else is in the step, how the sequence was chunked, or where its blocks lie.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

    from reprise_kernels.quantized import Weight

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Activation = Literal["silu", "gelu_tanh"]
GateFunction = Activation | Literal["sigmoid"]
Dtype = Literal["bfloat16", "float16"]
# Whether a row has queries, keys and values. Without values, the keys serve as they are before their norm and their
# rotation. With queries alone nothing is stored, as in a layer that reads another's KV.
QkvParts = Literal["qkv", "qk", "q"]

# Handles that only the back end which made them can look into.
Matrix = Any
Table = Any
Buffer = Any
Cache = Any
Recurrence = Any
States = Any
Experts = Any

EXACT = "exact-1"  # the numerics that `exact/` specifies
MAX_ALTERNATIVES = 20
L2_EPS = 1e-6  # added to the sum of squares when Gated DeltaNet gives a query or a key length 1
NOTHING_ALLOWED = -1  # picked when edits and the mask leave no token
NOT_FINITE = -2  # picked when a logit of the model's is NaN or infinite


class DeviceError(Exception):
    """The device is missing, too old or too small. The message says what to change."""


class Rows(IntEnum):
    """Which of a step's two row counts a buffer has."""

    TOKENS = 0
    OUTPUTS = 1


class Limits(NamedTuple):
    """The most that one step may hold."""

    tokens: int
    outputs: int
    sequences: int
    context: int

    @property
    def kept_rows(self) -> int:
        """A recurrent layer keeps the inputs of two steps' drafts, as two steps may be in flight."""
        return 2 * self.outputs


class Heads(NamedTuple):
    """The shape of attention. Query head `h` reads KV head `h // (query // kv)`."""

    query: int
    kv: int
    size: int


class KVGroup(NamedTuple):
    """Layers of one shape that share a block table. A block of the cache holds 16 tokens of any one group."""

    layers: int
    heads: Heads

    @property
    def token_bytes(self) -> int:
        return self.layers * 2 * 2 * self.heads.kv * self.heads.size


class DeltaHeads(NamedTuple):
    """The shape of Gated DeltaNet. Value head `h` reads the query and key head `h // (value // key)`."""

    key: int
    value: int
    key_size: int
    value_size: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        """Of the convolution: a token's queries, keys and values."""
        return 2 * self.key * self.key_size + self.value * self.value_size

    @property
    def inputs(self) -> int:
        """What a token needs to advance a state: its channels, and two numbers for each value head."""
        return self.channels + 2 * self.value

    @property
    def slot_bytes(self) -> int:
        """Of one layer's state slot: a matrix for each value head, and the convolution's last inputs."""
        return 4 * (self.value * self.key_size * self.value_size + (self.taps - 1) * self.channels)

    @property
    def output_bytes(self) -> int:
        """The most that one layer keeps for each of `Limits.kept_rows`: a drafted token's inputs."""
        return 4 * self.inputs


class DeltaWeights(NamedTuple):
    """Gated DeltaNet's small tensors, in float32."""

    convolution: Tensor  # [taps, channels] the last tap weighs the token's own input
    log_rates: Tensor  # [value heads] `A_log` in a checkpoint
    step_biases: Tensor  # [value heads] `dt_bias`
    norm: Tensor  # [value size]


class StateSlots(NamedTuple):
    """Where a step's recurrent layers read and write their states. A slot holds a sequence's state after some token.

    Each sequence writes at least one slot, and none twice. Its rows up to the last such write are a chain. Any later
    rows are its draft: they must be output rows, and they change no slot. Their inputs are kept, until a later draft
    takes their place. A step begins with its A replays, each of which advances a state over a path of kept rows.

    A sequence may write the slot that it reads, but none that another sequence reads or writes. The same holds among
    replays. They all end before the first row starts. A slot that was never written may hold anything.
    """

    reads: Ints  # [S] the slot with the state after the sequence's cached tokens, or -1 if it has none
    writes: Ints  # [T] the slot for the state after each row, or -1
    replay_reads: Ints  # [A] the slot that each replay starts from
    replay_starts: Ints  # [A + 1] each has at least one row
    replay_outputs: Ints  # [R] kept rows
    replay_writes: Ints  # [R] the slot for the state after each, or -1
    keep_from: int = 0  # a drafted row is kept at this plus its index in `outputs`, below `Limits.kept_rows`


_NONE = np.zeros(0, np.int32)
NO_STATE_SLOTS = StateSlots(_NONE, _NONE, _NONE, np.zeros(1, np.int32), _NONE, _NONE)  # without recurrent layers


class QkvOptions(NamedTuple):
    """What `rotate_store` does in some models only."""

    parts: QkvParts = "qkv"
    norms_values: bool = False  # an RMSNorm without a weight on each value head
    pairs_halves: bool = False  # element `i` is rotated with `i + size / 2`, however few the pairs are
    query_scales: Table | None = None  # [context] by position, applied after the rotation


PLAIN_QKV = QkvOptions()


class ClampedGate(NamedTuple):
    """gpt-oss's activation: g * sigmoid(alpha * g) * (u + 1), with g = min(gate, limit) and u = up within ±limit."""

    alpha: float
    limit: float


class Mixture(NamedTuple):
    """The shape of a layer's routed experts. Each is a gated MLP from `width` to `inner` and back."""

    experts: int
    top_k: int  # the experts that a token goes through
    width: int
    inner: int
    activation: Activation | ClampedGate
    normalise: bool  # whether the router's softmax is over the chosen experts, or else over all


class ExpertWeights(NamedTuple):
    """One expert's host weights. A layer's gates and ups are all stored alike, as are its downs, with no `order`."""

    gate: Weight  # [inner, width]
    up: Weight  # [inner, width]
    down: Weight  # [width, inner]
    biases: tuple[Tensor, Tensor, Tensor] | None = None  # float32, in the same order


class SamplingMetadata(NamedTuple):
    """How to pick a token from each of a step's O output rows.

    In order: each edit `(bias, repetition, penalty)` makes its token's logit `x + bias`, divides that by
    `repetition` if positive and multiplies it otherwise, and subtracts `penalty`; the mask removes tokens;
    at temperature 0 the best token is picked. Otherwise, with `z = (x - max x) / temperature` and tokens ranked
    by `x` and then by lowest id: `min_p` keeps `exp(z) >= min_p`; `top_k` keeps the first k; `top_p` keeps a
    token while the mass ranked before it is under `top_p` of what is left; and the pick is the argmax of
    `z + G(seed, index, token)`, the lowest id among ties. `noise.py` defines G.
    """

    seeds: NDArray[np.int64]  # [O]
    indices: Ints  # [O] the index of the picked token in its completion
    temperature: Floats  # [O] 0, or a normal float32
    top_k: Ints  # [O] 0 is off
    top_p: Floats  # [O] 1 is off
    min_p: Floats  # [O] 0 is off
    logprobs: Ints  # [O] -1: none; else the pick's, and this many alternatives
    edit_starts: Ints  # [O + 1] each row's range of edits, in which a token occurs at most once
    edit_tokens: Ints  # [E]
    edit_values: Floats  # [E, 3] a bias of -inf bans the token
    mask_rows: Ints  # [O] the row of `masks`, or -1
    masks: Ints  # [M, ceil(vocabulary / 32)] bit `v % 32` of word `v // 32` allows token v


class Step(NamedTuple):
    """One pass through the model: T tokens of S sequences, of which O are sampled from. O may be 0.

    Row `starts[s] + i` has the KV index `n = cached[s] + i` in its sequence. A layer of group `g` stores its key and
    value in the slot `blocks[s, g, n // block_size] * block_size + n % block_size`. It attends to the sequence's cached
    tokens, to its ancestors in this step and to itself, in the order of their positions. A parent comes before its
    children. Where a row's position equals its KV index, all earlier rows of the sequence are its ancestors, as in a
    prefill or a drafted path; only a tree has other rows.
    """

    tokens: Ints  # [T]
    positions: Ints  # [T] logical: the parent's position plus one
    parents: Ints  # [T] the parent's row, or -1 for a sequence's first row
    starts: Ints  # [S + 1] every sequence has at least one row
    cached: Ints  # [S]
    blocks: Ints  # [S, groups, W] entries past a sequence's last block, or before every row's window, are arbitrary
    outputs: Ints  # [O] rows, ascending
    copies: Ints  # [C, 3] (group, from, to) for two KV slots; see `copy_slots`
    sampling: SamplingMetadata
    states: StateSlots = NO_STATE_SLOTS


class SamplerOutput(NamedTuple):
    """What was drawn for each output row. Log-probabilities are of the unedited logits at temperature 1.

    Entries that were not asked for are arbitrary. The arrays hold until the next step.
    """

    tokens: Ints  # [O] a token, NOTHING_ALLOWED or NOT_FINITE
    logprobs: Floats  # [O]
    top_tokens: Ints  # [O, MAX_ALTERNATIVES] best first, the lowest id among ties
    top_logprobs: Floats  # [O, MAX_ALTERNATIVES]


class Kernels(Protocol):
    """A device, opened for one model with fixed `Limits`.

    The kernels from `copy_slots` to `sample` may be called only inside the `forward` given to `run`.

    Under `exact-1` a device packs `quantized.as_integers` of each weight. Otherwise a weight is 16-bit or fp8.
    """

    name: str  # for the log, such as "numba kernels for znver3, 2 threads"
    numerics: str  # equal names promise equal bits
    block_size: int  # tokens in a KV block
    limits: Limits

    def matrix(self, parts: Sequence[Weight], bias: Tensor | None = None) -> Matrix:
        """Pack host weights [N_i, K], stacked along N, with a float32 bias [N]. Each may be stored in its own way."""

    def gated_matrix(self, gate: Weight, up: Weight) -> Matrix:
        """Pack the two host weights [N, K] of a gated MLP, which are stored alike."""

    def experts(self, mixture: Mixture, weights: Iterable[ExpertWeights], scales: Tensor | None = None) -> Experts:
        """Pack the experts, one at a time. `scales` [experts] are float32 factors of their outputs."""

    def table(self, values: Tensor) -> Table:
        """Keep float32 host values: a norm's weight [width], or a rotary table [context, 2 (cos, sin), pairs]."""

    def recurrence(self, heads: DeltaHeads, weights: DeltaWeights) -> Recurrence:
        """Keep a Gated DeltaNet layer's host weights."""

    def overwrite_matrix(self, matrix: Matrix, parts: Sequence[Weight], bias: Tensor | None = None) -> None:
        """Make a matrix what `matrix` would pack, at the same addresses, so that recorded passes read the new values.

        The parts have the shapes that it was packed from. Each is 16-bit, or else is on torch's meta device and keeps
        its values. No step may be queued. The same holds for the next four.
        """

    def overwrite_gated_matrix(self, matrix: Matrix, gate: Weight, up: Weight) -> None:
        """With the arguments of `gated_matrix`."""

    def overwrite_experts(
        self, experts: Experts, mixture: Mixture, weights: Iterable[ExpertWeights], scales: Tensor | None = None
    ) -> None:
        """With the arguments of `experts`."""

    def overwrite_table(self, table: Table, values: Tensor) -> None:
        """With the arguments of `table`."""

    def overwrite_recurrence(self, recurrence: Recurrence, heads: DeltaHeads, weights: DeltaWeights) -> None:
        """With the arguments of `recurrence`."""

    def drop_recordings(self) -> None:
        """Record each `forward` anew when it next runs, as a number in its calls has changed."""

    def buffer(self, rows: Rows, width: int, *, float32: bool = False) -> Buffer:
        """Allocate activations. Without `float32` a device may keep them in 16 bits."""

    def cache_budget(self, weight_bytes: int) -> int:
        """The default size of the KV cache in bytes, asked once weights of that size and the buffers are in place.

        With 0, it is all the memory that is free.
        """

    def cache(self, groups: Sequence[KVGroup], blocks: int) -> Cache:
        """Allocate a 16-bit KV cache, whose blocks are as large as the largest group needs.

        Its layers are numbered through the groups in order. A slot that was never written, or is stale, may hold
        anything, NaN too.
        """

    def recurrent_states(self, slots: int, heads: DeltaHeads) -> States:
        """Allocate one layer's state slots, and its room for drafted tokens' inputs."""

    def submit(self, step: Step, forward: Callable[[], None]) -> Callable[[], SamplerOutput]:
        """Queue a step: its upload, `forward`, and the download of what was sampled. The call returned waits for it.

        At most two steps may be queued. They run in order, and are waited for in order. The step's arrays must not
        change meanwhile, and its output is good until another step is submitted or waited for.

        `forward` must make the same calls each time: a device may record them once and replay them.
        """

    def run(self, step: Step, forward: Callable[[], None]) -> SamplerOutput:
        """Submit a step, and wait for it."""

    def read(self, buffer: Buffer) -> Tensor:
        """The last step's rows of a buffer, as float32 on the device."""

    def write(self, buffer: Buffer, values: Tensor) -> None:
        """Set a buffer's first rows from float32 values, on the host or on the device."""

    def copy_slots(self, cache: Cache) -> None:
        """Apply the step's copies, each in every layer of its group, as if one after another."""

    def embed(self, matrix: Matrix, scale: float, out: Buffer) -> None:
        """out = matrix[token] * scale. The matrix has one part, with no `order`, and may serve as the output head."""

    def add_norm(
        self,
        residual: Buffer,
        delta: Buffer | None,
        delta_weight: Table | None,
        weight: Table | None,
        eps: float,
        out: Buffer,
        scale: float = 1.0,
    ) -> None:
        """Given a delta, residual = (residual + delta) * scale. Then out = residual.

        The delta and `out` are each RMS-normed if they have a weight.
        """

    def linear(self, x: Buffer, matrix: Matrix, out: Buffer) -> None:
        """out = x @ matrix.T + bias."""

    def gated(self, x: Buffer, matrix: Matrix, activation: Activation, out: Buffer) -> None:
        """out = activation(x @ gate.T) * (x @ up.T)."""

    def mix_experts(self, x: Buffer, logits: Buffer, experts: Experts, shared: Buffer | None, out: Buffer) -> None:
        """out = the sum of softmax(logits)[e] * scales[e] * expert_e(x) over a row's `top_k` largest logits.

        Ties go to the lowest expert, and NaN counts as largest. The terms are added in that order, the largest logit's
        first. An expert takes any number of rows. `logits` is float32. With `shared`, the output of an expert that all
        rows go through, it has one more column, and the last term is sigmoid(logits[-1]) * shared.
        """

    def rotate_store(
        self,
        qkv: Buffer,
        cache: Cache,
        layer: int,
        rotary: Table | None,
        norms: tuple[Table, Table] | None,
        eps: float,
        options: QkvOptions = PLAIN_QKV,
    ) -> None:
        """Prepare the queries in place, and store keys and values. A row of `qkv` is its queries, keys and values.

        Each query and key head is RMS-normed if `norms` gives their weights. Then its elements `i` and
        `i + pairs` are rotated for every `i < pairs`; any beyond `2 * pairs` stay as they are.
        """

    def attend(
        self, qkv: Buffer, cache: Cache, layer: int, scale: float, window: int, out: Buffer, sinks: Table | None = None
    ) -> None:
        """out = softmax(scale * q . k) v, over the last `window` positions, the token's own included; 0 is all.

        `sinks` [query heads] gives each head's softmax one more score, which is not scaled and has no value.
        """

    def apply_gate(self, gate: Buffer, function: GateFunction, x: Buffer) -> None:
        """x *= function(gate)."""

    def delta_net(self, x: Buffer, recurrence: Recurrence, states: States, eps: float, out: Buffer) -> None:
        """Do the replays of the step's `states`, and then its rows. `x` is a buffer without `float32`.

        A row of `x` is its queries, keys and values, then `b` and `a` for each value head, then the gates `z`. The
        first three pass through a causal convolution and SiLU, and each query and key is scaled to length 1. With
        `decay = exp(-exp(log_rate) * softplus(a + step_bias))`, a value head's matrix S [key size, value size] becomes
        `decay * S + outer(k, sigmoid(b) * (v - decay * k @ S))`. Then
        `out = rms_norm(q @ S / sqrt(key size)) * norm * silu(z)`.
        """

    def take(self, x: Buffer, out: Buffer) -> None:
        """Gather the step's output rows from a TOKENS buffer into an OUTPUTS buffer of the same kind."""

    def soft_cap(self, x: Buffer, cap: float) -> None:
        """x = cap * tanh(x / cap). What is not finite becomes NaN, so that the sampler still finds it."""

    def sample(self, logits: Buffer) -> None:
        """Sample the step's tokens from float32 logits, which it may overwrite in rows that have edits or masks."""
