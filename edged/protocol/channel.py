"""The client's side of one upgraded connection. It knows nothing of numpy, so that the supervisor can use it too."""

import select
import socket

import msgspec

from edged.errors import EdgedError, SequenceLost, error_from
from edged.protocol import frames
from edged.protocol.frames import REPEAT, RESULT, RUN, UNCHANGED, Ancillary, Error, Message, Result, Run, SpinReader
from edged.protocol.memory import SharedMemory, attach, is_oversized

# How often a request is sent again when its connection is lost. Inference has no side effects.
RECONNECTIONS = 10
# Seconds past a step's timeout for which its sender waits to hear that the step has not counted.
LATE_STEP_SECONDS = 5.0
# poll() would wait on another file if a second thread closed the socket, so it must end by itself.
_POLL_MS = 100


def sequence_lost(name: str, *, is_late: bool) -> SequenceLost:
    """The error for a sequence whose connection has ended. A step is never sent again."""
    cause = (
        "a step could not be stopped at its timeout"
        if is_late
        else "its runner stopped, the model was unloaded, a step was cancelled, or limits.sequence_idle passed"
    )
    return SequenceLost(f"this sequence of {name!r} has lost its state, because {cause}; start a new one")


class Channel:
    """Sends one request at a time. After an OSError, `connect` it again: the request and its memory are kept."""

    def __init__(self, poll_seconds: float = 0.0) -> None:
        self.sock: socket.socket | None = None
        self.outputs: memoryview | None = None
        self._reader = SpinReader(poll_seconds)
        self._inputs: SharedMemory | None = None
        self._result = Result([], "", "")
        self._request = self._next = REPEAT
        self._descriptor: int | None = None
        self._reserved = 0
        self._poller: select.poll | None = None

    @property
    def shared_bytes(self) -> int:
        inputs, outputs = self._inputs, self.outputs
        return (inputs.size if inputs else 0) + (len(outputs) if outputs else 0)

    @property
    def is_oversized(self) -> bool:
        """Whether an earlier request has left the memory for inputs far larger than the last one needed."""
        return self._inputs is not None and is_oversized(self._inputs.size, self._reserved)

    def connect(self, sock: socket.socket) -> None:
        self.disconnect()
        self.sock = sock

    def set_timeout(self, seconds: float | None) -> None:
        """Limits the wait for each answer on the present connection. A late one raises BlockingIOError."""
        if self.sock is None:
            return
        frames.set_timeout(self.sock, socket.SO_RCVTIMEO, seconds)
        self._poller = None
        # The kernel's timeout would not count the time in poll().
        if seconds is None:
            self._poller = select.poll()
            self._poller.register(self.sock, select.POLLIN)

    def reserve(self, size: int) -> memoryview:
        """Returns memory for the inputs of the next request."""
        self._reserved = size
        if self._inputs is None or self._inputs.size < size:
            self._drop_inputs()
            self._inputs = SharedMemory(size)
            self._descriptor = self._inputs.descriptor
        return self._inputs.view

    def describe(self, run: Run) -> None:
        request = frames.frame(RUN, msgspec.json.encode(run))
        if request != self._request:
            self._request = self._next = request

    def exchange(self) -> Result:
        """Runs the request last described. While outputs stay where they were, it returns the very same object."""
        sock = self.sock
        if sock is None:
            raise ConnectionResetError("not connected")
        try:
            frames.send(sock, self._next, self._descriptor)
            start, ancillary, _, _ = self._reader.poll_header(sock) or self._sleep_until_answer(sock)
            if start == UNCHANGED and self._next is REPEAT and self._descriptor is None and not ancillary:
                return self._result
            kind, length = self._take_header(sock, start, ancillary)
            return self._take_body(kind, frames.read_exactly(sock, length))
        except BaseException as error:
            self._recover(error)
            raise

    def _sleep_until_answer(self, sock: socket.socket) -> Message:
        # Linux wakes a thread in recvmsg() for nothing when the peer reads the request, but not one in poll().
        if poller := self._poller:
            poller.poll(_POLL_MS)
        return sock.recvmsg(*frames.HEADER_READ)

    def _take_header(self, sock: socket.socket, start: bytes, ancillary: Ancillary) -> tuple[int, int]:
        kind, length, descriptor = frames.finish_header(sock, start, ancillary)
        if descriptor is not None:
            try:
                self.outputs = attach(descriptor)
            except EdgedError:
                self.disconnect()
                raise
        return kind, length

    def _take_body(self, kind: int, body: bytes) -> Result:
        if kind != RESULT:
            error = frames.decode(body, Error, "the daemon's answer")
            raise error_from(error.code, error.message)
        if body:
            self._result = frames.decode(body, Result, "the daemon's answer")
        self._next, self._descriptor = REPEAT, None
        return self._result

    def _recover(self, error: BaseException) -> None:
        if isinstance(error, EdgedError):
            self._start_over()
        else:
            # Even after Ctrl-C, a late answer must not be taken for that of the next request.
            self.disconnect()

    def disconnect(self) -> None:
        if self.sock is not None:
            self.sock.close()
        self.sock = self._poller = None
        self._start_over()

    def close(self) -> None:
        self._drop_inputs()
        self.disconnect()
        self.outputs = None

    def _start_over(self) -> None:
        self._next = self._request
        self._descriptor = self._inputs.descriptor if self._inputs else None

    def _drop_inputs(self) -> None:
        if self._inputs is not None:
            self._inputs.close()
        self._inputs = self._descriptor = None
