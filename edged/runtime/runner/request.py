"""One request as the runner holds it, and its check against a model's signature."""

import threading
import zlib
from collections.abc import Callable
from typing import Any

from edged.errors import EdgedError, InvalidRequest
from edged.protocol.arrays import STRING, type_name
from edged.runtime.backend import Backend
from edged.schema.plan import Shape, Signature, TensorSpec
from edged.tensorfile import Array, Tensors
from edged.text import listed, shape_text, suggestion

# The inputs' shapes, and the value of the model's flag if it has one.
ShapeKey = tuple[tuple[tuple[str, Shape], ...], int | None]


class Request:
    """A request, which lasts while a client repeats the same request on the same memory."""

    # Whether it never joins a batch.
    runs_alone = False

    def __init__(
        self, inputs: Tensors, wanted: list[str] | None, timeout: float, abandon: Callable[[EdgedError], None]
    ) -> None:
        self.inputs = inputs
        self.wanted = wanted
        self.timeout = timeout
        # Answers the client from another thread, for a run that will never return.
        self.abandon = abandon
        self.deadline = 0.0
        # When it arrived, if that was some time before it was read.
        self.arrived = 0.0
        # Whether it had to wait for its last turn, and how long that turn took.
        self.has_queued, self.run_seconds = False, 0.0
        # The inputs' shapes, once the request has been recorded.
        self.shape_key: ShapeKey | None = None
        # The inode of the client's shared memory, and the backend on which this request ended an earlier runner.
        self.memory_id = 0
        self.faulted_on: str | None = None
        self.checked_against: Signature | None = None
        self.output_names: list[str] = []
        # The outputs' places in shared memory, once known; the slot that gave those shapes; the one bound to them.
        self.outputs: Tensors | None = None
        self.shaped_by: object = None
        self.bound_to: Any = None
        self.time_segments = False
        self.segment_seconds: list[float] = []
        # Held while the request sleeps in a queue; another request's batch may leave its answer here.
        self.asleep = threading.Lock()
        self.asleep.acquire()
        self.batched: tuple[list[Any], Any] | None = None
        # Whether it was woken without a turn or an answer, because its client has left.
        self.withdrawn = False

    def given(self) -> Tensors:
        """The inputs that the client sent."""
        return self.inputs

    def is_on_host(self) -> bool:
        """Whether its inputs can be copied without a download from the device."""
        return True

    def run_on(self, backend: Backend) -> list[Any]:
        return backend.run(self.inputs, self.output_names)

    def commit(self) -> None:
        """Is called when nothing can make the request fail any more."""

    def fingerprint(self) -> str:
        """A text that is the same when the client sends this request again."""
        checksums = [zlib.crc32(array.tobytes()) for array in self.given().values() if type_name(array) != STRING]
        return f"{self.memory_id} {checksums}"

    def check(self, signature: Signature) -> None:
        expected = {spec.name: spec for spec in signature.inputs}
        for name, array in self.given().items():
            if name not in expected:
                raise InvalidRequest(
                    f"the model has no input {name!r}{suggestion(name, expected)}; expected {listed(expected, 20)}"
                )
            _check_tensor(expected[name], array)
        if missing := [spec for name, spec in expected.items() if name not in self.inputs]:
            spec = missing[0]
            raise InvalidRequest(f"input {spec.name!r} is missing; expected {spec.dtype}{shape_text(spec.shape)}")
        offered = [spec.name for spec in signature.outputs]
        for name in self.wanted or ():
            if name not in offered:
                raise InvalidRequest(
                    f"the model has no output {name!r}{suggestion(name, offered)}; expected {listed(offered, 20)}"
                )
        self.output_names = list(dict.fromkeys(self.wanted or offered))
        self.checked_against = signature


def _check_tensor(spec: TensorSpec, array: Array) -> None:
    if type_name(array) != spec.dtype:
        raise InvalidRequest(f"input {spec.name!r} is {type_name(array)}; expected {spec.dtype}")
    if spec.shape is not None and (
        len(spec.shape) != array.ndim
        or any(isinstance(want, int) and want != size for want, size in zip(spec.shape, array.shape, strict=True))
    ):
        raise InvalidRequest(
            f"input {spec.name!r} has shape {shape_text(array.shape)}; expected {shape_text(spec.shape)}"
        )
