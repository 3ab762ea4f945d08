"""Serves the repeated requests of many connections to one quick model on a single thread.

Each connection has a thread of its own. When those queue for a model, passing the turn and Python's global lock from
one to the next takes several times as long as a small model runs. So they leave their sockets here and sleep, until
their clients send something other than the same request again.
"""

import contextlib
import queue
import select
import socket
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import NamedTuple

from edged.protocol.frames import UNCHANGED, send

# What a connection's own thread has to do when it takes its socket back.
Remainder = Callable[[], None]
# Runs a request that had arrived by the given time, and never waits for the client. If it returns None, the answer is
# that nothing has changed, and the socket stays here.
ServeRepeat = Callable[[float], Remainder | None]

# The thread ends after this many seconds without a request, or this many requests in a row that met no other.
_IDLE_SECONDS, _UNCONTENDED_REQUESTS = 0.05, 64
# Requests that wait here are not read, so their deadlines pass unnoticed. That must end when one run takes this long.
_STUCK_SECONDS = 0.05
# Each client that wakes may take this thread's core, so answers are sent together, after the run that passes this time.
_HOLD_SECONDS = 5e-4
_SEND_IF_ROOM = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


class _Member(NamedTuple):
    sock: socket.socket
    serve: ServeRepeat
    remainder: "queue.SimpleQueue[Remainder | None]"


class Multiplexer:
    def __init__(self, spawn: Callable[..., None]) -> None:
        self._spawn = spawn
        self._lock = threading.Lock()
        # By their descriptors. The connection that is being served is taken out meanwhile.
        self._members: dict[int, _Member] = {}
        # The members whose answers are being held.
        self._answered: list[int] = []
        self._poller: select.epoll | None = None
        # When the requests that are being served were found, or 0 while there are none.
        self._serving_since = 0.0

    def serve(self, sock: socket.socket, serve_repeat: ServeRepeat, limit: int) -> None:
        """Returns when the caller is to read its socket itself again: at once, if `limit` others are here."""
        member = _Member(sock, serve_repeat, queue.SimpleQueue())
        with self._lock:
            if len(self._members) >= limit or self._is_stuck(monotonic()):
                return
            try:
                (self._poller or self._start()).register(sock, select.EPOLLIN)
            except (OSError, RuntimeError, MemoryError):
                return
            self._members[sock.fileno()] = member
        if remainder := member.remainder.get():
            remainder()

    def watch(self, now: float) -> None:
        if self._is_stuck(now):
            with self._lock:
                self._dismiss_all()

    def _is_stuck(self, now: float) -> bool:
        return 0 < self._serving_since < now - _STUCK_SECONDS

    def _start(self) -> select.epoll:
        poller = select.epoll()
        self._spawn(self._run, poller)
        self._poller = poller
        return poller

    def _run(self, poller: select.epoll) -> None:
        uncontended = 0
        try:
            with contextlib.suppress(MemoryError):
                while uncontended < _UNCONTENDED_REQUESTS and (ready := poller.poll(_IDLE_SECONDS, 256)):
                    uncontended = uncontended + 1 if len(ready) == 1 else 0
                    self._serve_ready(ready)
        finally:
            with self._lock:
                self._dismiss_all()
                self._poller, self._serving_since = None, 0.0
            poller.close()

    def _serve_ready(self, ready: list[tuple[int, int]]) -> None:
        self._serving_since = last_sent = monotonic()
        for descriptor, _ in ready:
            self._serve_member(descriptor)
            if descriptor == ready[-1][0] or monotonic() > last_sent + _HOLD_SECONDS:
                with self._lock:
                    self._send_answers()
                last_sent = monotonic()
        self._serving_since = 0.0

    def _serve_member(self, descriptor: int) -> None:
        with self._lock:
            member = self._members.pop(descriptor, None)
        if member is None:
            return
        try:
            remainder = member.serve(self._serving_since)
        except BaseException as error:
            remainder = _raising(error)
        with self._lock:
            if remainder:
                self._dismiss(descriptor, member, remainder)
            else:
                self._members[descriptor] = member
                self._answered.append(descriptor)

    def _send_answers(self) -> None:
        answered, self._answered = self._answered, []
        for descriptor in answered:
            sock = self._members[descriptor].sock
            try:
                # A Unix socket never splits so few bytes.
                sock.send(UNCHANGED, _SEND_IF_ROOM)
            except OSError:
                self._dismiss(descriptor, self._members.pop(descriptor), partial(send, sock, UNCHANGED))

    def _dismiss_all(self) -> None:
        self._send_answers()
        while self._members:
            self._dismiss(*self._members.popitem(), None)

    def _dismiss(self, descriptor: int, member: _Member, remainder: Remainder | None) -> None:
        assert self._poller is not None
        self._poller.unregister(descriptor)
        member.remainder.put(remainder)


def _raising(error: BaseException) -> Remainder:
    def fail() -> None:
        raise error

    return fail
