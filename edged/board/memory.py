"""The board's memory, which the CPU and the GPU share."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple


class Memory(NamedTuple):
    total: int
    available: int


def parse_meminfo(text: str) -> Memory:
    sizes = {name.rstrip(":"): int(size) * 1024 for name, size, *_ in map(str.split, text.splitlines())}
    # The GPU cannot use the contiguous-memory reserve. Swap is no headroom either: on a Jetson it lives in RAM.
    return Memory(sizes["MemTotal"], max(0, sizes["MemAvailable"] - sizes.get("CmaFree", 0)))


def read_memory(root: Path = Path("/")) -> Memory:
    return parse_meminfo((root / "proc/meminfo").read_text())
