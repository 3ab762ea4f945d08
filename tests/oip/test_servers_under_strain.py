"""Requests that end, overlap or are cancelled at awkward moments."""

import asyncio
import socket

import numpy as np
import pytest
from tritonclient.grpc import service_pb2 as pb

from edged.daemon.api.loop_channel import LoopChannel
from edged.protocol import frames
from tests.oip.test_http2 import Wire, data_frames, prefixed, request
from tests.support.daemon import free_port
from tests.support.graphs import parse
from tests.support.serving import serving


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    port, signature = free_port(), "(float[N] x, float[1] total) => (float[1] y, float[1] new_total)"
    adder = parse(signature + "{ top = ReduceMax(x) new_total = Add(total, top) y = Neg(new_total) }")
    with serving(tmp_path_factory, {"grpc.listen": f"127.0.0.1:{port}"}, sum=adder) as daemon:
        daemon.port = port
        yield daemon


def live(version="1.1", connection=None):
    header = f"Connection: {connection}\r\n" if connection else ""
    return f"GET /v2/health/live HTTP/{version}\r\n{header}\r\n".encode()


@pytest.mark.parametrize(
    ("first", "stays_open"),
    [
        (live(), True),
        (live(connection="close"), False),
        (live(connection="TE, Close"), False),
        (live("1.0"), False),
        (live("1.0", "Keep-Alive"), True),
        (live() + b"\r\n" * 3, True),
    ],
)
def test_a_request_without_a_body_says_whether_its_connection_stays_open(daemon, first, stays_open):
    with daemon.connect() as sock, sock.makefile("rb") as file:
        sock.sendall(first + live("1.0"))
        assert file.read().count(b'{"live":true}') == 1 + stays_open


def test_a_step_that_is_still_arriving_holds_up_no_other_step_of_its_sequence(daemon):
    """Steps that waited unread would use up the connection's window, which the first one needs."""

    def step(stream, x, start):
        given = {"sequence_id": {"int64_param": 7}, "sequence_start": {"bool_param": start}}
        message = pb.ModelInferRequest(parameters=given).SerializeToString() + request("sum", x=np.float32(x))
        return [wire.headers(stream), *data_frames(stream, prefixed(message))]

    def total():
        [message], _ = wire.answer()
        return -np.frombuffer(pb.ModelInferResponse.FromString(message).raw_output_contents[0], np.float32)[0]

    with Wire(daemon) as wire:
        long = step(1, np.arange(100_001), start=False)
        wire.send(*long[:5])
        wire.ping()
        wire.send(*step(3, [5], start=True))
        assert total() == 5
        wire.send(*long[5:])
        assert total() == 100_005


@pytest.mark.parametrize("method", ["a " * 400, "aa" + " a" * 400], ids=["even", "odd"])
def test_a_shortened_error_ends_in_no_space_which_http2_forbids(daemon, method):
    with Wire(daemon) as wire:
        wire.send(wire.headers(1, method))
        message = wire.answer()[1]["grpc-message"]
    assert message.startswith("edged has no method") and message.endswith("a")


def test_a_request_cancelled_just_as_its_answer_arrives_closes_the_memory_that_came_with_it():
    async def cancel_late(runner, descriptor):
        exchange = asyncio.create_task(channel.exchange_in_loop(None))
        await asyncio.sleep(0)
        frames.send(runner, frames.UNCHANGED, descriptor)
        # A timer runs after the loop has read its sockets, and before the tasks that this has woken.
        asyncio.get_running_loop().call_later(0, exchange.cancel)
        with pytest.raises(asyncio.CancelledError):
            await exchange

    channel, (ours, runner), (kept, sent) = LoopChannel(), socket.socketpair(), socket.socketpair()
    ours.setblocking(False)
    channel.connect(ours)
    with runner, kept:
        with sent:
            asyncio.run(cancel_late(runner, sent.fileno()))
        # The end of the stream shows that no copy of the descriptor is left.
        assert kept.recv(1, socket.MSG_DONTWAIT) == b""
