"""The C heap."""

from __future__ import annotations

import ctypes


def return_free_memory() -> None:
    """glibc keeps freed pages for itself unless asked, and on a Jetson the GPU needs the same memory."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(0)
