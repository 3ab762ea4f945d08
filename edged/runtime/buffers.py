"""Memory that the GPU can reach: device buffers, pinned staging buffers, and clients' shared memory."""

from __future__ import annotations

import bisect
import ctypes
import threading
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import numpy as np

from edged.errors import OutOfMemory
from edged.runtime import allocations, cuda, libcuda
from edged.runtime.backend import DeviceFault
from edged.runtime.libcuda import DriverError
from edged.runtime.streams import Graph
from edged.tensorfile import Array

# The flag of both cuMemHostAlloc and cuMemHostRegister that lets kernels address the memory.
_DEVICE_MAP = 2

_shared: list[SharedRange] = []
_shared_lock = threading.Lock()


class AddressRange:
    """A range of addresses. The graphs that refer to it become stale when it is released."""

    def __init__(self) -> None:
        # Its address for the CPU and for kernels; 0 where it has none.
        self.host = self.device = 0
        self.size = 0
        self.graphs: WeakSet[Graph] = WeakSet()

    def _retire_graphs(self) -> None:
        for graph in self.graphs:
            graph.stale = True
        self.graphs.clear()

    def _map(self) -> None:
        with suppress(DriverError):
            self.device = libcuda.query("cuMemHostGetDevicePointer_v2", self.host, 0)


class _GrowingBuffer(AddressRange):
    """A buffer that grows on demand. Use it while the context is current and no queued work refers to it."""

    def reserve(self, size: int) -> None:
        """Makes room for `size` bytes, and for at least one: TensorRT refuses a null address even for no elements."""
        if max(size, 1) > self.size:
            # Freeing stalls the whole device, so sizes that creep up must not cause it each time.
            size = max(size, self.size * 3 // 2, 1)
            self.free()
            allocations.admit(size)
            self._allocate(size)
            self.size = size

    def free(self) -> None:
        if self.size:
            self._retire_graphs()
            self._release()
            self.host = self.device = self.size = 0

    def _allocate(self, size: int) -> None:
        raise NotImplementedError

    def _release(self) -> None:
        raise NotImplementedError


class DeviceBuffer(_GrowingBuffer):
    """Device memory that grows on demand."""

    def _allocate(self, size: int) -> None:
        self._allocation: Any = cuda.driver().mem_alloc(size)
        self.device = int(self._allocation)

    def _release(self) -> None:
        self._allocation.free()


class StagingBuffer(_GrowingBuffer):
    """Pinned host memory that grows on demand. Tensors that lie in pageable memory are copied through it."""

    def view(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Returns an array over the buffer, which is valid until the buffer grows or is freed."""
        return np.ndarray(shape, dtype, self._bytes)

    def _allocate(self, size: int) -> None:
        self.host = libcuda.query("cuMemHostAlloc", size, _DEVICE_MAP)
        self._bytes: Array = np.asarray(_Exported(self.host, size))
        self._map()

    def _release(self) -> None:
        libcuda.library().cuMemFreeHost(self.host)


class _Exported:
    """Exposes foreign memory to numpy. ctypes would make, and keep for ever, a new array type for each size."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, False)}


class SharedRange(AddressRange):
    """A connection's mapping. It is pinned whole, the first time that the GPU needs a tensor in it.

    The connection runs one request on it at a time, and closes it between two of them.
    """

    def __init__(self, view: memoryview) -> None:
        super().__init__()
        self.view = view
        self.host, self.size = ctypes.addressof(ctypes.c_char.from_buffer(view)), len(view)
        self._pinned: bool | None = None
        with _shared_lock:
            bisect.insort(_shared, self, key=_start)

    def pin(self) -> bool:
        """Pins the range, in one attempt only. If it fails, tensors go through staging buffers."""
        if self._pinned is None:
            self._pinned = False
            with suppress(DeviceFault, OutOfMemory), cuda.current():
                self._pinned = not libcuda.library().cuMemHostRegister_v2(self.host, self.size, _DEVICE_MAP)
                if self._pinned:
                    self._map()
        return self._pinned

    def close(self) -> None:
        with _shared_lock:
            _shared.remove(self)
        self._retire_graphs()
        if self._pinned:
            with suppress(DeviceFault, OutOfMemory), cuda.current():
                libcuda.library().cuMemHostUnregister(self.host)


def pinned_range(array: Array) -> SharedRange | None:
    """Pins and returns the shared range that holds the array. Returns None if there is none, or pinning fails."""
    address = array.ctypes.data
    with _shared_lock:
        index = bisect.bisect(_shared, address, key=_start)
        found = _shared[index - 1] if index else None
    return found if found and array.size and address + array.nbytes <= found.host + found.size and found.pin() else None


def _start(memory: AddressRange) -> int:
    return memory.host
