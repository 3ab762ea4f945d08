"""Where shared files are kept: the interface, and its form for a mounted folder."""

import asyncio
import concurrent.futures
import contextlib
import errno
import os
import shutil
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

from edged.errors import StoreError
from edged.store.durable import MISSING, PARTIAL, publish, store_errors
from edged.text import size_text

T = TypeVar("T")

CHUNK = 1 << 20
# Seconds for which the server or the folder may be silent.
PATIENCE = 10.0
_SANDBOX = (
    "The service can write only to /srv/edged-cache, and to a folder that `sudo systemctl edit edged` lists under "
    "ReadWritePaths=. Restart it after you make or list the folder"
)


class Storage(Protocol):
    """Its methods raise StoreError, whose text holds no secret."""

    async def get(self, name: str, target: Path, limit: int) -> bool:
        """Copies a file of at most `limit` bytes to `target`. Returns False if there is none."""

    async def put(self, name: str, source: Path) -> None: ...


def too_large(name: str, limit: int) -> StoreError:
    return StoreError(f"{name} has more than the {size_text(limit)} that it may have")


class Folder:
    def __init__(self, root: Path) -> None:
        self._root = root

    async def get(self, name: str, target: Path, limit: int) -> bool:
        path = self._root / name
        with store_errors("read", path):
            try:
                source = await self._patiently(lambda: path.open("rb", buffering=0))
            except MISSING:
                if not await self._patiently(self._root.is_dir):
                    raise StoreError(f"{self._root} is not a folder; is it mounted?") from None
                return False
            try:
                with target.open("wb") as file:
                    while chunk := await self._patiently(lambda: source.read(CHUNK)):
                        if file.tell() + len(chunk) > limit:
                            raise too_large(name, limit)
                        await asyncio.to_thread(file.write, chunk)
            finally:
                threading.Thread(target=source.close, daemon=True).start()
        return True

    async def put(self, name: str, source: Path) -> None:
        with store_errors("write", self._root / name):
            try:
                await _abandonable(lambda: self._copy(source, self._root / name))
            except OSError as error:
                if error.errno == errno.EROFS:
                    raise StoreError(f"{self._root} is read-only. {_SANDBOX}") from None
                raise

    def _copy(self, source: Path, target: Path) -> None:
        root = self._root.stat()
        with contextlib.suppress(FileExistsError):
            target.parent.mkdir()
            _share(target.parent, root.st_gid, root.st_mode & 0o777)
        partial = target.with_name(uuid.uuid4().hex + PARTIAL)
        try:
            shutil.copyfile(source, partial)
            _share(partial, root.st_gid, root.st_mode & 0o666)
            publish(partial, target)
        finally:
            partial.unlink(missing_ok=True)

    async def _patiently(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.wait_for(_abandonable(work), PATIENCE)
        except asyncio.TimeoutError:
            raise StoreError(f"{self._root} did not answer for {PATIENCE:g} s") from None


def _share(path: Path, group: int, mode: int) -> None:
    """Undoes the service's umask, which would hide the file from other boards.

    The unit's RestrictSUIDSGID refuses any mode with the setgid bit, so the group is set directly.
    """
    # Some network file systems have no owners or permissions to set.
    with contextlib.suppress(OSError):
        os.chown(path, -1, group)
    with contextlib.suppress(OSError):
        path.chmod(mode)


async def _abandonable(work: Callable[[], T]) -> T:
    """Runs work in a thread that nothing waits for, since a call on a dead mount may never return."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
