"""One stream of an HTTP/2 connection: its bytes in both directions, under flow control."""

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING

from edged.daemon.api.connections import PIECE
from edged.daemon.api.grpc import http2_frames as h2
from edged.daemon.api.grpc.http2_frames import ProtocolError
from edged.daemon.api.waiting import ReceiveBuffer

if TYPE_CHECKING:
    from edged.daemon.api.grpc.http2 import Http2Connection

# A stream whose requests wait for their turn must not use up its connection's whole window.
CONNECTION_WINDOW, STREAM_WINDOW = 16 << 20, 4 << 20
# A window is opened again once this much of it has been read. Each time wakes the client.
_WINDOW_STEP = 1 << 20
_NOTHING = memoryview(b"")


class ReceiveWindow:
    """How much the client may still send on a stream, or with the id 0 on the connection."""

    def __init__(self, stream_id: int, size: int) -> None:
        self._stream_id, self._size, self._read = stream_id, size, 0

    def use(self, size: int) -> None:
        self._size -= size
        if self._size < 0:
            raise ProtocolError("the client has sent more than its window allows", h2.FLOW_CONTROL_ERROR)

    def release(self, size: int) -> bytes:
        """Returns the frame that tells the client, once that is worth it."""
        self._read += size
        if self._read < _WINDOW_STEP:
            return b""
        read, self._read = self._read, 0
        self._size += read
        return h2.window_update(self._stream_id, read)


class Stream:
    def __init__(self, connection: "Http2Connection", stream_id: int, headers: Mapping[bytes, bytes]) -> None:
        self.connection, self.id, self.headers = connection, stream_id, headers
        self.buffer, self.receive_window = ReceiveBuffer(), ReceiveWindow(stream_id, STREAM_WINDOW)
        # The bytes in `buffer` that no longer count against the windows.
        self.released = 0
        self.send_window = connection.initial_send_window
        self.task: asyncio.Task[None] | None = None
        self.is_open = True
        # While `read_into` waits, data goes straight here.
        self._unfilled = _NOTHING
        # Frames that go out with the next write, so that a small answer takes a single one.
        self._pending = b""

    async def fill(self, size: int, timeout: float | None) -> None:
        """Waits until `buffer` has so many bytes, or the client sends no more. `timeout` limits each pause."""
        buffer = self.buffer
        while len(buffer.data) < size and not buffer.has_ended:
            # All of it is about to be read, and the rest cannot come unless the windows are opened.
            self.release(len(buffer.data) - self.released)
            self.released = len(buffer.data)
            await buffer.wait(timeout)

    async def read_into(self, memory: memoryview, timeout: float) -> int:
        """Returns how many bytes it has written, which is 0 only if the client sends no more."""
        if self.buffer.data or self.buffer.has_ended:
            piece = self.take(len(memory))
            memory[: len(piece)] = piece
            return len(piece)
        self._unfilled = memory
        try:
            await self.buffer.wait(timeout)
        except asyncio.TimeoutError:
            if self._unfilled is memory:
                raise
        finally:
            count, self._unfilled = len(memory) - len(self._unfilled), _NOTHING
        return count

    def add(self, data: memoryview) -> None:
        if self._unfilled and data:
            count = min(len(data), len(self._unfilled))
            self._unfilled[:count] = data[:count]
            self._unfilled, data = self._unfilled[count:], data[count:]
            self.release(count)
        if not self._unfilled:
            self.buffer.add(data)

    def take(self, most: int) -> bytearray:
        piece = self.buffer.take(most)
        self.release(max(len(piece) - self.released, 0))
        self.released = max(self.released - len(piece), 0)
        return piece

    def release(self, size: int) -> None:
        if self.is_open and (
            updates := self.receive_window.release(size) + self.connection.receive_window.release(size)
        ):
            self.connection.write_control(updates)

    def send_headers(self, block: bytes) -> None:
        self._pending += h2.frame(h2.HEADERS, h2.END_HEADERS, self.id, block)

    async def send_data(self, data: bytes | memoryview, *, trailers: bytes | None = None) -> None:
        """With `trailers`, it also ends the stream."""
        connection, rest = self.connection, memoryview(data)
        while rest:
            if not connection.is_drained:
                await connection.drain()
            size = min(len(rest), self.send_window, connection.send_window, PIECE)
            if size <= 0:
                self._flush()
                await connection.wait_for_window(self)
                continue
            self.send_window -= size
            connection.send_window -= size
            piece, rest, step = rest[:size], rest[size:], connection.max_send_frame
            self._pending += b"".join(
                [h2.frame(h2.DATA, 0, self.id, piece[at : at + step]) for at in range(0, size, step)]
            )
            if rest:
                self._flush()
                await asyncio.sleep(0)
        if trailers is None:
            self._flush()
        else:
            self.end(trailers)

    def end(self, trailers: bytes) -> None:
        self._pending += h2.frame(h2.HEADERS, h2.END_HEADERS | h2.END_STREAM, self.id, trailers)
        if not self.buffer.has_ended:
            self._pending += h2.reset(self.id, h2.NO_ERROR)
        self._flush()
        self.connection.forget(self)

    def _flush(self) -> None:
        if not self.is_open:
            raise ConnectionResetError("the client has cancelled its call")
        pending, self._pending = self._pending, b""
        self.connection.write(pending)
