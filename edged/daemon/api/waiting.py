"""Waits with a timeout. `asyncio.wait_for` starts a task to do that, which costs as much as a small request."""

import asyncio
from typing import Any, TypeVar

T = TypeVar("T")


async def within(future: "asyncio.Future[T]", seconds: float | None) -> T:
    """Raises asyncio.TimeoutError after that time. With None, it waits for ever."""
    if seconds is None:
        return await future
    timer = future.get_loop().call_later(seconds, _expire, future)
    try:
        return await future
    finally:
        timer.cancel()


def _expire(future: "asyncio.Future[Any]") -> None:
    if not future.done():
        future.set_exception(asyncio.TimeoutError())


class ReceiveBuffer:
    """The bytes that have arrived from a client and have not been read yet. It has one reader."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.has_ended = False
        self._waiter: asyncio.Future[None] | None = None

    def add(self, piece: bytes | memoryview) -> None:
        self.data += piece
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def end(self) -> None:
        self.has_ended = True
        self.add(b"")

    def take(self, most: int) -> bytearray:
        if most >= len(self.data):
            piece, self.data = self.data, bytearray()
        else:
            piece = self.data[:most]
            del self.data[:most]
        return piece

    async def wait(self, seconds: float | None) -> None:
        """Returns at the next call of `add` or `end`."""
        self._waiter = asyncio.get_running_loop().create_future()
        await within(self._waiter, seconds)
