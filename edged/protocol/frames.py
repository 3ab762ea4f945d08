"""Frames: an eight-byte header, a JSON body, and at most one file descriptor."""

from __future__ import annotations

import array
import os
import select
import socket
import struct
from collections.abc import Iterable
from time import perf_counter
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from edged.errors import InvalidRequest, TooLarge
from edged.schema.vision import MAX_SIDE, Vision
from edged.text import size_text

T = TypeVar("T")

UPGRADE = "edged-frames/1"
HEADER = struct.Struct("<II")
RUN, RESULT, ERROR = 1, 2, 3
# TensorRT can use a tensor in place only at such an offset. Peers may send any other.
ALIGNMENT = 256
# Decoding JSON takes many times its size in memory, and holds up every other request meanwhile.
MAX_JSON = 32 << 20
# Left out of a frame only if it is this very object.
NO_DATA = Raw()
# The input of a `Predict`, and its format if it is a file such as a JPEG.
IMAGE, ENCODED = "image", "encoded"

# The same request again, and the same result again.
REPEAT, UNCHANGED = HEADER.pack(RUN, 0), HEADER.pack(RESULT, 0)
HEADER_READ = (HEADER.size, socket.CMSG_SPACE(4), int(socket.MSG_CMSG_CLOEXEC))
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)

Ancillary = list[tuple[int, int, Any]]
Count = Annotated[int, Meta(ge=0, le=1 << 48)]
_Side = Annotated[int, Meta(gt=0, le=MAX_SIDE)]
SequenceControl = Literal["start", "continue"]
Message = tuple[bytes, Ancillary, int, Any]

READ_IF_THERE = (*HEADER_READ[:2], HEADER_READ[2] | int(socket.MSG_DONTWAIT))
# With a slow peer or a busy machine, only one wait in this many begins with polling.
MAX_BACKOFF = 1024


class Tensor(Struct, omit_defaults=True):
    """A tensor. It lies in shared memory at `offset`, or in `data` as JSON. A sequence has `items` instead."""

    name: str
    dtype: str
    shape: Annotated[tuple[Count, ...], Meta(max_length=32)]
    offset: Count | None = None
    size: Count | None = None
    data: Raw = NO_DATA
    items: list[Tensor] | None = None


class Predict(Struct, frozen=True, omit_defaults=True):
    """Asks for a prediction in place of the model's outputs."""

    # That of the one input, IMAGE: a raw format, or ENCODED. With None, the inputs are the model's own.
    format: str | None
    threshold: float | None = None
    # Whether the answer is one output that holds JSON.
    json: bool = False
    # The rest is for front ends that prepare frames themselves: a description in place of the model's own, and the
    # height and width of the frame that positions refer to, if it is not of the input's size.
    vision: Vision | None = None
    size: tuple[_Side, _Side] | None = None


class Run(Struct, omit_defaults=True):
    inputs: list[Tensor]
    # All of them, if None.
    outputs: list[str] | None = None
    # Outputs to send as JSON.
    inline: list[str] = []
    timeout: Annotated[float, Meta(gt=0)] | None = None
    # Also report the time of each segment of the plan.
    time_segments: bool = False
    # Makes this a step of the connection's sequence.
    sequence: SequenceControl | None = None
    predict: Predict | None = None


class Result(Struct, omit_defaults=True):
    outputs: list[Tensor]
    backend: str
    reason: str
    segment_seconds: list[float] = []


class Error(Struct):
    code: str
    message: str


def aligned(offset: int) -> int:
    return offset + -offset % ALIGNMENT


def frame(kind: int, body: bytes) -> bytes:
    return HEADER.pack(kind, len(body)) + body


def decode(body: bytes | bytearray | memoryview, kind: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{what} is malformed: {error}") from None


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(f"the request has {size_text(size)}, and limits.request is {size_text(limit)}")


def check_json_size(size: int, limit: int) -> None:
    check_size(size, limit)
    if size > MAX_JSON:
        raise TooLarge(f"the request has over {size_text(MAX_JSON)} of JSON; send large tensors in binary")


def send(sock: socket.socket, data: bytes, descriptor: int | None = None) -> None:
    if descriptor is not None:
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor]))
        data = data[sock.sendmsg([data], [rights], _NO_SIGNAL) :]
    if data:
        sock.sendall(data, _NO_SIGNAL)


def finish_header(sock: socket.socket, start: bytes, ancillary: Ancillary) -> tuple[int, int, int | None]:
    """Takes what `sock.recvmsg(*HEADER_READ)` gave, and returns the frame's kind, length and descriptor.

    Callers make that call themselves, so that a bare header costs them one comparison and no more.
    """
    descriptor = first_descriptor(ancillary)
    try:
        kind, length = HEADER.unpack(start + read_exactly(sock, HEADER.size - len(start)))
    except BaseException:
        if descriptor is not None:
            os.close(descriptor)
        raise
    return kind, length, descriptor


def read_exactly(sock: socket.socket, count: int) -> bytes:
    # Piece by piece, so that a mere claim of a large body reserves no memory.
    pieces = []
    while count:
        piece = sock.recv(min(count, 1 << 20))
        if not piece:
            raise ConnectionResetError("the connection was closed")
        pieces.append(piece)
        count -= len(piece)
    return b"".join(pieces)


def set_timeout(sock: socket.socket, option: int, seconds: float | None) -> None:
    """Has the kernel time out, with BlockingIOError. Python's own timeouts cost a poll for every call."""
    microseconds = max(1, round(seconds * 1e6)) if seconds is not None else 0
    sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", *divmod(microseconds, 1_000_000)))


def hung_up(descriptors: Iterable[int]) -> list[int]:
    """Those of the sockets whose peers have closed them. A peer that has only stopped sending has not."""
    poller = select.poll()
    for descriptor in set(descriptors) - {-1}:
        poller.register(descriptor, select.POLLHUP)
    return [descriptor for descriptor, _ in poller.poll(0)]


def first_descriptor(ancillary: Ancillary) -> int | None:
    """Closes any others."""
    descriptors = [
        descriptor
        for _, kind, data in ancillary
        if kind == socket.SCM_RIGHTS
        for descriptor in array.array("i", data[: len(data) // 4 * 4])
    ]
    for surplus in descriptors[1:]:
        os.close(surplus)
    return descriptors[0] if descriptors else None


class SpinReader:
    """Waits for the next frame. It polls first, since waking a core costs more than running a small model.

    After `poll_seconds` it blocks. After each poll that finds nothing, it skips more of the next.
    """

    def __init__(self, poll_seconds: float) -> None:
        self._poll_seconds = poll_seconds
        self._backoff = 1
        self._polls_to_skip = 0

    def read_header(self, sock: socket.socket) -> Message:
        return self.poll_header(sock) or sock.recvmsg(*HEADER_READ)

    def poll_header(self, sock: socket.socket) -> Message | None:
        """For a caller that waits in its own way."""
        if self._polls_to_skip:
            self._polls_to_skip -= 1
            return None
        return self._poll(sock) if self._poll_seconds else None

    def _poll(self, sock: socket.socket) -> Message | None:
        end = perf_counter() + self._poll_seconds
        while perf_counter() < end:
            try:
                message = sock.recvmsg(*READ_IF_THERE)
            except BlockingIOError:
                # The peer may be waiting for this very core.
                os.sched_yield()
            else:
                if self._backoff > 1:
                    self._backoff -= 1
                return message
        self._polls_to_skip, self._backoff = self._backoff, min(2 * self._backoff, MAX_BACKOFF)
        return None
