"""Serves routes on a socket. Each connection has one task, which answers its requests in turn."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar
from urllib.parse import parse_qs

from edged.config.settings import SettingsHolder
from edged.daemon.api.connections import PIECE, Connection, Listener
from edged.daemon.api.http import messages
from edged.daemon.api.http.body import Body
from edged.daemon.api.http.messages import Head, HeadParser, Response, error_response, response_head
from edged.daemon.api.waiting import ReceiveBuffer
from edged.errors import EdgedError, InvalidRequest
from edged.text import size_text

log = logging.getLogger(__name__)

T = TypeVar("T")
# A handler that has written its own response returns None.
Handler = Callable[["Request"], Awaitable[Response | None]]

_END_OF_HEAD = b"\r\n\r\n"
_MAX_HEAD = 1 << 16
# Seconds for which the rest of a refused body is read, because many clients look for the answer only after sending it.
_LINGER = 10.0


class Route(NamedTuple):
    method: str
    # A segment such as `{name}` stands for any text.
    path: str
    handler: Handler
    # Whether the handler is cancelled when its client leaves.
    ends_with_client: bool = False


class _Target(NamedTuple):
    """A head as it was sent, what it says, and the route that it asks for."""

    text: bytes
    head: Head
    route: Route
    parameters: Mapping[str, str]


class Request:
    def __init__(self, connection: "HttpConnection", head: Head, parameters: Mapping[str, str]) -> None:
        self.connection, self.head, self.headers = connection, head, head.headers
        # The values of the segments such as `{name}` in the route's path.
        self.parameters = parameters
        self.body = Body(head, connection.buffer, self._receive, connection.settings.current.runtime.request_timeout)
        self.keep_alive, self.has_responded = head.keep_alive, False
        self._is_chunked = False
        self._awaits_continue = head.headers.get("expect", "").lower() == "100-continue" and not head.is_http_1_0

    def query(self, name: str, parse: Callable[[str], T]) -> T | None:
        given = parse_qs(self.head.query, keep_blank_values=True).get(name)
        try:
            return parse(given[0]) if given else None
        except ValueError as expected:
            raise InvalidRequest(f"{name} is {given and given[0]!r}; expected {expected}") from None

    def is_connected(self) -> bool:
        return not self.connection.transport.is_closing()

    def socket(self) -> socket.socket:
        if not self.is_connected():
            raise ConnectionResetError("the client has left")
        sock: socket.socket = self.connection.transport.get_extra_info("socket")
        return sock

    def start_response(self, headers: Mapping[str, str], length: int | None = None) -> None:
        """Sends the head of a response whose body the handler then passes to `write`."""
        self.connection.write(self._response_head(200, headers, length))

    async def write(self, piece: bytes) -> None:
        if piece and self.head.method != "HEAD":
            self.connection.write(b"%x\r\n%b\r\n" % (len(piece), piece) if self._is_chunked else piece)
            await self.connection.drain()

    def finish(self, response: Response | None) -> None:
        if response and self.has_responded:
            # Only a body that is cut short can still tell the client of an error.
            self.keep_alive = False
        elif response:
            head = self._response_head(response.status, response.headers, len(response.body))
            self.connection.write(head if self.head.method == "HEAD" else head + response.body)
        elif self._is_chunked and self.head.method != "HEAD":
            self.connection.write(b"0\r\n\r\n")

    def _response_head(self, status: int, headers: Mapping[str, str], length: int | None) -> bytes:
        self.has_responded, self._is_chunked = True, length is None and not self.head.is_http_1_0
        # A client that was not told to continue may send its body, or may not.
        is_unclear = not self.body.is_read and (self.body.is_broken or self._awaits_continue)
        if is_unclear or self.connection.listener.is_stopping or (length is None and not self._is_chunked):
            self.keep_alive = False
        framing = "" if length is None else f"Content-Length: {length}\r\n"
        if self._is_chunked:
            framing += "Transfer-Encoding: chunked\r\n"
        if self.head.is_http_1_0 or not self.keep_alive:
            framing += f"Connection: {'keep-alive' if self.keep_alive else 'close'}\r\n"
        return response_head(status, headers, framing)

    async def _receive(self, seconds: float) -> None:
        if self._awaits_continue and not self.has_responded:
            self._awaits_continue = False
            self.connection.write(messages.CONTINUE)
        await self.connection.receive(seconds)


class HttpListener(Listener):
    """`guard` sees every request first, and refuses it by raising an error."""

    def __init__(
        self, routes: Iterable[Route], settings: SettingsHolder, guard: Callable[[Request], None] | None = None
    ) -> None:
        super().__init__(settings)
        self.guard = guard
        self._routes = [(route.path.split("/"), route) for route in routes]

    def new_connection(self) -> Connection:
        return HttpConnection(self)

    async def stop(self) -> None:
        for connection in self.connections:
            if not connection.requests_in_progress:
                connection.transport.close()
        await super().stop()

    def find_route(self, head: Head) -> tuple[Route, Mapping[str, str]]:
        segments, method, unmatched = messages.split_path(head.path), head.method, _NOT_FOUND
        for pattern, route in self._routes:
            if (parameters := messages.match_path(pattern, segments)) is not None:
                if route.method == ("GET" if method == "HEAD" else method):
                    return route, parameters
                unmatched = _NOT_ALLOWED
        return unmatched, {}


def _refusing(status: int, reason: str) -> Route:
    async def refuse(request: Request) -> Response:
        return error_response(InvalidRequest(f"{reason}: {request.head.method} {request.head.path}"), status)

    return Route("", "", refuse)


_NOT_FOUND, _NOT_ALLOWED = _refusing(404, "Not Found"), _refusing(405, "Method Not Allowed")


class HttpConnection(Connection):
    listener: HttpListener

    def __init__(self, listener: HttpListener) -> None:
        super().__init__(listener)
        self.buffer = ReceiveBuffer()
        self._last: _Target | None = None
        self._ends_with_client = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._task = self.listener.spawn(self._serve())

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.buffer.end()
        if self._ends_with_client:
            self._task.cancel()

    def received(self, data: memoryview) -> None:
        self.buffer.add(data)
        if len(self.buffer.data) > PIECE:
            self.transport.pause_reading()

    async def receive(self, seconds: float | None) -> None:
        """Waits for more bytes in `buffer`."""
        if self.buffer.has_ended:
            raise ConnectionResetError("the client has left")
        self.transport.resume_reading()
        await self.buffer.wait(seconds)

    async def _serve(self) -> None:
        try:
            with contextlib.suppress(ConnectionError):
                while await self._serve_one():
                    if self.buffer.data or not self.is_drained:
                        # Requests that were sent ahead must not keep other clients waiting.
                        await asyncio.sleep(0)
                        await self.drain()
        finally:
            self.transport.close()

    async def _serve_one(self) -> bool:
        """Returns whether the connection can take another request."""
        while not self.buffer.data:
            await self.receive(None)
        # Most clients send the same head again and again.
        if (target := self._last) and self.buffer.data.startswith(target.text):
            del self.buffer.data[: len(target.text)]
        else:
            try:
                target = self._last = await self._read_head()
            except InvalidRequest as error:
                body = error_response(error).body
                self.write(
                    response_head(400, messages.JSON, f"Content-Length: {len(body)}\r\nConnection: close\r\n") + body
                )
                return False
        request = Request(self, target.head, target.parameters)
        request.finish(await self._handle(request, target.route))
        if not request.body.is_read:
            with contextlib.suppress(asyncio.TimeoutError, EdgedError):
                if not request.body.is_broken:
                    await asyncio.wait_for(request.body.discard(), _LINGER)
        return request.keep_alive and request.body.is_read

    async def _read_head(self) -> _Target:
        # Some clients send empty lines between requests.
        while self.buffer.data.startswith((b"\r", b"\n")):
            self.buffer.data = self.buffer.data.lstrip(b"\r\n")
            if not self.buffer.data:
                await self.receive(None)
        parser, parsed = HeadParser(), 0
        while (end := self.buffer.data.find(_END_OF_HEAD, max(parsed - 3, 0), _MAX_HEAD)) < 0:
            if len(self.buffer.data) >= _MAX_HEAD:
                raise InvalidRequest(f"the request's line and headers have over {size_text(_MAX_HEAD)}")
            parser.feed(self.buffer.data[parsed:])
            parsed = len(self.buffer.data)
            await self.receive(None)
        text = bytes(self.buffer.take(end + len(_END_OF_HEAD)))
        parser.feed(text[parsed:])
        head = parser.finish()
        return _Target(text, head, *self.listener.find_route(head))

    async def _handle(self, request: Request, route: Route) -> Response | None:
        listener = self.listener
        if self.transport.is_closing():
            raise ConnectionResetError("the client has left")
        try:
            listener.begin_request(self, route.path)
            try:
                if listener.guard:
                    listener.guard(request)
                self._ends_with_client = route.ends_with_client
                return await route.handler(request)
            finally:
                self._ends_with_client = False
                listener.end_request(self, route.path)
        except EdgedError as error:
            return error_response(error)
        except ConnectionError:
            raise
        except Exception as error:
            log.exception("%s %s failed", request.head.method, request.head.path)
            return error_response(EdgedError(f"{type(error).__name__}: {error}"))
