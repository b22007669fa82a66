"""A forward pass as a list of kernel calls that a team of threads runs without returning to Python.

A call is split into tasks that write apart from each other. Each thread takes its own share of them in order,
which keeps its reads contiguous, and then what is left of the others' shares. Threads wait for tasks to end and
never for each other, so one that is slow to wake or is descheduled holds nobody up.
"""

from __future__ import annotations

import struct
import threading
import typing
import weakref
from collections.abc import Callable
from enum import IntEnum
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from reprise_kernels.compiling import cached, compiled, compiled_nogil
from reprise_kernels.cpu.simd import F32, I32, I64, call, data_of
from reprise_kernels.cpu.storage import zeros

ALL = 1 << 40  # a grain or a window that holds everything
_LINE = 8  # counters are a cache line apart
_SPINS = 4096  # before a waiting thread gives way


class Count(IntEnum):
    """What a kernel's tasks divide. The first two are `Rows`."""

    TOKENS = 0
    OUTPUTS = 1
    CHUNKS = 2
    COPIES = 3
    REPLAYS = 4
    WALKS = 5  # of sequences


class View(NamedTuple):
    """A `Step` and its `SamplerOutput`, as kernels see them."""

    counts: I64  # by `Count`
    chunks: I32  # [chunks, 3] for an attention task: its first sequence, its first row, and how many rows
    slot_mapping: I64  # [groups, T] the KV slot of each row
    walk_starts: I32  # this and `visits` as in `Walks`
    visits: I32
    tokens: I32
    positions: I32
    parents: I32
    starts: I32
    cached: I32
    blocks: I32
    outputs: I32
    copies: I32
    seeds: I64
    indices: I32
    temperature: F32
    top_k: I32
    top_p: F32
    min_p: F32
    logprobs: I32
    edit_starts: I32
    edit_tokens: I32
    edit_values: F32
    mask_rows: I32
    masks: I32
    sampled_tokens: I32
    sampled_logprobs: F32
    top_tokens: I32
    top_logprobs: F32
    blocks_stride: int


def _struct_type(record: Any) -> Any:
    plain = {int: types.int64, float: types.float64}
    hints = typing.get_type_hints(record, include_extras=True).values()
    return types.CPointer(types.NamedTuple([plain.get(hint) or hint.__metadata__[0] for hint in hints], record))


def _to_struct(record: tuple[Any, ...]) -> np.ndarray:
    """Lay out a record in memory, eight bytes a field, with each array's address for the array."""
    values = [value.ctypes.data if isinstance(value, np.ndarray) else value for value in record]
    layout = "".join("d" if isinstance(value, float) else "q" for value in values)
    return np.frombuffer(struct.pack(layout, *values), np.int64)


def kernel(arguments: type) -> Callable[[Callable[..., None]], Any]:
    """Compile `function(arguments, view, task, scratch)`. The first two point to a record of this type and a View.

    The scratch is the thread's own. Its first float is 0 at the thread's first task of a call, and nothing else
    writes to it during the call, so a task can leave work there for the next.
    """
    signature = types.void(_struct_type(arguments), _struct_type(View), types.int64, types.CPointer(types.float32))

    def compile_kernel(function: Callable[..., None]) -> Any:
        # `numba.cfunc` would compile at once, before it could be given our cache.
        callback = cached(CFunc(function, (signature.args, signature.return_type), {}, {"error_model": "numpy"}))
        callback.compile()
        return callback

    return compile_kernel


@intrinsic
def _invoke(typing: Any, function: Any, arguments: Any, view: Any, task: Any, scratch: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 4)
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])

    return types.void(*[types.int64] * 5), lower


@intrinsic
def _fetch_add(typing: Any, address: Any, amount: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(values[0], values[1].type.as_pointer()), values[1], "acq_rel")

    return types.int64(types.int64, types.int64), lower


@intrinsic
def _peek(typing: Any, address: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(values[0], values[0].type.as_pointer()), "acquire", 8)

    return types.int64(types.int64), lower


@intrinsic
def _give_way(typing: Any) -> Any:
    return types.int32(), lambda context, builder, signature, values: call(builder, "sched_yield", ir.IntType(32))


@intrinsic
def _write_addresses(typing: Any, arrays: Any, out: Any) -> Any:
    """Of a tuple's arrays. A loop would need `literal_unroll`, which takes over a second to compile."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        long = ir.IntType(64)
        for index, (kind, array) in enumerate(zip(arrays, cgutils.unpack_tuple(builder, values[0]), strict=True)):
            address = builder.ptrtoint(context.make_array(kind)(context, builder, array).data, long)
            builder.store(address, builder.gep(values[1], [long(index)]))

    return types.void(arrays, out), lower


@compiled
def _open(calls: np.ndarray, counters: np.ndarray, view: np.ndarray, arrays: Any) -> None:
    """Write a View's addresses, and after each call's counters the number of its tasks."""
    _write_addresses(arrays, data_of(view))
    for index in range(len(calls)):
        count, grain, across = calls[index, 2:]
        counters[index, -1, 1] = (arrays[0][count] + grain - 1) // grain * across


@compiled_nogil
def _work(calls: np.ndarray, counters: np.ndarray, view: np.ndarray, thread: int, scratch: np.ndarray) -> None:
    threads = counters.shape[1] - 1
    for index in range(len(calls)):
        count, done = counters[index, threads, 1], 0
        for turn in range(threads):
            owner = (thread + turn) % threads
            first, stop = count * owner // threads, count * (owner + 1) // threads
            taken = counters[index, owner].ctypes.data
            while first + _peek(taken) < stop:
                task = first + _fetch_add(taken, 1)
                if task < stop:
                    if not done:
                        scratch[0] = 0
                    _invoke(calls[index, 0], calls[index, 1], view.ctypes.data, task, scratch.ctypes.data)
                    done += 1
        ended = counters[index, threads].ctypes.data
        if done:
            _fetch_add(ended, done)
        spins = 0
        while _peek(ended) < count:
            spins += 1
            if spins > _SPINS:
                _give_way()


class Program:
    """Recorded kernel calls. It keeps their arrays alive, since it holds only addresses."""

    def __init__(self) -> None:
        self.calls = np.empty((0, 5), np.int64)
        self.scratch_floats = 0
        self.recorded: list[tuple[Any, ...]] = []  # what `add` was given
        self._structs: list[np.ndarray] = []

    def add(self, function: Any, arguments: Any, count: int, grain: int, across: int = 1, scratch: int = 0) -> None:
        """Call a kernel for `across` tasks for each `grain` of a `Count`, with so many floats of scratch."""
        packed = _to_struct(arguments)
        self.recorded.append((function, arguments, count, grain, across, scratch))
        self._structs.append(packed)
        self.calls = np.vstack([self.calls, [function.address, packed.ctypes.data, count, grain, across]])
        self.scratch_floats = max(self.scratch_floats, scratch)


def _serve(jobs: SimpleQueue[Any]) -> None:
    while (job := jobs.get()) is not None:
        _work(*job)


class Team:
    """The calling thread and its teammates, which sleep between programs."""

    def __init__(self, threads: int) -> None:
        self._queues: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(threads - 1)]
        self._scratch = [np.empty(0, np.float32)] * threads
        self._view = np.zeros(len(View._fields), np.int64)
        for queue in self._queues:
            threading.Thread(target=_serve, args=(queue,), name="reprise-kernels", daemon=True).start()
            weakref.finalize(self, queue.put, None)

    def run(self, program: Program, arrays: tuple[np.ndarray, ...], blocks_stride: int) -> None:
        """The arguments are a View's fields. The arrays are contiguous."""
        calls, view, threads = program.calls, self._view, len(self._scratch)
        if len(self._scratch[0]) <= program.scratch_floats:
            self._scratch = [zeros((program.scratch_floats + 1,), np.float32) for _ in range(threads)]
        # New counters each time: a thread that wakes after the end finds no task left in the old ones.
        counters = np.zeros((len(calls), threads + 1, _LINE), np.int64)
        _open(calls, counters, view, arrays)
        view[-1] = blocks_stride
        for thread, queue in enumerate(self._queues, 1):
            queue.put((calls, counters, view, thread, self._scratch[thread]))
        _work(calls, counters, view, 0, self._scratch[0])
