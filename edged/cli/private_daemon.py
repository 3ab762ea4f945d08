"""Starts a daemon for one command alone. It opens no port, reads no settings file, and exits with the command."""

import contextlib
import fcntl
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from edged.client.transport import Transport
from edged.config import paths
from edged.errors import JobFailed, Unreachable
from edged.limits.parent_death import die_with_parent, ending
from edged.store.durable import store_errors

_START_POLL = 0.02


@contextlib.contextmanager
def private_daemon(state_dir: Path, overrides: Sequence[str] = ()) -> Iterator[Path]:
    """Starts the daemon and yields its socket. `overrides` are as for `edged --set`."""
    with tempfile.TemporaryDirectory(prefix="edged-") as folder, tempfile.TemporaryFile() as log:
        socket = Path(folder, "edged.sock")
        command = [sys.executable, "-m", "edged.entry_points", "--config=/dev/null", f"--socket={socket}"]
        command += [f"--state-dir={state_dir.absolute()}", "--set=metrics.listen=off"]
        command += [f"--set={override}" for override in overrides]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd="/", preexec_fn=die_with_parent
        )
        try:
            while not answers(socket):
                if process.poll() is not None:
                    log.seek(0)
                    said = log.read().decode(errors="replace").strip().rpartition("\n")[2].removeprefix("edged: ")
                    raise JobFailed(f"a private daemon could not start: {said or ending(process.returncode)}")
                time.sleep(_START_POLL)
            yield socket
        finally:
            process.terminate()
            process.wait()


def answers(socket: Path) -> bool:
    try:
        Transport(socket).json("GET", "/v2/health/live")
    except Unreachable:
        return False
    return True


@contextlib.contextmanager
def throwaway_state() -> Iterator[Path]:
    """Yields a temporary state directory. It is on disk, since /tmp may be RAM."""
    parent = Path(os.environ.get("TMPDIR") or "/var/tmp")
    with store_errors("write to", parent):
        folder = tempfile.TemporaryDirectory(prefix="edged-", dir=parent)
    with folder:
        yield Path(folder.name)


@contextlib.contextmanager
def lasting_state() -> Iterator[Path]:
    """Yields the user's own cache directory, or a temporary one if another command is using it."""
    folder = paths.private_state()
    with store_errors("open", folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        claim = (folder / "claim").open("w")
    with claim, contextlib.ExitStack() as stack:
        try:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            folder = stack.enter_context(throwaway_state())
        yield folder
