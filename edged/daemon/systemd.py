"""What edged says to systemd, and takes from it. Without systemd-python, or outside a unit, all of it is silent."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import sys

from edged.errors import InvalidSettings
from edged.text import printable

try:
    import systemd.daemon as daemon
except ImportError:
    daemon = None


def check_bindings() -> None:
    """Rather than let systemd wait in vain for a word from us."""
    ours = os.environ.get("SYSTEMD_EXEC_PID", os.environ.get("LISTEN_PID")) == str(os.getpid())
    if daemon is None and ours and "NOTIFY_SOCKET" in os.environ:
        raise InvalidSettings("under systemd, edged needs systemd-python: `apt install python3-systemd`, or the extra")


def notify(state: str) -> None:
    if daemon is not None:
        daemon.notify(state)


def activated_socket() -> socket.socket | None:
    descriptors = daemon.listen_fds() if daemon is not None else []
    if not descriptors:
        return None
    os.set_inheritable(descriptors[0], False)
    return socket.socket(fileno=descriptors[0])


async def feed_watchdog() -> None:
    """From the event loop, so that a stuck loop is noticed."""
    if microseconds := os.environ.get("WATCHDOG_USEC"):
        while True:
            notify("WATCHDOG=1")
            await asyncio.sleep(int(microseconds) / 4e6)


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def set_up_logging() -> None:
    stderr = os.fstat(sys.stderr.fileno())
    handler: logging.Handler
    if daemon is not None and os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}":
        from systemd.journal import JournalHandler

        handler = JournalHandler(SYSLOG_IDENTIFIER="edged")
        handler.setFormatter(_OneLine("%(message)s"))
    else:
        handler = logging.StreamHandler()
        handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
