"""The boards that a partition can be predicted for."""

from __future__ import annotations

from edged.errors import InvalidRequest
from edged.text import listed, suggestion

# The first two numbers of a TensorRT version.
Release = tuple[int, int]

# Later than every release that the facts name.
LATEST: Release = (99, 0)
TARGETS: dict[str, Release] = {"jetpack-6.0": (8, 6), "jetpack-6.2": (10, 3), "jetpack-7.2": (10, 16)}


def release_of(target: str) -> Release:
    if target not in TARGETS:
        raise InvalidRequest(f"unknown target {target!r}{suggestion(target, TARGETS)}; expected {listed(TARGETS)}")
    return TARGETS[target]
