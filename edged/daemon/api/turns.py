"""Bounds how many requests that take much memory to decode are in progress at once."""

import asyncio
from weakref import WeakValueDictionary

from edged.config.settings import SettingsHolder
from edged.errors import Busy

# A request needs a turn once it has more bytes than this to decode.
LONG = 1 << 20
_AT_ONCE = 4


class Turns:
    def __init__(self, settings: SettingsHolder) -> None:
        self._settings = settings
        self._free: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def take(self, key: str, held: list[asyncio.Semaphore], refusal: str) -> None:
        """Waits for one of the turns of `key`, and adds it to `held`. The caller releases it."""
        free = self._free.setdefault(key, asyncio.Semaphore(_AT_ONCE))
        try:
            await asyncio.wait_for(free.acquire(), self._settings.current.runtime.request_timeout)
        except asyncio.TimeoutError:
            raise Busy(refusal) from None
        held.append(free)
