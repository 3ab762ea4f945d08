"""Reads a request's body, which may come in chunks or compressed, from a client that may stall or stop short."""

import asyncio
import re
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable

from edged.daemon.api.connections import PIECE
from edged.daemon.api.http.messages import Head
from edged.daemon.api.waiting import ReceiveBuffer
from edged.errors import DeadlineExceeded, InvalidRequest

_MAX_LINE = 1 << 20
_MAX_CHUNK_LINE = 1 << 13
_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]{1,15})[ \t]*(;[^\r\n]*)?")
# Other requests get their turn after this many pieces that needed no wait.
_PIECES_IN_A_ROW = 64


class Body:
    """`receive` waits for more bytes in `buffer`, for up to so many seconds."""

    def __init__(
        self, head: Head, buffer: ReceiveBuffer, receive: Callable[[float], Awaitable[None]], timeout: float
    ) -> None:
        self._buffer, self._receive, self._timeout = buffer, receive, timeout
        # The bytes that are left of the body, or of its current chunk.
        self._left = head.content_length or 0
        self._has_more_chunks, self._chunks = head.is_chunked, 0
        self._encoding = head.headers.get("content-encoding", "").lower()
        self._inflater: zlib._Decompress | None = None
        # Whether the end of the body can no longer be found.
        self.is_broken = False

    @property
    def is_read(self) -> bool:
        return not self._left and not self._has_more_chunks

    async def read(self, most: int = PIECE) -> bytes | bytearray:
        """Gives at least one byte, or none at the end."""
        if self._encoding in ("gzip", "deflate"):
            return await self._inflate(min(most, PIECE))
        if self._encoding in ("br", "zstd"):
            raise InvalidRequest(f"Content-Encoding is {self._encoding}; expected gzip or deflate")
        return await self._read_as_sent(most)

    async def read_into(self, memory: memoryview) -> int:
        piece = await self.read(len(memory))
        memory[: len(piece)] = piece
        return len(piece)

    async def chunks(self, size: int | None = None) -> AsyncIterator[bytes]:
        """The next `size` bytes, or all the rest."""
        while size is None or size > 0:
            chunk = await self.read(size or PIECE)
            if not chunk and size is None:
                return
            if not chunk:
                raise InvalidRequest(f"the request ends {size} bytes before it should")
            size = size and size - len(chunk)
            yield bytes(chunk)

    async def line(self) -> bytes:
        line = bytearray()
        while not line.endswith(b"\n") and len(line) < _MAX_LINE and (byte := await self.read(1)):
            line += byte
        return bytes(line)

    async def discard(self) -> None:
        while await self._read_as_sent(PIECE):
            pass

    async def _inflate(self, most: int) -> bytes:
        while True:
            inflater = self._inflater
            data = inflater and (inflater.unused_data if inflater.eof else inflater.unconsumed_tail)
            data = data or bytes(await self._read_as_sent(PIECE))
            # A gzip body may have several members.
            if inflater is None or inflater.eof:
                if not data:
                    return b""
                inflater = self._inflater = zlib.decompressobj(_window_bits(self._encoding, data[0]))
            await asyncio.sleep(0)
            try:
                if plain := inflater.decompress(data, most):
                    return plain
            except zlib.error as error:
                raise _malformed(f"it is not {self._encoding}: {error}") from None
            if not data and not inflater.eof:
                raise _malformed(f"its {self._encoding} data is cut short")

    async def _read_as_sent(self, most: int) -> bytearray:
        if not self._left and self._has_more_chunks:
            await self._begin_chunk()
        while self._left and not self._buffer.data:
            await self._wait()
        piece = self._buffer.take(min(most, self._left))
        self._left -= len(piece)
        return piece

    async def _begin_chunk(self) -> None:
        self.is_broken = True
        if self._chunks and await self._chunk_line():
            raise _malformed("a chunk is longer than its size")
        if not (size := _CHUNK_SIZE.fullmatch(await self._chunk_line())):
            raise _malformed("a chunk does not begin with its size")
        self._left, self._chunks = int(size[1], 16), self._chunks + 1
        if not self._left:
            # Trailers mean nothing here.
            while await self._chunk_line():
                await asyncio.sleep(0)
            self._has_more_chunks = False
        elif self._chunks % _PIECES_IN_A_ROW == 0:
            await asyncio.sleep(0)
        self.is_broken = False

    async def _chunk_line(self) -> bytearray:
        while (end := self._buffer.data.find(b"\r\n", 0, _MAX_CHUNK_LINE)) < 0:
            if len(self._buffer.data) >= _MAX_CHUNK_LINE:
                raise _malformed("a line between its chunks is too long")
            await self._wait()
        return self._buffer.take(end + 2)[:-2]

    async def _wait(self) -> None:
        try:
            await self._receive(self._timeout)
        except asyncio.TimeoutError:
            raise DeadlineExceeded(f"the client sent nothing for {self._timeout:g} s") from None


def _window_bits(encoding: str, first_byte: int) -> int:
    if encoding == "gzip":
        return 16 + zlib.MAX_WBITS
    # Some clients send deflate without zlib's header.
    return zlib.MAX_WBITS if first_byte & 0xF == zlib.DEFLATED else -zlib.MAX_WBITS


def _malformed(cause: str) -> InvalidRequest:
    return InvalidRequest(f"the request's body is malformed: {cause}")
