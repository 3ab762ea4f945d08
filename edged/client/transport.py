"""Speaks HTTP over the daemon's Unix socket."""

import contextlib
import http.client
import io
import os
import select
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote, urlencode

import msgspec

from edged.errors import DeadlineExceeded, EdgedError, InvalidRequest, PermissionDenied, Unreachable, error_from
from edged.protocol.frames import UPGRADE, set_timeout

# Seconds that a daemon gets to show a sign of life, or to come back if it has answered before.
DAEMON_TIMEOUT = 30.0
_RETRY_INTERVAL = 0.02
_CHUNK_BYTES = 1 << 17

Body = Sequence[bytes | BinaryIO]


def model_route(name: str, tail: str = "") -> str:
    if name in ("", ".", ".."):
        raise InvalidRequest(f"{name!r} cannot name a model")
    return f"/v1/models/{quote(name, safe='', errors='replace')}{tail}"


def size_of(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


class Transport:
    """Sends requests to the daemon. One may take any time, unless the daemon is silent for `timeout` seconds."""

    def __init__(self, path: Path, timeout: float | None = None) -> None:
        self.path = path
        self._timeout = timeout or DAEMON_TIMEOUT
        self._has_answered = False

    def json(self, method: str, route: str, body: Body = (), **query: object) -> Any:
        with self.request(method, route, body, **query) as response:
            return msgspec.json.decode(response.read())

    @contextlib.contextmanager
    def request(self, method: str, route: str, body: Body = (), **query: object) -> Iterator[http.client.HTTPResponse]:
        with self._connect(self._timeout) as sock:
            try:
                # The daemon may refuse before it has read everything, and its answer says why.
                with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                    self._send(sock, method, route, query, "Connection: close", body)
                with self._response(sock) as response:
                    yield response
            except (ConnectionError, http.client.HTTPException) as error:
                raise Unreachable(
                    f"edged at {self.path} went away in mid-request; see `journalctl -u edged`"
                ) from error

    def upgrade(self, name: str, timeout: float | None, predict: str | None = None) -> socket.socket:
        """Opens a connection to the model's runner. Raises OSError where trying again may help."""
        sock = self._connect(timeout or self._timeout)
        try:
            set_timeout(sock, socket.SO_SNDTIMEO, timeout)
            set_timeout(sock, socket.SO_RCVTIMEO, timeout)
            headers, query = f"Connection: Upgrade\r\nUpgrade: {UPGRADE}", {"timeout": timeout and f"{timeout:.3f}"}
            self._send(sock, "GET", model_route(name, "/frames"), query | {"predict": predict}, headers, ())
            if timeout is None:
                self._wait(sock, select.POLLIN)
            if not sock.recv(1, socket.MSG_PEEK):
                raise ConnectionResetError("the connection was closed")
            self._response(sock).close()
        except BaseException:
            sock.close()
            raise
        return sock

    def _connect(self, timeout: float) -> socket.socket:
        deadline = time.monotonic() + (min(timeout, self._timeout) if self._has_answered else 0)
        while True:
            sock = socket.socket(socket.AF_UNIX)
            try:
                sock.settimeout(None)  # Whatever the application's default is.
                set_timeout(sock, socket.SO_SNDTIMEO, timeout)
                sock.connect(str(self.path))
                return sock
            except OSError as error:
                sock.close()
                if isinstance(error, PermissionError) or time.monotonic() >= deadline:
                    raise self._explain(error) from error
            time.sleep(_RETRY_INTERVAL)

    def _explain(self, error: OSError) -> EdgedError:
        if isinstance(error, PermissionError):
            return PermissionDenied(
                f"permission denied on {self.path}; join its group (`sudo usermod -aG edged $USER`), then log in again."
                " A container needs the group's id in `--group-add`"
            )
        if isinstance(error, BlockingIOError):
            return DeadlineExceeded(f"edged at {self.path} accepts no connections")
        return Unreachable(
            f"no edged answers at {self.path} ({error.strerror or error}); start it with `systemctl start edged`, "
            "or name its socket with --socket or EDGED_SOCKET"
        )

    def _response(self, sock: socket.socket) -> http.client.HTTPResponse:
        response = http.client.HTTPResponse(_Reader(sock, self._wait))  # type: ignore[arg-type]
        try:
            response.begin()
            self._has_answered = True
            if response.status >= 400:
                refusal = msgspec.json.decode(response.read())
                raise error_from(refusal["code"], refusal["error"])
        except (http.client.HTTPException, msgspec.DecodeError, KeyError, TypeError) as error:
            response.close()
            raise ConnectionResetError(f"the answer is not edged's: {error}") from error
        return response

    def _send(
        self, sock: socket.socket, method: str, route: str, query: dict[str, Any], headers: str, body: Body
    ) -> None:
        given = urlencode({key: value for key, value in query.items() if value is not None})
        sizes = [len(part) if isinstance(part, bytes) else size_of(part) for part in body]
        head = f"{method} {route}{'?' * bool(given)}{given} HTTP/1.1\r\nHost: edged\r\n{headers}\r\n"
        sock.sendall(f"{head}Content-Length: {sum(sizes)}\r\n\r\n".encode(), socket.MSG_NOSIGNAL)
        for part, size in zip(body, sizes, strict=True):
            sent = 0
            while count := min(size - sent, _CHUNK_BYTES):
                if isinstance(part, bytes):
                    chunk = part[sent : sent + count]
                elif not (chunk := os.pread(part.fileno(), count, sent)):
                    raise InvalidRequest(f"{part.name} shrank while it was being sent")
                self._wait(sock, select.POLLOUT)
                sent += sock.send(chunk, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)

    def _wait(self, sock: socket.socket, event: int) -> None:
        """Waits until the socket is ready, for as long as the daemon answers liveness requests."""
        poller, interval, last_alive = select.poll(), self._timeout / 6, time.monotonic()
        poller.register(sock, event)
        while not poller.poll(1000 * interval):
            if _is_alive(self.path, interval):
                last_alive = time.monotonic()
            elif time.monotonic() - last_alive >= self._timeout:
                raise Unreachable(
                    f"edged at {self.path} has not answered for {self._timeout:g} s; it may be stopped or stuck, "
                    "see `systemctl status edged`"
                )


class _Reader(io.RawIOBase):
    """Stands in for the socket of an HTTPResponse, and calls `wait` before each read."""

    def __init__(self, sock: socket.socket, wait: Callable[[socket.socket, int], None]) -> None:
        self._sock, self._wait = sock, wait

    def makefile(self, mode: str) -> BinaryIO:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._wait(self._sock, select.POLLIN)
        return self._sock.recv_into(buffer)


def _is_alive(path: Path, timeout: float) -> bool:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(timeout)
        sock.connect(str(path))
        sock.sendall(b"GET /v2/health/live HTTP/1.0\r\n\r\n", socket.MSG_NOSIGNAL)
        return bool(sock.recv(1024))
    return False
