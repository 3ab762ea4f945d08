"""Keeps the models that the settings declare loaded."""

import asyncio
import itertools
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from edged.config.settings import DeclaredModel
from edged.daemon.background import BackgroundTasks
from edged.daemon.models.events import LoadCancelled
from edged.daemon.models.loads import IsWanted
from edged.daemon.models.manager import ModelManager
from edged.daemon.models.version import Phase, Version
from edged.errors import EdgedError
from edged.pipeline import bundles
from edged.pipeline.local_files import declared_files, declared_options, record_of, store_file, store_files
from edged.pipeline.turns import PATIENCE
from edged.schema.models import Conditions, Record
from edged.schema.options import RANKS
from edged.store.bundle import is_bundle

log = logging.getLogger(__name__)

# Seconds between two looks at the files of a model that could not be loaded.
_POLL_INTERVAL = 1.0
# The cause may also pass by itself, as low memory at boot does. Each try writes to flash, so there are few.
_RETRY_POLLS = (30, 120, 600, 3600)


class _Attempt(NamedTuple):
    """The work of bringing one name in line with a declaration and with its files as they were."""

    declared: DeclaredModel | None
    stamps: list[object]
    task: "asyncio.Task[str | None]"


class DeclaredModels:
    def __init__(self, manager: ModelManager, tasks: BackgroundTasks) -> None:
        self._manager, self._tasks = manager, tasks
        self._attempts: dict[str, _Attempt] = {}
        # The models that could not be loaded, each with the state of its files at that time.
        self._failed: dict[str, list[object]] = {}
        self._has_failed = asyncio.Event()
        # Those of them whose load was cancelled. Time alone does not start them again.
        self._cancelled: set[str] = set()

    @property
    def _declared(self) -> Mapping[str, DeclaredModel]:
        return self._manager.scheduler.settings.models

    def register(self) -> None:
        """Shows each declared model that is not loaded yet, and makes its requests wait."""
        for name in self._declared:
            self._manager.register(Record(name=name, model="", declared=True))

    async def sync(self) -> list[str]:
        """Loads what is new or changed, unloads what is no longer declared, and returns what went wrong."""
        self.register()
        known = [name for name, state in self._manager.states.items() if state.versions[0].record.declared]
        self._failed.clear()
        ranks = {name: RANKS[model.priority] for name, model in self._declared.items()}
        # Those that are to be unloaded come first, and leave their memory to the others.
        names = sorted(dict.fromkeys([*known, *ranks]), key=lambda name: -ranks.get(name, len(RANKS)))
        tasks = await self._start_each(names)
        return [problem for task in tasks if (problem := await asyncio.shield(task))]

    async def retry_failed(self, *, only_changed: bool = False) -> None:
        for name, stamps in list(self._failed.items()):
            declared, is_due = self._declared.get(name), not only_changed and name not in self._cancelled
            if declared and (is_due or stamps != await asyncio.to_thread(_stamps, declared)):
                await self._start_each([name])

    async def watch(self) -> None:
        """Loads a model that failed as soon as its file appears or changes."""
        for polls in itertools.count(1):
            while not self._failed:
                self._has_failed.clear()
                await self._has_failed.wait()
            await asyncio.sleep(_POLL_INTERVAL)
            await self.retry_failed(only_changed=polls not in _RETRY_POLLS)

    async def _start_each(self, names: Iterable[str]) -> "list[asyncio.Task[str | None]]":
        """One name at a time, unless it takes long."""
        tasks = []
        for name in names:
            tasks.append(await self._start(name))
            await asyncio.wait(tasks[-1:], timeout=PATIENCE)
        return tasks

    async def _start(self, name: str) -> "asyncio.Task[str | None]":
        """Joins the attempt that is under way, or ends it if the declaration or a file has changed since."""
        declared = self._declared.get(name)
        stamps = await asyncio.to_thread(_stamps, declared) if declared else []
        if declared != self._declared.get(name):
            return await self._start(name)
        last = self._attempts.get(name)
        if not last or last.task.done() or (last.declared, last.stamps) != (declared, stamps):
            task = self._tasks.start(self._sync(name, declared, stamps, last and last.task))
            self._attempts[name] = _Attempt(declared, stamps, task)
        return self._attempts[name].task

    async def _sync(
        self, name: str, declared: DeclaredModel | None, stamps: list[object], after: "asyncio.Task[str | None] | None"
    ) -> str | None:
        if after:
            await asyncio.wait([after])
        self._failed.pop(name, None)
        self._cancelled.discard(name)
        this = asyncio.current_task()
        try:
            if declared:
                await self._load_if_changed(name, declared, lambda: self._attempts[name].task is this)
            elif name in self._manager.names:
                await self._manager.unload(name)
        except Exception as error:
            log.error("models.%s: %s", name, error, exc_info=not isinstance(error, EdgedError))
            self._failed[name] = stamps
            self._has_failed.set()
            if isinstance(error, LoadCancelled):
                self._cancelled.add(name)
            self._manager.report_failure(name, EdgedError(str(error)))
            return f"models.{name}: {error}"
        return None

    async def _load_if_changed(self, name: str, declared: DeclaredModel, is_wanted: IsWanted) -> None:
        manager, files = self._manager, await asyncio.to_thread(declared_files, declared)
        options = await asyncio.to_thread(declared_options, declared)
        # The files are only read here, so that a reload with nothing new writes nothing.
        if bundled := await asyncio.to_thread(is_bundle, files.model):
            record = await asyncio.to_thread(bundles.declared_record, name, declared, options)
        else:
            record = await asyncio.to_thread(record_of, name, files, options)
        given = replace(record, declared=True).as_given()
        if name in manager.states and _stands_for(manager.states[name].versions[-1], given):
            return
        async with manager.cache.receiving():
            if not bundled:
                record = await asyncio.to_thread(store_files, manager.store, name, files, options)
            elif differences := (await manager.unpack_bundle(files.model, name))[2]:
                log.warning(
                    "models.%s: this board differs, so the engines are built anew: %s", name, "; ".join(differences)
                )
            expect = await asyncio.to_thread(store_file, manager.store, files.expect) if files.expect else None
            conditions = Conditions(expect=expect, swap_when_built=declared.swap_when_built)
            await manager.load(replace(record, declared=True), conditions, is_wanted=is_wanted, wait_for_build=False)


def _stands_for(version: Version, given: Record) -> bool:
    """Whether the version is the declared one, or a rollback has put it in that one's place."""
    if version.record.overrules:
        return version.record.overrules == given
    return version.phase is not Phase.FAILED and version.record.as_given() == given


def _stamps(declared: DeclaredModel) -> list[object]:
    """A value that changes when one of the model's files appears, or is written."""
    try:
        files = declared_files(declared)
        paths: list[Path] = [files.model, *files.external.values(), *files.samples, *filter(None, [files.expect])]
        paths += [*files.configs.values(), *map(Path, filter(None, [declared.labels]))]
        return [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in map(Path.stat, paths)]
    except (EdgedError, OSError) as error:
        return [str(error)]
