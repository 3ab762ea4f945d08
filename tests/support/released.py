"""The source of an earlier release, taken from git's history."""

import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.support.checkout import CHECKOUT
from tests.support.daemon import Daemon

RELEASE_0_1 = "a290e8c"


def released_source(commit=RELEASE_0_1):
    """A directory for PYTHONPATH that holds that commit's package."""
    directory = CHECKOUT / ".cache/released" / commit
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent) as scratch:
            (partial := Path(scratch, commit)).mkdir()
            archive = subprocess.check_output(["git", "archive", commit, "edged"], cwd=CHECKOUT)
            subprocess.run(["tar", "--extract"], input=archive, cwd=partial, check=True)
            # Another test process may have got there first.
            with suppress(OSError):
                partial.rename(directory)
    return directory


def released_python(code):
    """A command that runs `code` in release 0.1. Its children find their package in the working directory first."""
    source = released_source()
    return ["env", f"--chdir={source}", f"PYTHONPATH={source}", sys.executable, "-c", code]


class ReleasedDaemon(Daemon):
    @property
    def command(self):
        return [*released_python("from edged.daemon.main import main; main()"), *super().command[1:]]
