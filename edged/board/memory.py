"""Reads the use of the board's memory, which the CPU and the GPU share."""

import ctypes
import os
import re
from pathlib import Path
from typing import NamedTuple

from edged.board.files import read_fact


class Memory(NamedTuple):
    total: int
    available: int


def parse_meminfo(text: str) -> Memory:
    def size(name: str) -> int:
        return int(text.partition(name)[2].partition("kB")[0] or 0) * 1024

    # The GPU cannot use the contiguous-memory reserve. Swap is no headroom either: on a Jetson it lives in RAM.
    return Memory(size("MemTotal:"), max(0, size("MemAvailable:") - size("CmaFree:")))


def read_memory(root: Path | str = "") -> Memory:
    """An idle daemon spends most of its time here, so it takes as few steps as it can."""
    descriptor = os.open(f"{root}/proc/meminfo", os.O_RDONLY)
    try:
        return parse_meminfo(os.read(descriptor, 1 << 14).decode())
    finally:
        os.close(descriptor)


def process_memory(pid: int | str = "self") -> dict[str, int]:
    """Returns the sizes in a process's status, such as VmRSS, in bytes. It is empty if the process has ended."""
    text = read_fact(Path(f"/proc/{pid}/status"))
    return {name: int(size) * 1024 for name, size in re.findall(r"^(\S+):\s+(\d+) kB", text, re.MULTILINE)}


def return_free_memory() -> None:
    """Makes glibc give its freed pages back to the kernel, since on a Jetson the GPU needs the same memory."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
