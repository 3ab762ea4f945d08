"""HTTP/1.1 as clients really speak it, byte for byte."""

import gzip
import http.client
import json
import random
import zlib

import numpy as np
import pytest

from edged.daemon.api.http.messages import HeadParser, match_path, split_path
from edged.errors import InvalidRequest
from tests.support.graphs import parse
from tests.support.serving import load, relu, serving

BODY = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, -2, 3, -4]}]}).encode()
LIVE = b"GET /v2/health/live HTTP/1.1\r\n\r\n"
CHUNKED = "Transfer-Encoding: chunked"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with serving(tmp_path_factory, {"limits.request": "1MiB"}, relu=relu()) as daemon:
        yield daemon


class Wire:
    def __init__(self, sock):
        self.send, self.file = sock.sendall, sock.makefile("rb")

    def response(self, *, has_body=True):
        status, headers = int(self.file.readline().split()[1]), http.client.parse_headers(self.file)
        return status, headers, self.file.read(int(headers["Content-Length"] or 0)) if has_body else b""

    def is_usable(self):
        self.send(LIVE)
        return self.response()[::2] == (200, b'{"live":true}')

    def is_closed(self):
        return self.file.read(1) == b""


@pytest.fixture
def wire(daemon):
    with daemon.connect() as sock, (wire := Wire(sock)).file:
        yield wire


def post(body, *headers, model="relu", version="1.1"):
    lines = [f"POST /v2/models/{model}/infer HTTP/{version}", "Host: e", *headers]
    lines += [] if CHUNKED in headers else [f"Content-Length: {len(body)}"]
    return "\r\n".join([*lines, "", ""]).encode() + body


def in_chunks(body, size, extension=b"", trailers=b""):
    pieces = [body[at : at + size] for at in range(0, len(body), size)]
    return b"".join(b"%X%b\r\n%b\r\n" % (len(each), extension, each) for each in pieces) + b"0\r\n%b\r\n" % trailers


def assert_answered(wire):
    status, _, body = wire.response()
    assert (status, json.loads(body)["outputs"][0]["data"]) == (200, [1, 0, 3, 0])


FORMS = {
    "plain": post(BODY),
    "after an empty line": b"\r\n" + post(BODY),
    "with the whole URL": post(BODY).replace(b"/v2", b"http://e/v2"),
    "with an escaped name": post(BODY, model="r%65lu"),
    "HTTP/1.0, kept alive": post(BODY, "Connection: keep-alive", version="1.0"),
    "offering HTTP/2, as Java does": post(BODY, "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c"),
    "in chunks": post(in_chunks(BODY, 11), CHUNKED),
    "in chunks with extras": post(in_chunks(BODY, 1, b";a=b", b"Digest: x\r\n"), CHUNKED),
    "gzip": post(gzip.compress(BODY), "Content-Encoding: gzip"),
    "gzip in two members": post(gzip.compress(BODY[:9]) + gzip.compress(BODY[9:]), "Content-Encoding: GZIP"),
    "gzip in chunks": post(in_chunks(gzip.compress(BODY), 7), CHUNKED, "Content-Encoding: gzip"),
    "deflate": post(zlib.compress(BODY), "Content-Encoding: deflate"),
    "deflate with no header": post(zlib.compress(BODY)[2:-4], "Content-Encoding: deflate"),
    "a charset as the encoding": post(BODY, "Content-Encoding: utf-8"),
}


@pytest.mark.parametrize("request_bytes", FORMS.values(), ids=FORMS)
def test_every_form_of_a_request_is_answered_however_it_is_split(daemon, wire, request_bytes):
    wire.send(request_bytes * 3)
    for _ in range(3):
        assert_answered(wire)
    cuts = sorted(random.Random(0).sample(range(1, len(request_bytes)), 30))
    with daemon.connect() as sock, (slow := Wire(sock)).file:
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            slow.send(request_bytes[start:end])
            # The daemon has read that piece by the time it answers another client.
            assert wire.is_usable()
        assert_answered(slow)
        assert slow.is_usable()


@pytest.mark.parametrize("request_bytes", [post(BODY, "Connection: close"), post(BODY, version="1.0")])
def test_a_connection_closes_when_its_client_asks(wire, request_bytes):
    wire.send(request_bytes)
    assert_answered(wire)
    assert wire.is_closed()


def test_a_client_is_told_to_continue_only_if_its_body_is_wanted(wire):
    wire.send(post(BODY, "Expect: 100-continue").removesuffix(BODY))
    assert wire.response()[0] == 100
    wire.send(BODY)
    assert_answered(wire)
    wire.send(post(BODY, "Expect: 100-continue", model="absent").removesuffix(BODY))
    status, headers, _ = wire.response()
    assert (status, headers["Connection"]) == (404, "close")


def test_a_client_that_sends_a_refused_body_whole_still_gets_the_reason(wire):
    wire.send(post(bytes(8 << 20)))
    status, _, body = wire.response()
    assert (status, json.loads(body)["code"]) == (413, "too_large")
    assert wire.is_usable()


def test_head_has_no_body_and_a_wrong_method_is_named(wire):
    wire.send(LIVE.replace(b"GET", b"HEAD"))
    status, headers, _ = wire.response(has_body=False)
    assert (status, headers["Content-Length"]) == (200, "13")
    wire.send(LIVE.replace(b"GET", b"DELETE"))
    status, _, body = wire.response()
    assert (status, json.loads(body)["error"]) == (405, "Method Not Allowed: DELETE /v2/health/live")


BROKEN = {
    "TLS": (b"\x16\x03\x01\x02\x00", "not HTTP/1.1"),
    "a head that is too long": (b"GET / HTTP/1.1\r\nA: " + b"a" * ((1 << 16) - 19), "over 64 KiB"),
    "two lengths": (post(b"", "Content-Length: 1"), "not HTTP/1.1"),
    "a length and chunks": (post(b"", CHUNKED, "Content-Length: 1"), "not HTTP/1.1"),
    "an unknown coding": (post(b"", CHUNKED).replace(b"chunked", b"gzip, chunked"), "expected chunked"),
    "a chunk with no size": (post(b"-1\r\n", CHUNKED), "does not begin with its size"),
    "a chunk that runs over": (post(b"1\r\n{}\r\n", CHUNKED), "longer than its size"),
    "an endless line between chunks": (post(b"1" * 9000, CHUNKED), "too long"),
}


@pytest.mark.parametrize(("request_bytes", "cause"), BROKEN.values(), ids=BROKEN)
def test_a_request_whose_end_cannot_be_found_ends_its_connection_with_the_cause(wire, request_bytes, cause):
    wire.send(request_bytes)
    status, _, body = wire.response()
    assert status == 400 and cause in json.loads(body)["error"]
    assert wire.is_closed()


@pytest.mark.parametrize(
    ("body", "encoding", "status", "cause"),
    [
        (BODY, "gzip", 400, "it is not gzip"),
        (gzip.compress(BODY, mtime=0)[:-9], "gzip", 400, "cut short"),
        (BODY, "br", 400, "expected gzip or deflate"),
        (gzip.compress(b" " * (2 << 20), mtime=0), "gzip", 413, "limits.request"),
    ],
    ids=range(4),
)
def test_a_wrongly_compressed_body_is_refused_and_its_connection_stays(wire, body, encoding, status, cause):
    wire.send(post(body, f"Content-Encoding: {encoding}"))
    answer = wire.response()
    assert answer[0] == status and cause in json.loads(answer[2])["error"]
    assert wire.is_usable()


def test_the_same_description_gets_the_answer_of_its_own_values_and_of_the_current_model(daemon, wire):
    tensor = {"name": "x", "datatype": "FP32", "shape": [3], "parameters": {"binary_data_size": 12}}
    text = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()

    def ask(*values):
        wire.send(post(text + np.float32(values).tobytes(), f"Inference-Header-Content-Length: {len(text)}", model="m"))
        _, headers, body = wire.response()
        length = int(headers["Inference-Header-Content-Length"])
        [output] = json.loads(body[:length])["outputs"]
        return output["name"], np.frombuffer(body[length:], np.int64).reshape(output["shape"]).tolist()

    load(daemon, "m", parse("(float[3] x) => (int64[1,?] at) { at = NonZero(x) }"))
    answers = [ask(1, 0, 0), ask(0, 0, 1), ask(1, 1, 0), ask(0, 0, 0)]
    assert answers == [("at", [[0]]), ("at", [[2]]), ("at", [[0, 1]]), ("at", [[]])]
    load(daemon, "m", parse("(float[3] x) => (int64[3] whole) { whole = Cast<to=7>(x) }"))
    assert ask(4, 5, 6) == ("whole", [4, 5, 6])


@pytest.mark.parametrize(
    ("path", "values"),
    [("/m/a%2Fb%20c/x", {"name": "a/b c"}), ("/m/%7Bname%7D/%78", {"name": "{name}"}), ("/m//x", None), ("/m/a", None)],
)
def test_a_segment_of_a_path_is_decoded_after_it_is_split(path, values):
    assert match_path(["", "m", "{name}", "x"], split_path(path)) == values


def test_a_head_with_no_request_in_it_is_refused():
    parser = HeadParser()
    parser.feed(b"\r\n\r\n")
    with pytest.raises(InvalidRequest):
        parser.finish()
