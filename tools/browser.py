"""Headless Chromium, for pictures of pages and for their tests."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

_QUIET = "--no-first-run --disable-background-networking --disable-component-update --disable-sync --disable-quic"


def chromium(page: Path, width: int, height: int, *options: str) -> str:
    """Opens the page in a window of this size. Returns what Chromium prints."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        raise FileNotFoundError("chromium is not on PATH; on Debian, `sudo apt-get install chromium`")
    command = [program, "--headless", "--disable-gpu", "--hide-scrollbars", *_QUIET.split(), *options]
    if os.geteuid() == 0:  # It refuses to start as root otherwise.
        command.append("--no-sandbox")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command += [f"--user-data-dir={profile}", f"--window-size={width},{height}", page.absolute().as_uri()]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
