"""The supervisor's own connection to a runner, which waits for answers in the event loop."""

import asyncio
import contextlib
import os
import socket

from edged.daemon.api.waiting import within
from edged.protocol import frames
from edged.protocol.channel import Channel
from edged.protocol.frames import HEADER, HEADER_READ, REPEAT, RESULT, UNCHANGED, Message, Result, Run, Tensor

# A very small model answers sooner than the event loop could go to sleep and wake again.
_POLL_SECONDS = 1e-4


class LoopChannel(Channel):
    """For a socket that does not block. A header always passes in one piece, as nothing else is on its way."""

    def __init__(self) -> None:
        super().__init__(_POLL_SECONDS)
        # The request that was last described, where its binary inputs begin and end, and the memory that they need.
        self.run: Run | None = None
        self.input_places: list[tuple[int, int]] = []
        self.input_bytes = 0
        # The loop goes on watching the socket between requests, which spares each of them two system calls.
        self._watcher: asyncio.AbstractEventLoop | None = None
        self._header: asyncio.Future[Message] | None = None

    def describe(self, run: Run) -> None:
        super().describe(run)
        self.run, self.input_places = run, _places(run.inputs)
        self.input_bytes = self.input_places[-1][1] if self.input_places else 0

    def contents(self, result: Result) -> list[memoryview]:
        """The bytes of the binary outputs, which are valid until the next exchange."""
        memory = self.outputs
        return [] if memory is None else [memory[start:end] for start, end in _places(result.outputs)]

    async def exchange_in_loop(self, timeout: float | None) -> Result:
        """Raises asyncio.TimeoutError if no answer has begun by then."""
        sock = self.sock
        assert sock is not None
        try:
            if self._next is REPEAT and self._descriptor is None:
                frames.send(sock, REPEAT)
            else:
                await self._send_request(sock)
            start, ancillary, _, _ = self._reader.poll_header(sock) or await self._wait_for_header(sock, timeout)
            if start == UNCHANGED and not ancillary:
                return self._take_body(RESULT, b"")
            kind, length = self._take_header(sock, start, ancillary)
            return self._take_body(kind, await self._read_body(sock, length))
        except BaseException as error:
            self._recover(error)
            raise

    def disconnect(self) -> None:
        self._stop_watching()
        super().disconnect()

    async def _send_request(self, sock: socket.socket) -> None:
        with contextlib.suppress(BrokenPipeError):  # The runner may have said why before it stopped reading.
            frames.send(sock, self._next[: HEADER.size], self._descriptor)
            await asyncio.get_running_loop().sock_sendall(sock, memoryview(self._next)[HEADER.size :])

    async def _wait_for_header(self, sock: socket.socket, timeout: float | None) -> Message:
        loop = asyncio.get_running_loop()
        if self._watcher is None:
            self._watcher = loop
            loop.add_reader(sock.fileno(), self._read_header, sock)
        self._header = loop.create_future()
        header = self._header
        try:
            return await within(header, timeout)
        except asyncio.CancelledError:
            # The header may have been read just before, and with it the descriptor of the outputs' memory.
            has_arrived = header.done() and not header.cancelled() and not header.exception()
            if has_arrived and (descriptor := frames.first_descriptor(header.result()[1])) is not None:
                os.close(descriptor)
            raise

    def _read_header(self, sock: socket.socket) -> None:
        if self._header is None or self._header.done():
            # The runner has closed the connection between requests, which the next one will find out.
            self._stop_watching()
            return
        try:
            self._header.set_result(sock.recvmsg(*HEADER_READ))
        except BlockingIOError:
            pass
        except OSError as error:
            self._header.set_exception(error)

    async def _read_body(self, sock: socket.socket, length: int) -> bytes:
        self._stop_watching()
        pieces = []
        while length:
            pieces.append(await asyncio.get_running_loop().sock_recv(sock, min(length, 1 << 20)))
            length -= len(pieces[-1])
            if not pieces[-1]:
                raise ConnectionResetError("the connection was closed")
        return b"".join(pieces)

    def _stop_watching(self) -> None:
        if self._watcher and self.sock:
            self._watcher.remove_reader(self.sock.fileno())
        self._watcher = None


def _places(tensors: list[Tensor]) -> list[tuple[int, int]]:
    """Where each tensor that lies in shared memory begins and ends."""
    return [(each.offset, each.offset + (each.size or 0)) for each in tensors if each.offset is not None]
