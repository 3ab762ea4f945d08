"""The CUDA driver, through pycuda. Every failure becomes OutOfMemory or DeviceFault."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from edged.errors import EdgedError, OutOfMemory
from edged.runtime.backend import DeviceFault

_starting = threading.Lock()


class DeviceFacts(NamedTuple):
    name: str
    compute_capability: str
    multiprocessors: int
    memory_bytes: int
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
            memory_bytes=device.total_memory(),
            driver=f"{major}.{minor // 10}",
        )
    except module.Error as error:
        raise DeviceFault(f"the CUDA device does not answer: {error}") from None


@functools.cache
def _primary_context() -> Any:
    # TensorRT and onnxruntime use the primary context, so only there do our pointers and streams hold for them.
    return driver().Device(0).retain_primary_context()


@contextmanager
def current() -> Iterator[None]:
    """Makes the context current on this thread, and translates the driver's errors."""
    module = driver()
    try:
        with _starting:
            context = _primary_context()
        context.push()
        try:
            yield
        finally:
            # pycuda aborts the process if a thread ends with a context on its stack.
            module.Context.pop()
    except module.Error as error:
        raise _failure(error) from None


def is_lost(*, guess: bool = False) -> bool:
    """Whether a kernel's fault has ended all use of the GPU in this process. Without pycuda, `guess` is all we have."""
    try:
        module = driver()
    except DeviceFault:
        return guess
    try:
        with _starting:
            context = _primary_context()
        context.push()
        try:
            module.Context.synchronize()
        finally:
            module.Context.pop()
    except module.Error as error:
        return not isinstance(error, module.MemoryError)
    return False


def _failure(error: Exception) -> EdgedError:
    if is_lost():
        return DeviceFault(f"CUDA failed: {error}", sticky=True)
    if isinstance(error, driver().MemoryError):
        return OutOfMemory(f"the GPU is out of memory: {error}")
    return DeviceFault(f"CUDA failed: {error}")
