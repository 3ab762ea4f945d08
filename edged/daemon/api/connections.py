"""What the HTTP and gRPC listeners share: limits.connections, no client that holds on for ever, and an orderly stop."""

import asyncio
import socket
from collections import Counter
from collections.abc import Coroutine
from typing import Any

from edged.config.settings import SettingsHolder
from edged.daemon.api.access import owner_of
from edged.errors import Busy

# The most bytes that are read or written at once.
PIECE = 1 << 18
# Requests that each route may have in progress, and idle connections that stay, however full the listener is.
_RESERVE = 16
_ROOM_DELAY = 0.05
# Seconds between looks at whether a client still reads.
_WATCH_INTERVAL = 0.25
_SHUTDOWN_TIMEOUT = 2.0
# All connections read into it, since asyncio would otherwise map and unmap this much memory for every read.
_READ_BUFFER = memoryview(bytearray(PIECE))


class Connection(asyncio.BufferedProtocol):
    """A client's connection. It is dropped when it has taken nothing of an answer for runtime.request_timeout."""

    transport: asyncio.Transport

    def __init__(self, listener: "Listener") -> None:
        self.listener, self.settings = listener, listener.settings
        self.requests_in_progress = 0
        # False while any byte that was written waits for the client.
        self.is_drained = True
        self._drained = asyncio.Event()
        self._watching: asyncio.TimerHandle | None = None

    def received(self, data: memoryview) -> None:
        """Takes bytes from the client. They are valid only until it returns."""
        raise NotImplementedError

    def owner(self) -> str:
        return owner_of(self.transport.get_extra_info("socket"), self.transport.get_extra_info("peername"))

    def write(self, data: bytes | bytearray) -> None:
        if self.transport.is_closing():
            raise ConnectionResetError("the client has left")
        self.transport.write(data)

    async def drain(self) -> None:
        while not self.is_drained:
            await self._drained.wait()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        transport.set_write_buffer_limits(0)
        if (sock := transport.get_extra_info("socket")).family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.listener.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.listener.connections.pop(self, None)
        self.resume_writing()

    def get_buffer(self, sizehint: int) -> memoryview:
        return _READ_BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        self.received(_READ_BUFFER[:nbytes])

    def pause_writing(self) -> None:
        self.is_drained = False
        self._drained.clear()
        self._watch(0, 0.0)

    def resume_writing(self) -> None:
        self.is_drained = True
        self._drained.set()
        if self._watching:
            self._watching.cancel()

    def _watch(self, before: int, since: float) -> None:
        loop, unsent = asyncio.get_running_loop(), self.transport.get_write_buffer_size()
        if not before or unsent < before:
            since = loop.time()
        if loop.time() - since > self.settings.current.runtime.request_timeout:
            self.transport.abort()
        else:
            self._watching = loop.call_later(_WATCH_INTERVAL, self._watch, unsent, since)


class Listener:
    def __init__(self, settings: SettingsHolder) -> None:
        self.settings = settings
        self.is_stopping = False
        # The open connections, oldest first.
        self.connections: dict[Connection, None] = {}
        self._in_progress, self._by_route = 0, Counter[object]()
        self._tasks: set[asyncio.Task[None]] = set()
        self._server: asyncio.AbstractServer | None = None
        self._making_room: asyncio.TimerHandle | None = None

    def new_connection(self) -> Connection:
        raise NotImplementedError

    async def start(self, sock: socket.socket) -> None:
        # Not create_unix_server, which from Python 3.13 would unlink a socket that belongs to systemd.
        self._server = await asyncio.get_running_loop().create_server(self.new_connection, sock=sock, backlog=1024)

    async def stop(self) -> None:
        """Requests in progress get a moment to finish."""
        self.is_stopping = True
        if self._server:
            self._server.close()
        for _ in range(round(_SHUTDOWN_TIMEOUT / _ROOM_DELAY)):
            if not self._in_progress and all(each.is_drained for each in self.connections):
                break
            await asyncio.sleep(_ROOM_DELAY)
        for connection in list(self.connections):
            connection.transport.abort()
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_SHUTDOWN_TIMEOUT)

    def spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def add(self, connection: Connection) -> None:
        self.connections[connection] = None
        if self.is_stopping:
            connection.transport.abort()
        # Later, as a burst of connections is accepted before any of them has sent a request.
        elif self._making_room is None:
            self._making_room = asyncio.get_running_loop().call_later(_ROOM_DELAY, self._make_room)

    def begin_request(self, connection: Connection, route: object) -> None:
        """Counts a request until `end_request`, or raises Busy."""
        limit = self.settings.current.limits.connections
        # Requests that stall on one route leave room on the others, such as for edgectl and liveness.
        if self._in_progress >= limit and self._by_route[route] >= min(limit, _RESERVE):
            raise Busy(f"{limit} requests are in progress, which is limits.connections; try again shortly")
        self._in_progress += 1
        self._by_route[route] += 1
        connection.requests_in_progress += 1

    def end_request(self, connection: Connection, route: object) -> None:
        self._in_progress -= 1
        self._by_route[route] -= 1
        connection.requests_in_progress -= 1

    def _make_room(self) -> None:
        """Idle connections give way, oldest first, so that nobody can lock others out by sitting on them."""
        self._making_room, limit = None, self.settings.current.limits.connections
        idle = [each for each in self.connections if not each.requests_in_progress]
        busy = len(self.connections) - len(idle)
        # The newest may not have had the time to send a request.
        for each in idle[: -max(limit - busy, min(limit, _RESERVE))]:
            # Closing would wait until the client has read everything.
            each.transport.abort()
