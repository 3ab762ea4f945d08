"""Memory that two processes share. It is sealed, as touching a page that the peer cut off would kill a process."""

from __future__ import annotations

import fcntl
import mmap
import os

from edged.errors import InvalidRequest, OutOfMemory, TooLarge
from edged.text import size_text


class SharedMemory:
    """A memfd of our own. Its mapping lasts as long as any view of it does."""

    def __init__(self, size: int) -> None:
        self.size = max(mmap.PAGESIZE, size)
        self.descriptor = os.memfd_create("edged", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.ftruncate(self.descriptor, self.size)
            fcntl.fcntl(self.descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
            self.view = memoryview(mmap.mmap(self.descriptor, self.size))
        except (OSError, OverflowError) as error:
            os.close(self.descriptor)
            raise OutOfMemory(f"cannot share {size_text(size)} of memory: {error}") from error

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1


def attach(descriptor: int, limit: int) -> memoryview:
    """Maps the peer's memfd, and closes the descriptor."""
    try:
        if not fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
            raise InvalidRequest("shared memory must be sealed with F_SEAL_SHRINK")
        size = os.fstat(descriptor).st_size
        if size > max(limit, mmap.PAGESIZE):
            raise TooLarge(f"the inputs take {size_text(size)}, and limits.request is {size_text(limit)}")
        return memoryview(mmap.mmap(descriptor, size))
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"shared memory must be a sealed, writable memfd: {error}") from error
    finally:
        os.close(descriptor)
