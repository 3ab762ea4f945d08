"""The CUDA driver, through pycuda. Every failure becomes OutOfMemory or DeviceFault."""

from __future__ import annotations

import ctypes
import functools
import mmap
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from edged.errors import OutOfMemory
from edged.runtime.backend import DeviceFault
from edged.tensorfile import Array

ALIGNMENT = 256

_starting = threading.Lock()
_idle_streams: list[Any] = []


class DeviceFacts(NamedTuple):
    name: str
    compute_capability: str
    multiprocessors: int
    # Whether its memory is the board's own, as on every Jetson.
    integrated: bool
    # The newest CUDA that the driver supports, such as "12.6".
    driver: str


@functools.cache
def driver() -> Any:
    """pycuda's driver module, started. A failure is not remembered."""
    try:
        import pycuda.driver as module
    except ImportError as error:
        if (error.name or "").partition(".")[0] == "pycuda" and isinstance(error, ModuleNotFoundError):
            raise DeviceFault("there is no CUDA device that edged can use: pycuda is not installed") from None
        raise DeviceFault(f"there is no CUDA device: {error}") from None
    try:
        module.init()
        count = module.Device.count()
    except module.Error as error:
        raise DeviceFault(f"there is no CUDA device: {error}") from None
    if not count:
        raise DeviceFault("there is no CUDA device")
    return module


def device_facts() -> DeviceFacts:
    """Raises DeviceFault, which says why, where there is no device. Creates no context."""
    module = driver()
    try:
        device = module.Device(0)
        major, minor = divmod(module.get_driver_version(), 1000)
        return DeviceFacts(
            name=device.name(),
            compute_capability="{}.{}".format(*device.compute_capability()),
            multiprocessors=device.get_attribute(module.device_attribute.MULTIPROCESSOR_COUNT),
            integrated=bool(device.get_attribute(module.device_attribute.INTEGRATED)),
            driver=f"{major}.{minor // 10}",
        )
    except module.Error as error:
        raise DeviceFault(f"the CUDA device does not answer: {error}") from None


@contextmanager
def current() -> Iterator[None]:
    """Makes the context current on this thread, and translates the driver's errors."""
    module = driver()
    try:
        with _pushed():
            yield
    except module.Error as error:
        if is_lost():
            raise DeviceFault(f"CUDA failed: {error}", sticky=True) from None
        if isinstance(error, module.MemoryError):
            raise OutOfMemory(f"the GPU is out of memory: {error}") from None
        raise DeviceFault(f"CUDA failed: {error}") from None


def is_lost(*, guess: bool = False) -> bool:
    """Whether a kernel's fault has ended all use of the GPU in this process. Without pycuda, `guess` is all we have."""
    try:
        module = driver()
    except DeviceFault:
        return guess
    try:
        with _pushed():
            module.Context.synchronize()
    except module.Error as error:
        return not isinstance(error, module.MemoryError)
    return False


@contextmanager
def _pushed() -> Iterator[None]:
    with _starting:
        context = _primary_context()
    context.push()
    try:
        yield
    finally:
        # pycuda aborts the process if a thread ends with a context on its stack.
        driver().Context.pop()


@functools.cache
def _primary_context() -> Any:
    # TensorRT and onnxruntime use the primary context, so only there do our pointers and streams hold for them.
    return driver().Device(0).retain_primary_context()


def take_stream() -> Any:
    try:
        return _idle_streams.pop()
    except IndexError:
        with current():
            return driver().Stream()


def return_stream(stream: Any) -> None:
    """Streams are used again and never destroyed: a traceback can keep a session that knows one alive for longer."""
    _idle_streams.append(stream)


class Buffer:
    """Device memory that grows on demand. Use it while the context is current and no queued work refers to it."""

    def __init__(self) -> None:
        self._allocation: Any = None
        self._size = 0

    def reserve(self, size: int) -> int:
        """The address of at least `size` bytes. It is never null, which TensorRT refuses even for an empty tensor."""
        if self._allocation is None or size > self._size:
            # Freeing stalls the whole device, so sizes that creep up must not cause it each time.
            size = max(size, self._size * 3 // 2, 1)
            self.free()
            self._allocation, self._size = driver().mem_alloc(size), size
        return int(self._allocation)

    def free(self) -> None:
        allocation, self._allocation, self._size = self._allocation, None, 0
        if allocation is not None:
            allocation.free()


class Pins:
    """Page-locks arrays, so that the GPU copies them directly. Where that fails, copies are only slower."""

    def __init__(self, arrays: Iterable[Array]) -> None:
        self._arrays = list(arrays)
        self._addresses: list[int] = []
        with suppress(DeviceFault, OutOfMemory, OSError), current():
            for start, end in spans(self._arrays):
                if _libcuda().cuMemHostRegister_v2(ctypes.c_void_p(start), ctypes.c_size_t(end - start), 0) == 0:
                    self._addresses.append(start)

    def close(self) -> None:
        with suppress(DeviceFault, OutOfMemory), current():
            for address in self._addresses:
                _libcuda().cuMemHostUnregister(ctypes.c_void_p(address))
        self._arrays, self._addresses = [], []


def spans(arrays: Iterable[Array]) -> list[tuple[int, int]]:
    """The address ranges of the arrays, joined where they share a page, as a page can be locked only once."""
    joined: list[tuple[int, int]] = []
    for start, end in sorted((array.ctypes.data, array.ctypes.data + array.nbytes) for array in arrays if array.size):
        if joined and start // mmap.PAGESIZE <= (joined[-1][1] - 1) // mmap.PAGESIZE:
            joined[-1] = (joined[-1][0], max(joined[-1][1], end))
        else:
            joined.append((start, end))
    return joined


@functools.cache
def _libcuda() -> ctypes.CDLL:
    # pycuda's own `register_host_memory` has raised SystemError since 2024.1.2 (inducer/pycuda#459).
    return ctypes.CDLL("libcuda.so.1")
