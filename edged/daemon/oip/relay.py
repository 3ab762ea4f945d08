"""The supervisor's own connections to runners, which carry HTTP requests there."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from edged.daemon.lifecycle import Lifecycle
from edged.errors import DeadlineExceeded, Unreachable
from edged.protocol.channel import RECONNECTIONS, Channel
from edged.protocol.frames import Result

# Seconds after which an unused channel gives its memory back.
_LINGER = 10.0


class Relay:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._idle: dict[str, list[tuple[Channel, asyncio.TimerHandle]]] = {}
        # As many threads as requests, which the listeners bound: a slow model must not hold up a fast one.
        self._threads = ThreadPoolExecutor(1 << 20, "relay")

    @contextlib.contextmanager
    def channel(self, name: str) -> Iterator[Channel]:
        channel = self._take(name, -1) if name in self._idle else Channel()
        try:
            yield channel
        except BaseException:
            if channel.sock:
                with contextlib.suppress(OSError):  # Wakes a thread that still waits on it.
                    channel.sock.shutdown(socket.SHUT_RDWR)
            channel.close()
            raise
        timer = asyncio.get_running_loop().call_later(_LINGER, lambda: self._take(name, 0).close())
        self._idle.setdefault(name, []).append((channel, timer))

    async def exchange(self, name: str, channel: Channel, timeout: float | None) -> Result:
        for _ in range(RECONNECTIONS):
            if channel.sock is None:
                ours, theirs = socket.socketpair()
                channel.connect(ours)
                with theirs:
                    await self._lifecycle.connect(name, theirs.fileno(), timeout, greet=False)
            try:
                answer = asyncio.get_running_loop().run_in_executor(self._threads, channel.exchange)
                return await asyncio.wait_for(answer, timeout)
            except asyncio.TimeoutError:
                raise DeadlineExceeded(f"{name!r} did not answer within {timeout:g} s") from None
            except OSError:
                # The runner is being replaced, and the supervisor may not have noticed yet.
                await asyncio.sleep(0.05)
        raise Unreachable(f"the runner of {name!r} keeps going away")

    def _take(self, name: str, index: int) -> Channel:
        channel, timer = self._idle[name].pop(index)
        timer.cancel()
        if not self._idle[name]:
            del self._idle[name]
        return channel
