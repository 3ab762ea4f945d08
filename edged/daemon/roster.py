"""The loaded models by name, with the means to wait for a change in them and to work on them in the background."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Coroutine, Iterator
from typing import Any
from weakref import WeakValueDictionary

from edged.daemon.model import Model
from edged.errors import UnknownModel
from edged.text import listed, suggestion

log = logging.getLogger(__name__)


class Roster:
    def __init__(self) -> None:
        self.models: dict[str, Model] = {}
        # Versions on their way in. Their files are kept, but they answer nothing yet.
        self.candidates: set[Model] = set()
        self._change = asyncio.Event()
        self._locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self._tasks: set[asyncio.Task[None]] = set()

    def get(self, name: str) -> Model:
        if name not in self.models:
            hint = suggestion(name, self.models)
            raise UnknownModel(f"no model named {name!r} is loaded{hint}; loaded: {listed(self.models)}")
        return self.models[name]

    def holds(self, model: Model) -> bool:
        return self.models.get(model.name) is model

    def every_version(self) -> list[Model]:
        return [*self.models.values(), *self.candidates]

    @contextlib.contextmanager
    def considering(self, candidate: Model) -> Iterator[Model]:
        self.candidates.add(candidate)
        try:
            yield candidate
        finally:
            self.candidates.discard(candidate)
            self.changed()

    def editing(self, name: str) -> asyncio.Lock:
        """Held for the whole of a load, an unload or a rebuild."""
        return self._locks.setdefault(("edit", name), asyncio.Lock())

    def switching(self, name: str) -> asyncio.Lock:
        """Held while a runner is told something about this name, and to cancel a task that might be doing so."""
        return self._locks.setdefault(("switch", name), asyncio.Lock())

    def changed(self) -> None:
        self._change.set()
        self._change = asyncio.Event()

    def next_change(self) -> asyncio.Event:
        return self._change

    def in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    async def cancel_all(self) -> None:
        while tasks := list(self._tasks):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            log.error("background work failed: %s", task.exception(), exc_info=task.exception())
