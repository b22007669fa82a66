"""A stand-in GPU that runs the Triton kernels in Triton's interpreter, on the CPU.

TRITON_INTERPRET would hold for the whole process, and keep other tests from compiling. So the language is switched
to the interpreter only during a launch. Its dot is replaced by the tensor cores' arithmetic, or for float32 by chains
of fused multiply-adds, and its truncation to bfloat16 by rounding. Every load and store is checked for bounds. Launches
and copies wait in the queue of a `FakeCuda`, through which the real code of `Gpu` waits and captures.
"""

import dataclasses
import functools
import inspect
import types
from contextlib import contextmanager

import numba
import numpy as np
import torch
import triton.language as tl
from numba.extending import intrinsic
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from reprise_kernels.exact.fused import fma
from reprise_kernels.gpu.device import Chip, Gpu
from tests.support import tensor_core
from tests.support.fake_cuda import FakeCuda

Handle = interpreter.TensorHandle


@numba.njit(cache=True)
def _in_bounds(addresses, mask, bounds):
    """Whether every live address lies in one and the same argument."""
    low, high = np.uint64(2**63), np.uint64(0)
    for index in range(len(addresses)):
        if mask[index]:
            low, high = min(low, addresses[index]), max(high, addresses[index])
    return high == 0 or ((bounds[:, 0] <= low) & (high < bounds[:, 1])).any()


@intrinsic
def _scalar_fma(typing, a, b, c):
    return a(a, b, c), lambda context, builder, signature, values: builder.fma(*values)


@numba.njit(cache=True)
def _chains(a, b, total):
    for row in range(len(a)):
        for k in range(len(b)):
            for column in range(b.shape[1]):
                total[row, column] = _scalar_fma(a[row, k], b[k, column], total[row, column])
    return total


def _float32(handle):
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32, order="C") << 16).view(np.float32)
    return handle.data.astype(np.float32, order="C")


class _Builder(interpreter.InterpreterBuilder):
    bounds = rule = None

    def __init__(self):
        super().__init__()
        self.options = dataclasses.replace(self.options, sanitize_overflow=False)

    def create_dot(self, a, b, total, precision, *_):
        if a.dtype.scalar == tl.float32:
            assert precision.name == "IEEE", "TF32 is not modelled"
            return Handle(_chains(*map(_float32, (a, b, total))), tl.float32)
        float16 = a.dtype.scalar == tl.float16
        return Handle(tensor_core.dot(*map(_float32, (a, b, total)), self.rule, float16=float16), tl.float32)

    def create_fma(self, x, y, z):
        """Older interpreters round twice."""
        return Handle(fma(x.data, y.data, z.data), tl.float32)

    def create_splat(self, kind, scalar):
        """The interpreter labels a comparison with its operands' type, and would make a mask of integers."""
        return super().create_splat(kind, Handle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    def cast_impl(self, source, to):
        if tl.bfloat16 not in (source.dtype.scalar, to.scalar):
            return super().cast_impl(source, to)
        if to.scalar != tl.bfloat16:
            return super().cast_impl(Handle(_float32(source), tl.float32), to)
        return Handle(torch.from_numpy(_float32(source)).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def _check(self, pointers, mask):
        live = np.broadcast_to(mask.data, pointers.data.shape).flatten().astype(bool, copy=False)
        if not _in_bounds(pointers.data.flatten(), live, self.bounds):
            raise IndexError("A kernel reached outside its arguments.")

    def create_masked_load(self, pointers, mask, *rest, **named):
        self._check(pointers, mask)
        return super().create_masked_load(pointers, mask, *rest, **named)

    def create_masked_store(self, pointers, value, mask, *rest):
        self._check(pointers, mask)
        return super().create_masked_store(pointers, value, mask, *rest)


# The interpreter reaches its one builder through several globals, so that object is changed in place.
_builder = interpreter.interpreter_builder
_builder.__class__ = _Builder
_builder.__init__()


_SCALARS = {
    name: interpreter._get_np_dtype(tl.dtype(name))
    for name in (*tl.dtype.SINT_TYPES, *tl.dtype.UINT_TYPES, "fp16", "bf16", "fp32")
}


def _numpy_dtype(dtype):
    """The interpreter's own builds its table anew on each call."""
    return np.dtype(np.uint64) if dtype.scalar.is_ptr() else _SCALARS[dtype.scalar.name]


@functools.cache
def _rewritten(function):
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _remembered(initialise, key, own=None):
    """Half of the interpreter's time goes to describing the same few types again and again."""
    known = {}

    def initialise_again(self, first, second):
        name = key(first, second)
        if name not in known:
            initialise(self, first, second)
            known[name] = dict(vars(self))
        vars(self).update(known[name])
        if own:
            setattr(self, own, first)

    return initialise_again


@functools.cache
def _patches():
    """What the interpreter changes in the language, as (owner, name, original, replacement)."""
    scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    scope.set_attr(JITFunction, "__call__", lambda self, *args, **kwargs: _rewritten(self.fn)(*args, **kwargs))
    scope.set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
    scope.set_attr(interpreter, "_get_np_dtype", _numpy_dtype)
    scope.set_attr(Handle, "__post_init__", lambda self: None)
    scope.set_attr(tl.tensor, "__init__", _remembered(tl.tensor.__init__, lambda _, kind: kind.name, "handle"))
    scope.set_attr(tl.block_type, "__init__", _remembered(tl.block_type.__init__, lambda of, shape: (of.name, *shape)))
    changes = {}
    for owner, name, original in scope._changes:
        changes.setdefault((owner, name), (owner, name, original, getattr(owner, name)))
    scope.restore()
    return list(changes.values())


@contextmanager
def _interpreting():
    patches = _patches()
    for owner, name, _, replacement in patches:
        setattr(owner, name, replacement)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        for owner, name, original, _ in patches:
            if original is interpreter._MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


_signature = functools.cache(inspect.signature)


def _memory_of(value):
    """The tensor that an argument points into, if any."""
    value = value.base if isinstance(value, TensorDescriptor) else value
    return value if isinstance(value, torch.Tensor) else None


def _argument(parameter, value):
    if parameter.is_constexpr:
        return value
    if isinstance(value, float):
        return tl.tensor(Handle(np.array([value], np.float32), tl.float32), tl.float32)
    return interpreter._implicit_cvt(value)


class InterpretedGpu(Gpu):
    """With few processors, small tests reach every tile, split tasks and programs that take several tasks."""

    kind = "interpreter"

    def __init__(self, *, graphs=True, processors=1, architecture=90, memory=2**30 + 2**26):
        chip = Chip("Triton's interpreter", architecture, processors, 166_912)
        super().__init__(chip, torch.device("cpu"), graphs=graphs)
        self.cuda, self._memory = FakeCuda(), memory
        self._warm_up = types.SimpleNamespace(running=False, done=set())  # shared with copies of this GPU

    def rated_bandwidth(self):
        return 1e9

    def memory(self):
        return self._memory, self._memory

    def empty(self, shape, dtype):
        """Fresh memory holds the worst that it could."""
        if np.prod(shape) * dtype.itemsize > self._memory:
            raise torch.OutOfMemoryError
        return self.cuda.on_device(torch.full(shape, torch.nan if dtype.is_floating_point else 2**30, dtype=dtype))

    def pinned(self, shape):
        return torch.zeros(shape, dtype=torch.int32)

    def launch(self, kernel, grid, *args, num_warps, num_stages=None, **constants):
        named = _signature(kernel.fn).bind(*args, **constants).arguments
        (programs,) = grid
        assert programs > 0
        if self._warm_up.running:
            with torch._C.DisableTorchFunctionSubclass():
                key = (kernel.fn, *(x if _memory_of(x) is None else _memory_of(x).data_ptr() for x in named.values()))
            if self.cuda.capturing:
                assert key in self._warm_up.done, "a capture cannot compile or load a kernel"
            elif key in self._warm_up.done:
                return
            else:
                self._warm_up.done.add(key)
                programs = 1
        self.cuda.enqueue(lambda: self._interpret(kernel, programs, named))

    def _interpret(self, kernel, programs, named):
        tensors = [x for x in map(_memory_of, named.values()) if x is not None]
        ends = [x.data_ptr() + (1 + np.dot(np.subtract(x.shape, 1), x.stride())) * x.itemsize for x in tensors]
        _builder.bounds = np.array([(x.data_ptr(), end) for x, end in zip(tensors, ends, strict=True)], np.uint64)
        _builder.rule = tensor_core.HOPPER if self.chip.architecture >= 90 else tensor_core.AMPERE
        _builder.set_grid_dim(programs, 1, 1)
        function = _rewritten(kernel.fn)
        with _interpreting():
            arguments = [_argument(parameter, named[parameter.name]) for parameter in kernel.params]
            for program in range(programs):
                _builder.set_grid_idx(program, 0, 0)
                function(*arguments)

    def capture(self, launches):
        """To save time, the run before a capture takes one program of each launch that no such run has had."""
        self._warm_up.running = True
        try:
            return super().capture(launches)
        finally:
            self._warm_up.running = False
