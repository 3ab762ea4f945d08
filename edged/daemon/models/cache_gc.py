"""Removes files that no model uses, and keeps the cache within its size."""

import asyncio
import contextlib
import logging
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

from edged.daemon.models.steps import VersionWork
from edged.pipeline.build import engines_of
from edged.pipeline.prepare import model_key
from edged.pipeline.turns import PATIENCE
from edged.schema.jobs import GPU_FACT
from edged.schema.models import Record
from edged.schema.stages import owner_of
from edged.schema.status import CacheItem
from edged.store.cache import Entry, Miss, least_recently_used
from edged.store.layout import Store

log = logging.getLogger(__name__)


class CacheGC:
    """`versions` lists every version of every model, and `until` waits for a condition on them."""

    def __init__(
        self,
        store: Store,
        versions: Callable[[], list[tuple[Record, VersionWork]]],
        until: Callable[[Callable[[], bool], float], Awaitable[bool]],
    ) -> None:
        self._store, self._versions, self._until = store, versions, until
        self._receiving = 0
        self._sweeping = asyncio.Lock()
        # While this holds, no model can tell which of the GPU's entries it will use.
        self.awaits_gpu: Callable[[], bool] = lambda: False

    @contextlib.asynccontextmanager
    async def receiving(self) -> AsyncIterator[None]:
        """Protects files while they arrive and are loaded, since no record refers to them at first."""
        self._receiving += 1
        try:
            yield
        except Exception:
            await self._received()
            raise
        # Not on cancellation: the daemon is stopping, a record may be half way to the disk, and the next start sweeps.
        await self._received()

    async def collect(self, max_size: int) -> None:
        await self._sweep_files()
        # Otherwise a build is yet to end, and will collect then.
        if self._knows_what_is_used():
            await self.prune(max_size)

    async def items(self) -> list[CacheItem]:
        entries = await asyncio.to_thread(self._store.cache.entries)
        return self._items(sorted(entries, key=lambda entry: -entry.last_used), await self._reserved(entries))

    async def size(self) -> int:
        return sum(entry.manifest.size for entry in await asyncio.to_thread(self._store.cache.entries))

    async def prune(self, max_size: int) -> list[CacheItem]:
        entries = await asyncio.to_thread(self._store.cache.entries)
        if sum(entry.manifest.size for entry in entries) <= max_size:
            return []
        await self._until(self._knows_what_is_used, PATIENCE)
        reserved = await self._reserved(entries)
        # There is no await until they are detached, so that none comes into use meanwhile.
        spared = {*self._users(), *reserved}
        if self.awaits_gpu():
            spared |= {entry.digest for entry in entries if GPU_FACT in entry.manifest.key.ingredients}
        removed = least_recently_used(entries, max_size, spared)
        for path in [self._store.cache.detach(entry.digest) for entry in removed]:
            await asyncio.to_thread(shutil.rmtree, path, ignore_errors=True)
        if removed:
            log.info("removed %d entries from the cache", len(removed))
        return self._items(removed, {})

    async def verify(self) -> list[CacheItem]:
        known = {item.key: item for item in await self.items()}
        for digest in self._store.cache.digests():
            found = await asyncio.to_thread(self._store.cache.check, digest, touch=False)
            if isinstance(found, Miss) and found.reason == "damaged":
                unreadable = CacheItem(key=digest, kind="unknown", size_bytes=0, last_used=0, used_by=[])
                item = known.setdefault(digest, unreadable)
                item.damage, item.used_by = found.detail, self._users().get(digest, [])
        return list(known.values())

    async def _received(self) -> None:
        self._receiving -= 1
        await self._sweep_files()

    async def _sweep_files(self) -> None:
        # One at a time, so that no command returns while another sweep is still deleting its files.
        async with self._sweeping:
            if not self._receiving:
                spare = [blob for record, _ in self._versions() for blob in record.needed_blobs]
                for path in self._store.detach_unused_blobs(spare):
                    await asyncio.to_thread(path.unlink, missing_ok=True)

    def _knows_what_is_used(self) -> bool:
        return all(work.looked_up or work.progress.status.ended for _, work in self._versions())

    async def _reserved(self, entries: list[Entry]) -> dict[str, set[str]]:
        """The entries that a rollback would use, or a version that has not asked the cache yet; and their models."""
        while True:
            graphs = self._reserved_graphs()
            reserved = await asyncio.to_thread(_made_from, graphs, entries)
            if self._reserved_graphs().keys() <= graphs.keys():
                return reserved

    def _reserved_graphs(self) -> dict[str, set[str]]:
        graphs: dict[str, set[str]] = {}
        for record, work in self._versions():
            is_known = work.looked_up or work.progress.status.ended
            for each in record.kept[:1] + ([] if is_known else [record]):
                graphs.setdefault(model_key(each).ingredients["graph"], set()).add(owner_of(record.name))
        return graphs

    def _users(self) -> dict[str, list[str]]:
        users: dict[str, list[str]] = {}
        for record, work in self._versions():
            for digest in work.cache_entries:
                users[digest] = sorted({owner_of(record.name), *users.get(digest, ())})
        return users

    def _items(self, entries: list[Entry], reserved: Mapping[str, set[str]]) -> list[CacheItem]:
        users = self._users()
        return [
            CacheItem(
                key=entry.digest,
                kind=entry.manifest.key.kind,
                size_bytes=entry.manifest.size,
                last_used=entry.last_used,
                used_by=sorted({*users.get(entry.digest, ()), *reserved.get(entry.digest, ())}),
            )
            for entry in entries
        ]


def _made_from(graphs: Mapping[str, set[str]], entries: list[Entry]) -> dict[str, set[str]]:
    """The prepared models of these graphs, their plans and their engines, also if an earlier release made them."""
    found: dict[str, set[str]] = {}
    for kind, sources in (("model", graphs), ("plan", found)):
        for entry in entries:
            key = entry.manifest.key
            if key.kind == kind and (names := sources.get(key.ingredients.get("graph", ""))):
                for digest in [entry.digest, *(engines_of(entry) if kind == "plan" else ())]:
                    found.setdefault(digest, set()).update(names)
    return found
