"""Connects to one model, reconnects when needed, and keeps arrays over the shared memory."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from edged.client.transport import Transport
from edged.errors import DeadlineExceeded, InvalidRequest, Unreachable
from edged.protocol.arrays import Array, TensorLayout, is_view, value_of
from edged.protocol.channel import RECONNECTIONS, Channel
from edged.protocol.frames import Predict, Result, Run, SequenceControl

_FIRST_RETRY_DELAY = 0.005
_MAX_TIMEOUT = 1e9
_LARGE_BYTES = 1 << 20
_connections: weakref.WeakSet[ModelConnection] = weakref.WeakSet()


class ModelConnection:
    """A connection to a model's runner, for one thread at a time. A `put` opens it again after a `close`."""

    def __init__(self, transport: Transport, name: str, poll_seconds: float = 0.0) -> None:
        self.result = Result([], "", "")
        # These are views of the shared memory if `all_views`. Otherwise some are copies, made anew for each answer.
        self.outputs: dict[str, Any] = {}
        self.all_views = False
        self.inputs: dict[str, Array] = {}
        self._transport, self.name = transport, name
        self.channel = Channel(poll_seconds)
        self._timeout: float | None = None
        self._last_request: object = None
        self._closed = True
        self.sequence: SequenceControl | None = None
        self.predict: Predict | None = None
        # Whether its shared memory is worth giving back, and how many sweeps of its pool it has sat out.
        self.is_large, self.sweeps = False, 0
        _connections.add(self)

    def put(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None,
        timeout: float | None,
        time_segments: bool = False,
    ) -> None:
        """Copies inputs into the shared memory, and describes the request."""
        wanted = None if outputs is None else list(outputs)
        if isinstance(outputs, str) or not all(isinstance(name, str) for name in (*inputs, *(wanted or ()))):
            raise InvalidRequest("inputs are keyed by name, and outputs are a list of names")
        if timeout is not None and not 0 < timeout < _MAX_TIMEOUT:
            raise InvalidRequest(f"the timeout is {timeout}; expected a positive number of seconds, or None")
        self._last_request, self._closed = None, False
        layout = TensorLayout(inputs.items())
        memory = self._reserve(layout.size)
        self.is_large = self.channel.shared_bytes >= _LARGE_BYTES
        layout.write(memory)
        self.channel.describe(Run(layout.tensors, wanted, [], timeout, time_segments, self.sequence, self.predict))
        self.inputs = {tensor.name: value_of(tensor, memory) for tensor in layout.tensors if is_view(tensor)}
        if len(self.inputs) == len(inputs) and not time_segments:
            self._last_request = wanted, timeout
        if timeout != self._timeout:
            self._timeout = timeout
            self.channel.set_timeout(timeout)

    def put_again(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None, timeout: float | None) -> bool:
        """Does the work of `put` quickly, if nothing but the values differs from the last."""
        views = self.inputs
        try:
            if self._last_request != (None if outputs is None else list(outputs), timeout) or len(inputs) != len(views):
                return False
            for name, view in views.items():
                array = inputs[name]
                if array.shape != view.shape or array.dtype != view.dtype:
                    return False
                view[...] = array
        except (AttributeError, LookupError, TypeError):
            return False
        return True

    def run(self) -> None:
        try:
            result = self.channel.exchange()
        except OSError as error:
            result = self._reconnect_and_run(error)
        if result is not self.result or not self.all_views:
            self.outputs = {tensor.name: value_of(tensor, self.channel.outputs) for tensor in result.outputs}
            self.result, self.all_views = result, all(map(is_view, result.outputs))
            self.is_large = self.channel.shared_bytes >= _LARGE_BYTES

    def close(self) -> None:
        self.channel.close()
        self.inputs, self.outputs, self._last_request, self._closed = {}, {}, None, True

    def _reserve(self, size: int) -> memoryview:
        return self.channel.reserve(size)

    def _reconnect_and_run(self, error: OSError) -> Result:
        if self._closed:
            raise InvalidRequest("this bound call is closed, or belongs to the process that this one was forked from")
        deadline = self._timeout and time.monotonic() + self._timeout
        for attempt in range(RECONNECTIONS):
            if attempt:
                time.sleep(_FIRST_RETRY_DELAY * 2 ** (attempt - 1))
            left = deadline and deadline - time.monotonic()
            if isinstance(error, BlockingIOError) or (left is not None and left < 0.001):
                raise DeadlineExceeded(f"{self.name!r} did not answer within {self._timeout:g} s")
            try:
                sock = self._transport.upgrade(self.name, left, self.predict.format if self.predict else None)
                self.channel.connect(sock)
                result = self.channel.exchange()
                self.channel.set_timeout(self._timeout)
                return result
            except OSError as again:
                error = again
        raise Unreachable(f"the connection to {self.name!r} keeps breaking: {error}") from error


def _close_inherited() -> None:
    """Closes the connections in a forked child, which would share its parent's memory and read its answers."""
    for connection in list(_connections):
        connection.close()


os.register_at_fork(after_in_child=_close_inherited)
