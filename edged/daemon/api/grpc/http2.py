"""The server's side of an HTTP/2 connection without TLS, as far as gRPC needs it.

With grpclib, which is built on the library h2, a small request took twice as long as with Triton.
"""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

from edged.daemon.api.connections import PIECE, Connection, Listener
from edged.daemon.api.grpc import http2_frames as h2
from edged.daemon.api.grpc.http2_frames import ProtocolError
from edged.daemon.api.grpc.http2_stream import CONNECTION_WINDOW, STREAM_WINDOW, ReceiveWindow, Stream
from edged.daemon.api.waiting import within

MAX_STREAMS = 100
_SETTINGS = {
    h2.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
    h2.INITIAL_WINDOW_SIZE: STREAM_WINDOW,
    # Each frame costs time in Python.
    h2.MAX_FRAME_SIZE: PIECE,
    h2.MAX_HEADER_LIST_SIZE: h2.MAX_HEADERS,
}
_GREETING = h2.frame(h2.SETTINGS, 0, 0, b"".join(h2.SETTING.pack(*each) for each in _SETTINGS.items()))
_GREETING += h2.window_update(0, CONNECTION_WINDOW - h2.DEFAULT_WINDOW)


class Http2Connection(Connection):
    """It runs `serve` in a task for each stream, and cancels that when the client resets the stream or leaves."""

    def __init__(self, listener: Listener, serve: Callable[[Stream], Coroutine[Any, Any, None]]) -> None:
        super().__init__(listener)
        self.receive_window = ReceiveWindow(0, CONNECTION_WINDOW)
        self.send_window = self.initial_send_window = h2.DEFAULT_WINDOW
        self.max_send_frame = h2.DEFAULT_FRAME_SIZE
        self._serve = serve
        self._streams: dict[int, Stream] = {}
        self._last_stream = 0
        self._unparsed, self._has_preface = b"", False
        # Data is passed on as it comes, which spares two copies. These are its frame's flags, stream and missing bytes.
        self._unfinished: tuple[int, int, int] | None = None
        self._decoder = h2.HeaderDecoder()
        # Headers that continue in further frames: their stream, the flags of their first frame, and the block so far.
        self._continued: tuple[int, int, bytearray] | None = None
        self._window_waiters: dict[Stream, asyncio.Future[None]] = {}

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.write_control(_GREETING)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for stream in list(self._streams.values()):
            self._cancel(stream)

    def resume_writing(self) -> None:
        super().resume_writing()
        self.transport.resume_reading()

    def write_control(self, frames: bytes) -> None:
        if frames and not self.transport.is_closing():
            self.transport.write(frames)

    def forget(self, stream: Stream) -> None:
        if self._streams.pop(stream.id, None):
            stream.is_open = False
            self.write_control(self.receive_window.release(len(stream.buffer.take(h2.MAX_INT)) - stream.released))

    async def wait_for_window(self, stream: Stream) -> None:
        """Disconnects a client that takes nothing for runtime.request_timeout."""
        loop = asyncio.get_running_loop()
        waiter = self._window_waiters[stream] = loop.create_future()
        try:
            await within(waiter, self.settings.current.runtime.request_timeout)
        except asyncio.TimeoutError:
            self.transport.abort()
            raise ConnectionResetError("the client has stopped reading") from None
        finally:
            del self._window_waiters[stream]

    def received(self, data: memoryview) -> None:
        newest = self._last_stream
        try:
            self._unparsed = bytes(self._parse(memoryview(self._unparsed + data) if self._unparsed else data))
        except ProtocolError as error:
            self.write_control(h2.go_away(self._last_stream, error.code, str(error)))
            self.transport.close()
            return
        # Only now, so that a stream that was opened and reset at once costs no task.
        for stream in self._streams.values() if self._last_stream > newest else ():
            if stream.task is None:
                stream.task = self.listener.spawn(self._run(stream))
        for stream, waiter in self._window_waiters.items():
            if min(stream.send_window, self.send_window) > 0 and not waiter.done():
                waiter.set_result(None)
        # Pings and settings are answered outside flow control, so the answers would pile up.
        if not self.is_drained and self.transport.get_write_buffer_size() > 2 * PIECE:
            self.transport.pause_reading()

    async def _run(self, stream: Stream) -> None:
        try:
            with contextlib.suppress(ConnectionError):
                await self._serve(stream)
        finally:
            # A cancelled task's traceback holds its request.
            stream.task = None
            if stream.is_open:
                self.write_control(h2.reset(stream.id, h2.CANCEL))
                self.forget(stream)

    def _cancel(self, stream: Stream) -> None:
        self.forget(stream)
        if stream.task:
            stream.task.cancel()

    def _parse(self, data: memoryview) -> memoryview:
        """Takes every whole frame, and returns the rest."""
        if not self._has_preface:
            if not h2.PREFACE.startswith(data[: len(h2.PREFACE)]):
                raise ProtocolError("this port speaks gRPC, over HTTP/2 without TLS")
            if len(data) < len(h2.PREFACE):
                return data
            self._has_preface, data = True, data[len(h2.PREFACE) :]
        start = 0
        if self._unfinished:
            flags, stream_id, left = self._unfinished
            start = min(left, len(data))
            self._unfinished = (flags, stream_id, left - start) if start < left else None
            self._take_frame(h2.DATA, 0 if self._unfinished else flags, stream_id, data[:start])
        while len(data) - start >= h2.HEADER.size:
            word, flags, stream_id = h2.HEADER.unpack_from(data, start)
            kind, size, stream_id = word & 0xFF, word >> 8, stream_id & h2.MAX_INT
            h2.check_frame(kind, stream_id, size, PIECE)
            if (end := start + h2.HEADER.size + size) > len(data):
                if kind != h2.DATA or flags & h2.PADDED:
                    break
                self._take_frame(kind, 0, stream_id, data[end - size :])
                self._unfinished = flags, stream_id, end - len(data)
                return data[:0]
            self._take_frame(kind, flags, stream_id, data[end - size : end])
            start = end
        return data[start:]

    def _take_frame(self, kind: int, flags: int, stream_id: int, payload: memoryview) -> None:
        if (self._continued[0] if self._continued else None) != (stream_id if kind == h2.CONTINUATION else None):
            raise ProtocolError("a block of headers must be continued at once, and nothing else can be")
        if stream_id > self._last_stream and kind in (h2.DATA, h2.RST_STREAM, h2.WINDOW_UPDATE):
            raise ProtocolError(f"stream {stream_id} has not been opened")
        if kind == h2.DATA:
            self._take_data(flags, self._streams.get(stream_id), payload)
        elif kind in (h2.HEADERS, h2.CONTINUATION):
            self._take_headers(flags, stream_id, payload)
        elif kind == h2.WINDOW_UPDATE:
            self._open_window(stream_id, h2.WORD.unpack(payload)[0] & h2.MAX_INT)
        elif kind == h2.RST_STREAM and stream_id in self._streams:
            self._cancel(self._streams[stream_id])
        elif kind == h2.PING and not flags & h2.ACK:
            self.write_control(h2.frame(h2.PING, h2.ACK, 0, payload))
        elif kind == h2.SETTINGS and not flags & h2.ACK:
            for setting, value in h2.SETTING.iter_unpack(payload):
                self._take_setting(setting, value)
            self.write_control(h2.frame(h2.SETTINGS, h2.ACK, 0))

    def _take_data(self, flags: int, stream: Stream | None, payload: memoryview) -> None:
        content = h2.content(flags, payload)
        self.receive_window.use(len(payload))
        if stream is None:
            # It was on its way when the stream ended.
            self.write_control(self.receive_window.release(len(payload)))
            return
        if stream.buffer.has_ended:
            raise ProtocolError(f"stream {stream.id} goes on after its end", h2.STREAM_CLOSED)
        stream.receive_window.use(len(payload))
        stream.add(content)
        if padding := len(payload) - len(content):
            stream.release(padding)
        if flags & h2.END_STREAM:
            stream.buffer.end()

    def _take_headers(self, flags: int, stream_id: int, payload: memoryview) -> None:
        if self._continued is None:
            self._continued = stream_id, flags, bytearray()
            payload = h2.content(flags, payload)[5 if flags & h2.HAS_PRIORITY else 0 :]
        _, first_flags, block = self._continued
        block += payload
        if len(block) > h2.MAX_HEADERS:
            raise ProtocolError("the headers are too long", h2.ENHANCE_YOUR_CALM)
        if not flags & h2.END_HEADERS:
            return
        # Even the headers of a stream that is refused change the decoder's table.
        self._continued, headers = None, self._decoder.decode(bytes(block))
        if stream_id % 2 == 0:
            raise ProtocolError("a client's streams have odd numbers")
        if stream_id > self._last_stream:
            self._last_stream = stream_id
            if len(self._streams) < MAX_STREAMS:
                self._streams[stream_id] = Stream(self, stream_id, headers)
            else:
                self.write_control(h2.reset(stream_id, h2.REFUSED_STREAM))
        if first_flags & h2.END_STREAM and stream_id in self._streams:
            self._streams[stream_id].buffer.end()

    def _open_window(self, stream_id: int, size: int) -> None:
        if not size:
            raise ProtocolError("a window cannot be opened by nothing")
        if owner := self._streams.get(stream_id) if stream_id else self:
            owner.send_window += size
            if owner.send_window > h2.MAX_INT:
                raise ProtocolError("a window has grown past 2 GiB", h2.FLOW_CONTROL_ERROR)

    def _take_setting(self, setting: int, value: int) -> None:
        if setting == h2.INITIAL_WINDOW_SIZE:
            if value > h2.MAX_INT:
                raise ProtocolError("a window cannot be larger than 2 GiB", h2.FLOW_CONTROL_ERROR)
            for stream in self._streams.values():
                stream.send_window += value - self.initial_send_window
            self.initial_send_window = value
        elif setting == h2.MAX_FRAME_SIZE:
            if not h2.DEFAULT_FRAME_SIZE <= value <= h2.LARGEST_FRAME_SIZE:
                raise ProtocolError(f"{value} cannot be the largest size of a frame")
            self.max_send_frame = value
