"""A daemon of a command's own: no ports, no settings file, and gone with the command."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from edged.client.transport import Transport
from edged.errors import JobFailed, Unreachable
from edged.limits.lifeline import die_with_parent, ending

_START_POLL = 0.02


@contextlib.contextmanager
def private_daemon(state_dir: Path, overrides: Sequence[str] = ()) -> Iterator[Path]:
    """Yields its socket. `overrides` are as for `edged --set`."""
    with tempfile.TemporaryDirectory(prefix="edged-") as folder, tempfile.TemporaryFile() as log:
        socket = Path(folder, "edged.sock")
        command = [sys.executable, "-m", "edged.daemon.main", "--config=/dev/null", f"--socket={socket}"]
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
