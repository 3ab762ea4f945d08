import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from edged.protocol import frames
from edged.protocol.channel import Channel
from edged.protocol.frames import REPEAT, UNCHANGED
from tests.support.daemon import wait_until

CLIENT = """
import socket
from edged.protocol.channel import Channel

channel = Channel()
channel.connect(socket.socket(fileno=0))
channel.set_timeout({})
channel.exchange()
"""


@pytest.fixture
def connected():
    channel, (near, far) = Channel(), socket.socketpair()
    channel.connect(near)
    with far:
        yield channel, far
    channel.close()


def times_asleep(process):
    """None while the process runs."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"^voluntary_ctxt_switches:\s+(\d+)", status, re.M)[1]) if "(sleeping)" in status else None


@pytest.mark.parametrize("timeout", [None, 600])
def test_a_sleeping_client_is_not_woken_when_its_request_is_read(timeout):
    near, far = socket.socketpair()
    with near:
        client = subprocess.Popen([sys.executable, "-c", CLIENT.format(timeout)], stdin=near)
    with client, far:
        assert far.recv(len(REPEAT), socket.MSG_PEEK) == REPEAT
        before = wait_until(lambda: times_asleep(client))
        far.recv(len(REPEAT))
        assert wait_until(lambda: times_asleep(client)) == before
        far.send(UNCHANGED)
    assert client.returncode == 0


def test_a_timeout_of_years_is_allowed(connected):
    channel, far = connected
    channel.set_timeout(9e8)
    far.send(UNCHANGED)
    assert channel.exchange().outputs == []


def test_a_late_answer_ends_the_connection(connected):
    channel, _ = connected
    channel.set_timeout(0.01)
    with pytest.raises(BlockingIOError):
        channel.exchange()
    assert channel.sock is None


def test_a_new_connection_keeps_its_own_timeout(connected):
    channel, _ = connected
    channel.set_timeout(None)
    near, far = socket.socketpair()
    frames.set_timeout(near, socket.SO_RCVTIMEO, 0.01)
    channel.connect(near)
    with far, pytest.raises(BlockingIOError):
        channel.exchange()


def test_the_end_of_the_connection_wakes_the_client(connected):
    channel, far = connected
    channel.set_timeout(None)
    far.shutdown(socket.SHUT_WR)
    with pytest.raises(ConnectionResetError):
        channel.exchange()
