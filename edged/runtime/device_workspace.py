"""Holds a run's tensors on the GPU, and moves them only when a stage needs them elsewhere or in another type."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from edged.plan import Shape
from edged.runtime import cuda
from edged.runtime.backend import DeviceFault, OutOfProfile, check_fits
from edged.runtime.workspace import Workspace
from edged.tensorfile import Array

DType = np.dtype[Any]
# What TensorRT makes of a type at an engine's boundary: of int64 before version 10, of float64 always.
NARROWED: dict[DType, DType] = {
    np.dtype(np.int64): np.dtype(np.int32),
    np.dtype(np.float64): np.dtype(np.float32),
}


class DeviceTensor(NamedTuple):
    pointer: int
    shape: Shape
    dtype: DType
    # The type in the plan, of which `dtype` may be the narrowed form.
    planned: DType


def narrowed(name: str, value: Array, dtype: DType) -> Array:
    """`value` in C order and in an engine's type. Raises OutOfProfile rather than change a number beyond rounding."""
    if value.dtype == dtype:
        return np.asarray(value, order="C")
    if value.dtype not in NARROWED or NARROWED[value.dtype] != dtype:
        raise DeviceFault(f"{name!r} is {value.dtype}, but the next segment takes {dtype}")
    with np.errstate(over="ignore"):
        result = value.astype(dtype, order="C")
    changed = np.isinf(result) != np.isinf(value) if dtype.kind == "f" else result != value
    if changed.any():
        raise OutOfProfile(f"{name!r} holds {value[changed].flat[0]}, which does not fit the engine's {dtype}")
    return result


class DeviceWorkspace(Workspace):
    """One stream, and one buffer for each tensor. A buffer is written once in a run, so it may grow just before."""

    def __init__(self) -> None:
        super().__init__()
        self._driver = cuda.driver()
        self.device: dict[str, DeviceTensor] = {}
        self.activations = cuda.Buffer()
        self._buffers: defaultdict[tuple[str, DType], cuda.Buffer] = defaultdict(cuda.Buffer)
        # Owners of memory that queued work refers to.
        self._held: list[object] = []
        self._stream = cuda.take_stream()
        self.stream = int(self._stream.handle)

    @contextmanager
    def active(self, inputs: Mapping[str, Array]) -> Iterator[None]:
        with cuda.current(), super().active(inputs):
            try:
                yield
            finally:
                # After a failure too: this is where a kernel's fault shows, and the caller's arrays may be in use.
                try:
                    self.synchronize()
                finally:
                    self.device, self._held = {}, []

    def synchronize(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def hold(self, owner: object) -> None:
        """Keeps `owner` alive until the run has ended."""
        self._held.append(owner)

    def reserve(self, name: str, dtype: DType, size: int) -> int:
        return self._buffers[name, dtype].reserve(size)

    def adopt(self, name: str, tensor: DeviceTensor) -> None:
        """Takes a tensor in another library's memory as it is, unless TensorRT would refuse its address."""
        size = math.prod(tensor.shape) * tensor.dtype.itemsize
        if not size or tensor.pointer % cuda.ALIGNMENT:
            pointer = self.reserve(name, tensor.dtype, size)
            if size:
                self._driver.memcpy_dtod_async(pointer, tensor.pointer, size, self._stream)
            tensor = tensor._replace(pointer=pointer)
        self.device[name] = tensor

    def to_device(self, name: str, dtype: DType) -> DeviceTensor:
        tensor = self.device.get(name)
        if tensor is not None and tensor.dtype == dtype:
            return tensor
        original = self.fetch([name])[name]
        value = narrowed(name, original, dtype)
        tensor = DeviceTensor(self.reserve(name, dtype, value.nbytes), value.shape, dtype, original.dtype)
        if value.size:
            self.hold(value)
            self._driver.memcpy_htod_async(tensor.pointer, value, self._stream)
        self.device[name] = tensor
        return tensor

    def fetch(self, names: Iterable[str]) -> dict[str, Any]:
        names = list(names)
        absent = {name: self.device[name] for name in names if name not in self.host}
        if absent:
            copies = {name: np.empty(tensor.shape, tensor.dtype) for name, tensor in absent.items()}
            for name, tensor in absent.items():
                self._download(tensor, copies[name])
            self.synchronize()
            self.host.update({name: copy.astype(absent[name].planned, copy=False) for name, copy in copies.items()})
        return super().fetch(names)

    def fetch_into(self, arrays: Mapping[str, Array]) -> None:
        rest = {}
        for name, array in arrays.items():
            tensor = self.device.get(name)
            if tensor is None or tensor.dtype != tensor.planned:
                rest[name] = array
            else:
                check_fits(name, tensor.shape, tensor.dtype, array)
                self._download(tensor, array)
        super().fetch_into(rest)

    def _download(self, tensor: DeviceTensor, array: Array) -> None:
        if array.size:
            self._driver.memcpy_dtoh_async(array, tensor.pointer, self._stream)

    def close(self) -> None:
        for buffer in (self.activations, *self._buffers.values()):
            buffer.free()
        if self._stream is not None:
            cuda.return_stream(self._stream)
            self._stream = None
