"""One gRPC call on an HTTP/2 stream: its messages as bytes, its deadline and its status."""

import asyncio
import re
import struct
import zlib
from collections.abc import Awaitable, Callable
from enum import IntEnum
from typing import TypeVar
from urllib.parse import quote

from edged.daemon.api.connections import PIECE
from edged.daemon.api.grpc.http2_frames import header_block
from edged.daemon.api.grpc.http2_stream import Stream
from edged.daemon.api.turns import LONG, Turns
from edged.errors import DeadlineExceeded, InvalidRequest, TooLarge
from edged.protocol.frames import check_size
from edged.text import size_text

A = TypeVar("A")
T = TypeVar("T")

# Whether a message is compressed, and its length.
_PREFIX = struct.Struct(">?I")
_START = 1 << 14
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_TIMEOUT = re.compile(rb"([0-9]{1,20})([HMSmun])")
_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_PRINTABLE = bytes(range(0x20, 0x7F)).replace(b"%", b"")
_HEADERS = {":status": "200", "content-type": "application/grpc"}
_BEGIN, _OK = header_block(_HEADERS), header_block({"grpc-status": "0"})


class Status(IntEnum):
    OK = 0
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14


class Call:
    def __init__(self, stream: Stream, inflating: Turns) -> None:
        self._stream, self._settings, self._inflating = stream, stream.connection.settings, inflating
        self.connection = stream.connection
        # The turns that the request in progress holds until it is answered.
        self.held: list[asyncio.Semaphore] = []
        # The bytes of the last message that `receive` did not wait for.
        self.unread = 0
        self._has_begun = self._is_in_message = False

    def timeout(self) -> float | None:
        """The seconds that the client allows for the whole call."""
        if (text := self._stream.headers.get(b"grpc-timeout")) is None:
            return None
        if not (given := _TIMEOUT.fullmatch(text)):
            raise InvalidRequest(f"grpc-timeout is {text[:40]!r}; expected a number and a unit, such as 500m")
        return int(given[1]) * _SECONDS[given[2]]

    async def has_message(self) -> bool:
        """Waits as long as it takes for a message to begin. It is false once the client has sent its last."""
        await self._stream.fill(1, None)
        return bool(self._stream.buffer.data)

    async def receive(
        self, most: int | None = None, needed: Callable[[bytes, int], int] | None = None
    ) -> bytes | bytearray:
        """`most` limits a message that has no tensors.

        `needed` sees the start and the size of a long message, and says how much of it to wait for. The rest is left
        to `read_rest_into` or `receive_rest`.
        """
        stream = self._stream
        if len(stream.buffer.data) < _PREFIX.size:
            await self._fill(_PREFIX.size)
        is_compressed, size = _PREFIX.unpack(stream.take(_PREFIX.size))
        limit = self._settings.current.limits.request
        check_size(size, limit)
        _check_query_size(size, most)
        if needed and size > PIECE and not is_compressed:
            await self._fill(_START)
            self.unread = size - needed(bytes(stream.buffer.data[:_START]), size)
        if len(stream.buffer.data) < size - self.unread:
            await self._fill(size - self.unread)
        data = stream.take(size - self.unread)
        if not is_compressed:
            return data
        plain = await asyncio.to_thread(_decompress, data, min(limit, LONG))
        _check_query_size(len(plain), most)
        if LONG < len(plain) <= limit:
            await self._inflating.take("", self.held, "edged is busy with other long compressed requests")
            plain = await asyncio.to_thread(_decompress, data, limit)
        if len(plain) > limit:
            raise TooLarge(f"once decompressed, the request is over limits.request, which is {size_text(limit)}")
        return plain

    async def receive_rest(self) -> bytearray:
        """Waits for all of the message's `unread` bytes."""
        await self._fill(self.unread)
        rest, self.unread = self._stream.take(self.unread), 0
        return rest

    async def read_rest_into(self, memory: memoryview) -> int:
        """Reads the next of the message's `unread` bytes, and returns how many."""
        if not self.unread:
            return 0
        count = await self._unless_stalled(self._stream.read_into, memory[: self.unread])
        if not count:
            raise _cut_short()
        self.unread -= count
        return count

    async def discard_rest(self) -> None:
        while await self.read_rest_into(memoryview(bytearray(min(self.unread, PIECE)))):
            pass

    async def send(self, pieces: list[bytes | memoryview], *, is_last: bool) -> None:
        """Sends the message that the pieces make up."""
        if not self._has_begun:
            self._has_begun = True
            self._stream.send_headers(_BEGIN)
        self._is_in_message = True
        size, trailers = sum(map(len, pieces)), _OK if is_last else None
        pieces = [_PREFIX.pack(False, size), *pieces]
        # The pieces of a long message are sent from where they lie.
        *others, last = pieces if size > PIECE else [b"".join(pieces)]
        for piece in others:
            await self._stream.send_data(piece)
        await self._stream.send_data(last, trailers=trailers)
        self._is_in_message = False

    def end(self, status: Status, message: str = "", code: str = "") -> None:
        """It does nothing if the call has ended. `code` is edged's own."""
        # No status can follow half a message. The stream is then reset.
        if self._stream.is_open and not self._is_in_message:
            trailers = {"grpc-status": str(status.value)}
            if status != Status.OK:
                # Clients refuse trailers of over 8 KiB, and one character can take twelve bytes there.
                # HTTP/2 allows no space at either end of a value.
                text = quote(message[:600].strip(), _PRINTABLE, errors="replace")
                trailers |= {"grpc-message": text, "edged-code": code}
            self._stream.end(header_block(trailers if self._has_begun else _HEADERS | trailers))

    async def _fill(self, size: int) -> None:
        await self._unless_stalled(self._stream.fill, size)
        if len(self._stream.buffer.data) < size:
            raise _cut_short()

    async def _unless_stalled(self, read: Callable[[A, float], Awaitable[T]], argument: A) -> T:
        timeout = self._settings.current.runtime.request_timeout
        try:
            return await read(argument, timeout)
        except asyncio.TimeoutError:
            raise DeadlineExceeded(f"the message stalled for {timeout:g} s") from None


def _cut_short() -> InvalidRequest:
    return InvalidRequest("the request ends before its message does")


def _check_query_size(size: int, most: int | None) -> None:
    if most and size > most:
        raise TooLarge(f"a request other than for inference may have up to {size_text(most)}")


def _decompress(data: bytearray, limit: int) -> bytes:
    """Stops one byte past the limit."""
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        plain = inflater.decompress(data, limit + 1)
    except zlib.error:
        plain = b""
    if len(plain) <= limit and not inflater.eof:
        raise InvalidRequest("the compressed message is damaged, or is neither gzip nor deflate")
    return plain
