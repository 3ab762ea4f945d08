import contextlib
import itertools
import os
import sys

import pytest
from hypothesis import settings

from tests.support.daemon import Daemon

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def start_daemon(tmp_path):
    """Starts daemons that end with the test: `start_daemon({"limits.queue": 1}, env={...})`."""
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:

        def start(settings=None, env=None):
            daemon = stack.enter_context(Daemon(tmp_path / f"daemon{next(numbers)}", settings, env))
            stack.callback(lambda: print(daemon.log, file=sys.stderr))
            return daemon

        yield start


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()
