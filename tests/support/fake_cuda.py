"""A stand-in for `torch.cuda` that is as late as a GPU may be: work runs only once the host waits for it.

A missing wait thus reads stale memory, and a pinned buffer that is reused too soon uploads the wrong words.
"""

from collections import deque
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

# These touch no element. `__get__` reads a property, such as the shape.
_METADATA = {"__get__", "__getitem__", "__len__", "data_ptr", "dim", "numel", "size", "stride", "unbind", "view"}
_DOWNLOADS = {"__bool__", "__float__", "__int__", "cpu", "equal", "item", "numpy", "tolist"}


class DeviceTensor(Tensor):
    """Device memory. A non-blocking copy and `zero_` are queued, and other operations first run the queue."""

    cuda_api = None

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name == "zero_" or (name == "copy_" and kwargs.get("non_blocking")):
            cls.cuda_api.enqueue(partial(function, *args))
            return args[0]
        if name in _DOWNLOADS or not (name in _METADATA or cls.cuda_api.capturing):
            cls.cuda_api.synchronize()
        if name == "cpu":
            with torch._C.DisableTorchFunctionSubclass():
                return args[0].clone()
        return super().__torch_function__(function, types, args, kwargs)


class FakeCuda:
    """One device with one queue. Any other stream serves only to capture a graph."""

    def __init__(self):
        self.pending = deque()
        self._queued = 0  # ever
        self._captured = None
        self._on_default_stream = True
        self._tensor_type = type("DeviceTensor", (DeviceTensor,), {"cuda_api": self})

    @property
    def capturing(self):
        return self._captured is not None

    def on_device(self, tensor):
        return tensor.as_subclass(self._tensor_type)

    def enqueue(self, work):
        if self.capturing:
            self._captured.append(work)
        else:
            assert self._on_default_stream, "nothing orders this work with the default stream's"
            self.pending.append(work)
            self._queued += 1

    def synchronize(self):
        self._run_until(self._queued)

    def _run_until(self, count):
        if self.capturing:
            raise RuntimeError("operation not permitted when stream is capturing")
        try:
            with torch._C.DisableTorchFunctionSubclass():
                while self._queued - len(self.pending) < count:
                    self.pending.popleft()()
        except BaseException:
            self.pending.clear()  # or the next test would run the rest
            raise

    def current_stream(self, device):
        return self

    def Stream(self, device):
        return object()

    @contextmanager
    def stream(self, stream):
        self._on_default_stream = False
        try:
            yield
        finally:
            self._on_default_stream = True

    def Event(self):
        """Like CUDA's, one that was never recorded waits for nothing."""
        event = SimpleNamespace(count=0)
        event.record = lambda stream: setattr(event, "count", self._queued)
        event.synchronize = lambda: self._run_until(event.count)
        return event

    def CUDAGraph(self):
        """A replay has the grids and the arguments of the capture."""
        works = []

        def capture_begin(capture_error_mode):
            if self._on_default_stream:
                raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
            self._captured = works

        def capture_end():
            self._captured = None

        def replay():
            for work in works:
                self.enqueue(work)

        return SimpleNamespace(capture_begin=capture_begin, capture_end=capture_end, replay=replay)
