"""A segment that a TensorRT engine runs. TensorRT reports failure by what it returns, so all of that is checked."""

from __future__ import annotations

import functools
import math
import mmap
import threading
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edged.compiler.library import Unavailable, load_library, tells_of_shortage
from edged.errors import EdgedError, OutOfMemory, StoreError
from edged.plan import Segment, Shape, ShapeRange, TensorSpec
from edged.runtime import cuda
from edged.runtime.backend import DeviceFault, OutOfProfile
from edged.runtime.device_workspace import NARROWED, DeviceTensor, DeviceWorkspace, DType, narrowed
from edged.tensorfile import Array
from edged.text import listed, shape_text

_loading = threading.Lock()


class _Port(NamedTuple):
    name: str
    dtype: DType
    planned: DType
    # With -1 for each size that is left open.
    shape: Shape
    # True of shape tensors, which TensorRT reads and writes with the CPU.
    on_host: bool


class EngineStage:
    """Opened, used and closed while the workspace is active."""

    def __init__(self, segment: Segment, workspace: DeviceWorkspace) -> None:
        self._segment = segment
        self._workspace = workspace
        self._allocators: dict[str, Any] = {}
        self._shape_tensors: dict[str, Array] = {}
        try:
            # Of two that were made at once, TensorRT might go on using the logger of the one that was dropped.
            with _loading:
                self._library = load_library()
        except Unavailable as error:
            raise DeviceFault(str(error)) from None
        try:
            self._load()
        except BaseException:
            self.close()
            raise

    def _load(self) -> None:
        self._runtime = self._checked(self._library.trt.Runtime(self._library.logger), "start")
        path = Path(self._segment.engine_file or "")
        try:
            # Mapped, the file's pages can be dropped while TensorRT makes its own copy of the weights.
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
                self._engine = self._checked(self._runtime.deserialize_cuda_engine(content), "load")
        except (OSError, ValueError) as error:
            raise StoreError(f"cannot read the engine {path}: {error}") from None
        self._inputs = self._ports("INPUT", self._segment.inputs)
        self._outputs = self._ports("OUTPUT", self._segment.outputs)
        if missing := {spec.name for spec in self._segment.outputs} - {port.name for port in self._outputs}:
            raise self._fault(f"lacks the output {listed(sorted(missing))}")
        self._ranges = {port.name: self._range(port) for port in self._inputs}
        self._context = self._checked(self._library.create_context(self._engine), "make a context for")
        self.activation_bytes = self._library.activation_bytes(self._engine)

    def _ports(self, mode: str, specs: list[TensorSpec]) -> list[_Port]:
        planned = {spec.name: spec for spec in specs}
        names = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        names = [name for name in names if self._engine.get_tensor_mode(name).name == mode]
        if unknown := [name for name in names if name not in planned]:
            raise self._fault(f"has an {mode.lower()} {unknown[0]!r} that the plan does not know")
        return [self._port(name, planned[name]) for name in names]

    def _port(self, name: str, spec: TensorSpec) -> _Port:
        dtype, shape = self._library.numpy_dtype(self._engine.get_tensor_dtype(name)), _sizes(self._engine, name)
        wider = [wide for wide, narrow in NARROWED.items() if narrow == dtype]
        if spec.dtype not in [each.name for each in (dtype, *wider)]:
            raise self._fault(f"has {name!r} as {dtype}, and the plan as {spec.dtype}")
        if shape is None or (spec.shape is not None and len(spec.shape) != len(shape)):
            raise self._fault(f"has {name!r} as {shape_text(shape)}, and the plan as {shape_text(spec.shape)}")
        if self._engine.get_tensor_format(name).name != "LINEAR":
            raise self._fault(f"does not keep {name!r} in row-major order")
        return _Port(name, dtype, np.dtype(spec.dtype), shape, self._engine.get_tensor_location(name).name == "HOST")

    def _range(self, port: _Port) -> ShapeRange:
        if -1 not in port.shape:
            return ShapeRange(port.shape, port.shape, port.shape)
        return ShapeRange(*map(tuple, self._engine.get_tensor_profile_shape(port.name, 0)))

    def use_activations(self, pointer: int, size: int) -> None:
        self._library.set_activation_memory(self._context, pointer, size)

    def run(self) -> None:
        workspace = self._workspace
        for port in self._inputs:
            self._set_input(port)
        places = [self._place_output(port) for port in self._outputs]
        enqueued = self._context.execute_async_v3(workspace.stream)
        for allocator in self._allocators.values():
            allocator.raise_failure()
        self._checked(enqueued, "run")
        for port, place in zip(self._outputs, places, strict=True):
            if isinstance(place, np.ndarray):
                workspace.synchronize()
                workspace.host[port.name] = place.astype(port.planned)
            else:
                workspace.device[port.name] = self._allocated(port) if place is None else place

    def _set_input(self, port: _Port) -> None:
        if port.on_host:
            value = narrowed(port.name, self._workspace.fetch([port.name])[port.name], port.dtype)
            if (values := self._segment.shape_values.get(port.name)) is not None:
                _check_within(values, tuple(value.ravel().tolist()), f"the value of {port.name!r}")
            copy = self._shape_tensor(port, value.shape)
            copy[...] = value
            pointer, shape = copy.ctypes.data, value.shape
        else:
            pointer, shape, _, _ = self._workspace.to_device(port.name, port.dtype)
        _check_within(self._ranges[port.name], shape, f"the shape of {port.name!r}")
        if -1 in port.shape:
            self._checked(self._context.set_input_shape(port.name, shape), f"set the shape of {port.name!r} for")
        self._set_address(port, pointer)

    def _place_output(self, port: _Port) -> DeviceTensor | Array | None:
        """Where the output will be; None if its shape depends on data, so that TensorRT must ask for the memory."""
        # `infer_shapes` would tell this too, but in 8.6 and 10.3 it raises its error without holding the GIL.
        shape = _sizes(self._context, port.name)
        if shape is None or len(shape) != len(port.shape):
            raise OutOfProfile(f"TensorRT refuses these shapes together: {self._library.log.take_errors()}")
        if port.on_host:
            if -1 in shape:
                raise self._fault(f"leaves the size of the shape tensor {port.name!r} open")
            array = self._shape_tensor(port, shape)
            self._set_address(port, array.ctypes.data)
            return array
        if -1 in shape and port.name not in self._allocators:
            allocator = _allocator_type(self._library.trt)(self._workspace, port)
            self._checked(self._context.set_output_allocator(port.name, allocator), f"allocate {port.name!r} for")
            self._allocators[port.name] = allocator
        if port.name in self._allocators:
            self._allocators[port.name].reset()
            return None
        pointer = self._workspace.reserve(port.name, port.dtype, math.prod(shape) * port.dtype.itemsize)
        self._set_address(port, pointer)
        return DeviceTensor(pointer, shape, port.dtype, port.planned)

    def _allocated(self, port: _Port) -> DeviceTensor:
        allocator = self._allocators[port.name]
        shape = allocator.shape
        if shape is None or len(shape) != len(port.shape) or min(shape, default=0) < 0:
            raise self._fault(f"did not report the shape of {port.name!r}")
        size = math.prod(shape) * port.dtype.itemsize
        if size > allocator.size:
            raise self._fault(f"reports {port.name!r} as {shape_text(shape)}, but asked for {allocator.size} bytes")
        return DeviceTensor(self._workspace.reserve(port.name, port.dtype, size), shape, port.dtype, port.planned)

    def _shape_tensor(self, port: _Port, shape: Shape) -> Array:
        """Aligned host memory. It is at a new address each time, so that TensorRT cannot take its value as known."""
        size = math.prod(shape) * port.dtype.itemsize
        block = np.zeros(size + cuda.ALIGNMENT, np.uint8)
        array = np.ndarray(shape, port.dtype, block, -block.ctypes.data % cuda.ALIGNMENT)
        self._shape_tensors[port.name] = array
        return array

    def _set_address(self, port: _Port, pointer: int) -> None:
        self._checked(self._context.set_tensor_address(port.name, pointer), f"set the address of {port.name!r} for")

    def _checked(self, result: Any, action: str) -> Any:
        if result is not None and result is not False:
            return result
        words = self._library.log.take_errors() or "it gave no reason"
        message = f"TensorRT cannot {action} {self._label()}: {words}"
        raise OutOfMemory(message) if tells_of_shortage(words) else DeviceFault(message)

    def _fault(self, what: str) -> EdgedError:
        return DeviceFault(f"{self._label()} {what}")

    def _label(self) -> str:
        return f"the engine that begins at {self._segment.nodes[0]!r}"

    def interrupt(self) -> None:
        """Work that is queued on the GPU cannot be recalled."""

    def close(self) -> None:
        # In this order: each must outlive the one before it.
        self._context = self._engine = self._runtime = None
        self._allocators = {}


def _sizes(owner: Any, name: str) -> Shape | None:
    """None for TensorRT's invalid shape, whose length is -1."""
    try:
        return tuple(owner.get_tensor_shape(name))
    except ValueError:
        return None


def _check_within(allowed: ShapeRange, sizes: Shape, what: str) -> None:
    if not allowed.holds(sizes):
        raise OutOfProfile(
            f"{what} is {shape_text(sizes)}, outside the engine's range of "
            f"{shape_text(allowed.min)} to {shape_text(allowed.max)}"
        )


@functools.cache
def _allocator_type(trt: Any) -> Any:
    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        """TensorRT calls this during `execute_async_v3`, and swallows whatever it raises."""

        def __init__(self, workspace: DeviceWorkspace, port: _Port) -> None:
            super().__init__()
            self._workspace = workspace
            self._port = port
            self._failure: Exception | None = None
            self.reset()

        def reset(self) -> None:
            self.shape: Shape | None = None
            self.size = 0

        def raise_failure(self) -> None:
            failure, self._failure = self._failure, None
            if failure is not None:
                raise failure

        def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int:
            try:
                pointer = self._workspace.reserve(self._port.name, self._port.dtype, size)
                if pointer % max(alignment, 1):
                    raise DeviceFault(f"TensorRT wants {tensor_name!r} aligned to {alignment} bytes")
            except Exception as error:
                self._failure = error
                return 0
            self.size = size
            return pointer

        def reallocate_output_async(self, tensor_name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            return self.reallocate_output(tensor_name, memory, size, alignment)

        def notify_shape(self, tensor_name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    return Allocator
