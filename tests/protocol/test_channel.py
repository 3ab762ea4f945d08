import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from edged.protocol import frames
from edged.protocol.channel import Channel
from edged.protocol.frames import REPEAT, UNCHANGED
from tests.support.daemon import TIMEOUT, wait_until

CLIENT = """
import socket
import edged.protocol.channel

edged.protocol.channel._POLL_MS *= 1000
channel = edged.protocol.channel.Channel()
channel.connect(socket.socket(fileno=0))
channel.set_timeout(None)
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
    """How often the process has gone to sleep, once it sleeps."""
    watched, readings = psutil.Process(process.pid), [None]

    def is_settled():
        readings.append(watched.status() == psutil.STATUS_SLEEPING and watched.num_ctx_switches().voluntary)
        return readings[-1] and readings[-1] == readings[-2]

    wait_until(is_settled, "the client to sleep")
    return readings[-1]


def test_a_sleeping_client_is_not_woken_when_its_request_is_read():
    near, far = socket.socketpair()
    with near:
        client = subprocess.Popen([sys.executable, "-c", CLIENT], stdin=near)
    with client, far:
        assert far.recv(len(REPEAT), socket.MSG_PEEK) == REPEAT
        before = times_asleep(client)
        far.recv(len(REPEAT))
        assert times_asleep(client) == before
        far.send(UNCHANGED)
    assert client.returncode == 0


def test_a_call_ends_when_another_thread_closes_its_socket_and_reuses_the_number(connected):
    channel, far = connected
    channel.set_timeout(None)
    descriptor, (silent, peer) = channel.sock.fileno(), socket.socketpair()
    with ThreadPoolExecutor(1) as pool, silent, peer:
        call = pool.submit(channel.exchange)
        far.recv(len(REPEAT))
        channel.disconnect()
        with socket.socket(fileno=os.dup2(silent.fileno(), descriptor)):
            far.close()
            assert isinstance(call.exception(TIMEOUT), OSError)


def test_a_late_answer_ends_the_connection(connected):
    channel, _ = connected
    channel.set_timeout(None)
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
