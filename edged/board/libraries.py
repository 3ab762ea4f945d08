"""Which Python libraries are installed, found without importing any."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_METADATA = re.compile(r"([\w.]+)-(\d[^-]*?)(-py.*)?\.(dist|egg)-info")


class Library(NamedTuple):
    version: str
    folder: Path


def find_libraries(folders: Iterable[Path]) -> dict[str, Library]:
    """By name, such as "onnxruntime-gpu". As on Python's path, an earlier folder hides a later one."""
    libraries: dict[str, Library] = {}
    for folder in folders:
        for entry in sorted(folder.glob("*-info")):
            if found := _METADATA.fullmatch(entry.name):
                libraries.setdefault(found[1].lower().replace("_", "-"), Library(found[2], folder))
    return libraries


def release_of(version: str) -> tuple[int, ...]:
    found = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, found[0].split("."))) if found else ()


def cpu_hides_gpu(libraries: dict[str, Library], folders: list[Path]) -> bool:
    """Both onnxruntime wheels unpack into a folder named `onnxruntime`, so in one place they overwrite each other."""
    cpu, gpu = libraries.get("onnxruntime"), libraries.get("onnxruntime-gpu")
    return cpu is not None and gpu is not None and folders.index(cpu.folder) <= folders.index(gpu.folder)
