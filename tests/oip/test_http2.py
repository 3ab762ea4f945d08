"""HTTP/2 under gRPC, frame by frame. The frames and headers are made and read by the libraries of h2."""

import random
import socket
import struct

import hpack
import numpy as np
import pytest
from hyperframe import frame as f
from tritonclient.grpc import service_pb2 as pb

from edged.daemon.api.grpc.http2 import MAX_STREAMS
from edged.daemon.api.grpc.http2_frames import PREFACE, HeaderDecoder
from edged.daemon.api.grpc.tensors import size_before_last_contents
from tests.support.daemon import TIMEOUT, free_port
from tests.support.graphs import parse, seeded
from tests.support.serving import assert_same, relu, serving

HEADERS = {":method": "POST", ":scheme": "http", ":authority": "e", "content-type": "application/grpc"}
X = seeded(2, 4)
END = ["END_STREAM"]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    port, join = free_port(), parse("(float[A] a, float[B] b) => (float[?] y) { y = Concat<axis=0>(a, b) }")
    with serving(tmp_path_factory, {"grpc.listen": f"127.0.0.1:{port}"}, relu=relu(), join=join) as daemon:
        daemon.port = port
        yield daemon


class Wire:
    def __init__(self, daemon):
        self.sock = socket.create_connection(("127.0.0.1", daemon.port), TIMEOUT)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file, self.encoder, self.decoder = self.sock.makefile("rb"), hpack.Encoder(), hpack.Decoder()
        self.greeting = PREFACE + f.SettingsFrame(settings={4: 1 << 30}).serialize()
        self.greeting += f.WindowUpdateFrame(0, 1 << 30).serialize()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.sock.close()

    def block(self, method="ModelInfer", **more):
        return self.encoder.encode(HEADERS | {":path": f"/inference.GRPCInferenceService/{method}"} | more)

    def headers(self, stream, method="ModelInfer", **more):
        return f.HeadersFrame(stream, self.block(method, **more), flags=["END_HEADERS"])

    def send(self, *frames):
        greeting, self.greeting = self.greeting, b""
        self.sock.sendall(greeting + b"".join(each if isinstance(each, bytes) else each.serialize() for each in frames))

    def frames(self):
        while header := self.file.read(9):
            frame, size = f.Frame.parse_frame_header(memoryview(header))
            frame.parse_body(memoryview(self.file.read(size)))
            yield frame

    def next(self, kind):
        return next(frame for frame in self.frames() if isinstance(frame, kind))

    def answer(self):
        """The messages and all headers of the next call to end."""
        data, headers = b"", {}
        for frame in self.frames():
            if isinstance(frame, f.DataFrame):
                assert len(frame.data) <= 1 << 14
                data += frame.data
            elif isinstance(frame, f.HeadersFrame):
                headers.update(self.decoder.decode(frame.data))
                if "END_STREAM" in frame.flags:
                    break
        messages = []
        while data:
            end = 5 + int.from_bytes(data[1:5], "big")
            messages.append(data[5:end])
            data = data[end:]
        return messages, headers

    def ping(self):
        self.send(f.PingFrame(0, b"12345678"))
        assert self.next(f.PingFrame).opaque_data == b"12345678"


@pytest.fixture
def wire(daemon):
    with Wire(daemon) as wire:
        yield wire


def request(model="relu", **arrays):
    inputs = [{"name": name, "datatype": "FP32", "shape": array.shape} for name, array in arrays.items()]
    raw = [array.tobytes() for array in arrays.values()]
    return pb.ModelInferRequest(model_name=model, inputs=inputs, raw_input_contents=raw).SerializeToString()


def prefixed(message):
    return struct.pack(">?I", False, len(message)) + message


def data_frames(stream, data, size=1 << 14):
    return [
        *(f.DataFrame(stream, data[at : at + size]) for at in range(0, len(data), size)),
        f.DataFrame(stream, flags=END),
    ]


def first_output(response):
    return np.frombuffer(response.raw_output_contents[0], np.float32).reshape(response.outputs[0].shape)


def assert_answered(wire, want):
    [message], headers = wire.answer()
    assert (headers[":status"], headers["grpc-status"]) == ("200", "0")
    assert_same(first_output(pb.ModelInferResponse.FromString(message)), want)


def test_a_call_with_padding_priority_and_continued_headers_is_answered_however_it_is_split(daemon, wire):
    message, block = prefixed(request(x=X)), wire.block()
    frames = [
        f.HeadersFrame(1, block[:9], pad_length=3, flags=["PADDED", "PRIORITY"]),
        f.ContinuationFrame(1, block[9:], flags=["END_HEADERS"]),
        f.PriorityFrame(1),
        f.DataFrame(1, message[:3], pad_length=7, flags=["PADDED"]),
        f.DataFrame(1, message[3:], flags=END),
    ]
    unknown_frame = b"\0\0\2\x77\0\0\0\0\0hi"
    whole = wire.greeting + unknown_frame + b"".join(each.serialize() for each in frames)
    with Wire(daemon) as slow:
        for at in range(len(whole)):
            slow.sock.sendall(whole[at : at + 1])
            # The daemon has read that byte by the time it answers another client.
            wire.ping()
        assert_answered(slow, X.clip(0))


@pytest.mark.parametrize("sizes", [(3, 200_000), (200_000, 3), (200_000, 0), (100_000, 100_000)])
def test_long_inputs_arrive_whole_wherever_they_are_in_the_message(wire, sizes):
    a, b = seeded(sum(sizes))[: sizes[0]], -seeded(sum(sizes))[sizes[0] :]
    message = request("join", a=a, b=b)
    # Protocol buffers may also have their fields in another order.
    for stream, data in ((1, message), (3, message + pb.ModelInferRequest(id="last").SerializeToString())):
        wire.send(
            wire.headers(stream), *data_frames(stream, prefixed(data), random.Random(stream).randrange(1, 1 << 18))
        )
        assert_answered(wire, np.concatenate([a, b]))


def test_only_contents_that_end_a_message_are_left_unread():
    x = seeded(50_000, 4)
    message = request(x=x)
    assert size_before_last_contents(message[:999], len(message)) == len(message) - x.nbytes
    assert size_before_last_contents(message[:999], len(message) + 2) == len(message) + 2
    assert size_before_last_contents(message[:9], len(message)) == len(message)


def test_a_stream_goes_on_after_a_long_request_that_is_refused_before_it_is_read(wire):
    x = seeded(50_000, 4)
    messages = prefixed(request("absent", x=x)) + prefixed(request(x=x)) + prefixed(request(x=x))[:-1]
    wire.send(wire.headers(1, "ModelStreamInfer"), *data_frames(1, messages))
    answers, headers = wire.answer()
    refused, answered = map(pb.ModelStreamInferResponse.FromString, answers)
    assert "'absent'" in refused.error_message
    assert_same(first_output(answered.infer_response), x.clip(0))
    assert "ends before its message does" in headers["grpc-message"]


@pytest.mark.parametrize(
    ("more", "key", "value"),
    [
        ({"grpc-timeout": "20m"}, "edged-code", "deadline_exceeded"),
        ({"grpc-timeout": "soon"}, "edged-code", "invalid_request"),
        ({"content-type": "text/html"}, ":status", "415"),
        ({":path": "/other/Méthod"}, "grpc-message", "edged has no method /other/M%C3%A9thod"),
    ],
)
def test_a_call_can_end_before_its_message_has_come(wire, more, key, value):
    wire.send(wire.headers(1, **more))
    assert wire.answer()[1][key] == value
    assert wire.next(f.RstStreamFrame).error_code == 0
    # Its data may already have been on its way.
    wire.send(f.DataFrame(1, b"late"), wire.headers(3), *data_frames(3, prefixed(request(x=X))))
    assert_answered(wire, X.clip(0))


def test_one_stream_too_many_is_refused_until_another_is_reset(wire):
    *_, refused, later = streams = range(1, 2 * MAX_STREAMS + 4, 2)
    wire.send(*(wire.headers(stream, "ModelStreamInfer") for stream in streams[:-1]))
    reset = wire.next(f.RstStreamFrame)
    assert (reset.stream_id, reset.error_code) == (refused, 7)
    wire.send(f.RstStreamFrame(1, 8), wire.headers(later), *data_frames(later, prefixed(request(x=X))))
    assert_answered(wire, X.clip(0))


def test_an_answer_waits_for_its_window(wire):
    wire.send(f.SettingsFrame(settings={4: 10}), wire.headers(1), *data_frames(1, prefixed(request(x=X))))
    assert len(wire.next(f.DataFrame).data) == 10
    wire.send(f.WindowUpdateFrame(1, 7))
    assert len(wire.next(f.DataFrame).data) == 7
    wire.send(f.SettingsFrame(settings={4: 13}))
    assert len(wire.next(f.DataFrame).data) == 3


OPEN = f.HeadersFrame(1, hpack.Encoder().encode(HEADERS | {":path": "/inference.GRPCInferenceService/ModelInfer"}))
OPEN.flags.add("END_HEADERS")
VIOLATIONS = {
    "data on a stream that was never opened": ([f.DataFrame(5, b"x")], 1),
    "an even stream": ([f.HeadersFrame(2, b"\x83", flags=["END_HEADERS"])], 1),
    "headers that are interrupted": ([f.HeadersFrame(1, b"\x83"), f.PingFrame(0)], 1),
    "a continuation of nothing": ([f.ContinuationFrame(1, b"\x83")], 1),
    "too much padding": ([OPEN, b"\0\0\2\0\x08\0\0\0\1\2x"], 1),
    "a frame size of nothing": ([b"\0\0\6\4\0\0\0\0\0" + struct.pack(">HI", 5, 0)], 1),
    "a window past its largest": ([f.WindowUpdateFrame(0, (1 << 31) - 1)], 3),
    "data after the end": ([OPEN, f.DataFrame(1, flags=END), f.DataFrame(1, b"x")], 5),
    "a short ping": ([b"\0\0\1\6\0\0\0\0\0x"], 6),
    "a frame that is too long": ([b"\xff\xff\xff\1\0\0\0\0\1"], 6),
    "headers from an empty table": ([f.HeadersFrame(1, b"\xfe", flags=["END_HEADERS"])], 9),
    "endless headers": ([f.HeadersFrame(1, bytes(1 << 16)), f.ContinuationFrame(1, b"x")], 11),
}


@pytest.mark.parametrize(("frames", "code"), VIOLATIONS.values(), ids=VIOLATIONS)
def test_a_client_that_breaks_the_protocol_is_told_why_and_disconnected(wire, frames, code):
    wire.send(*frames)
    *_, last = wire.frames()
    assert isinstance(last, f.GoAwayFrame) and last.error_code == code and last.additional_data


def test_a_client_of_http_1_is_told_what_the_port_speaks(wire):
    wire.sock.sendall(b"GET / HTTP/1.1\r\n\r\n")
    assert b"gRPC" in wire.next(f.GoAwayFrame).additional_data


def test_a_repeated_block_of_headers_is_decoded_as_the_table_stands():
    # Each block adds a header to the table, or reads the newest two from it, or empties it, or both adds and reads.
    add_a, add_b, read, empty = b"\x40\1a\0011", b"\x40\1b\0012", b"\xbe\xbf", b"\x20\x3f\xe1\x1f"
    blocks = [add_a, add_b, read, read, add_a, read, add_b + read, add_b + read, empty, add_a, add_a, read]
    ours, theirs = HeaderDecoder(), hpack.Decoder()
    for block in blocks:
        assert ours.decode(block) == dict(theirs.decode(block, raw=True))
