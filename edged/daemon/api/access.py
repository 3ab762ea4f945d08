"""Who may do what. The socket's permissions decide who connects; these checks come after."""

import contextlib
import functools
import grp
import ipaddress
import os
import pwd
import socket
import struct
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from edged.errors import PermissionDenied

_CREDENTIALS = struct.Struct("iII")


class Peer(NamedTuple):
    uid: int
    name: str
    groups: frozenset[str]


def _credentials(sock: socket.socket) -> tuple[int, ...]:
    return _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))


def uid_of(sock: socket.socket) -> int:
    return _credentials(sock)[1]


def owner_of(sock: socket.socket | None, address: Any) -> str:
    """Whose sequences a client's are: the user's on a Unix socket. TCP knows no users, so there the address's."""
    if sock is None or sock.fileno() < 0:
        raise ConnectionResetError("the client has left")
    return f"user {uid_of(sock)}" if sock.family == socket.AF_UNIX else f"address {address and address[0]}"


def peer_of(sock: socket.socket) -> Peer:
    _, uid, gid = _credentials(sock)
    name, gids = str(uid), [gid]
    with contextlib.suppress(KeyError):
        name = pwd.getpwuid(uid).pw_name
        gids = os.getgrouplist(name, gid)
    groups = set(map(str, gids))
    for member_of in gids:
        with contextlib.suppress(KeyError):
            groups.add(grp.getgrgid(member_of).gr_name)
    return Peer(uid, name, frozenset(groups))


def check_manager(peer: Peer, managers: Sequence[str], own_uid: int) -> None:
    names = {"*", peer.name, str(peer.uid), *(f"@{group}" for group in peer.groups)}
    if peer.uid not in (0, own_uid) and names.isdisjoint(managers):
        allowed = ", ".join(["root", *managers])
        raise PermissionDenied(f"user {peer.name} may infer, but not manage models; access.managers allows {allowed}")


def check_not_a_browser(host: str, origin: str | None, allowed_hosts: Collection[str]) -> None:
    """A page sends an Origin with every POST, and one that rebinds its name to this machine sends that name."""
    if origin is not None:
        raise PermissionDenied("requests from web pages are refused")
    if (name := _host_name(host)) is None:
        return
    own = socket.gethostname().lower()
    if name not in ("localhost", own, f"{own}.local", *map(str.lower, allowed_hosts)):
        raise PermissionDenied(f"the host name {host!r} is not among http.hosts")


@functools.lru_cache(maxsize=16)
def _host_name(host: str) -> str | None:
    """The name in a Host header, or None if it has an IP address."""
    name = ""
    try:
        name = (urlsplit("//" + host).hostname or "").rstrip(".")
        ipaddress.ip_address(name)
    except ValueError:
        return name
    return None
