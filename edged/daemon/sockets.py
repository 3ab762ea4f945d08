"""Opens the sockets that the daemon listens on."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from edged.config.values import Address
from edged.daemon import systemd
from edged.errors import InvalidSettings

MODE = 0o660


@contextlib.contextmanager
def unix_socket(path: Path) -> Iterator[socket.socket]:
    """systemd's if it passed one. Connections queue up from here on, until the server takes them."""
    if activated := systemd.activated_socket():
        yield activated
        return
    with socket.socket(socket.AF_UNIX) as sock:
        try:
            path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
            _clear_stale(path)
            os.fchmod(sock.fileno(), MODE)  # So that it is never more open than this, even briefly.
            sock.bind(str(path))
            path.chmod(MODE)
            sock.listen(1024)
        except OSError as error:
            raise InvalidSettings(f"cannot listen on {path}: {error.strerror or error}") from error
        try:
            yield sock
        finally:
            path.unlink(missing_ok=True)


def tcp_socket(address: Address) -> socket.socket:
    return socket.create_server(address, family=socket.AF_INET6 if ":" in address.host else socket.AF_INET)


def _clear_stale(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_socket():
        raise OSError(errno.EEXIST, "it exists, and is no socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        if probe.connect_ex(str(path)) != errno.ECONNREFUSED:
            raise OSError(errno.EADDRINUSE, "another edged is listening there")
    path.unlink()
