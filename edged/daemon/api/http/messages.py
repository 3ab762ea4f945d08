"""The heads of requests and responses, and the choice of a route. Nothing here reads or writes a socket."""

import contextlib
from collections.abc import Mapping
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import unquote

import httptools
import msgspec

from edged.errors import EdgedError, InvalidRequest

JSON = {"Content-Type": "application/json"}
CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus}


class Head(NamedTuple):
    method: str
    # Still percent-encoded.
    path: str
    query: str
    # By their names in lower case.
    headers: Mapping[str, str]
    # None if it is not stated, as for a body in chunks.
    content_length: int | None
    is_chunked: bool
    is_http_1_0: bool
    keep_alive: bool


class HeadParser:
    """Takes a head piece by piece, so that what is no HTTP is refused at its first bytes."""

    def __init__(self) -> None:
        self._fields = _Fields()
        self._parser = httptools.HttpRequestParser(self._fields)

    def feed(self, data: bytes | bytearray) -> None:
        try:
            # A request may offer an upgrade and still have a body, as those of Java's client do.
            with contextlib.suppress(httptools.HttpParserUpgrade):
                self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            raise InvalidRequest(f"the request is not HTTP/1.1: {error}") from None

    def finish(self) -> Head:
        fields, headers = self._fields, self._fields.headers
        try:
            url = httptools.parse_url(fields.url)
        except httptools.HttpParserError:
            raise InvalidRequest("the request has no valid path") from None
        if (coding := headers.get("transfer-encoding")) is not None and coding.lower() != "chunked":
            raise InvalidRequest(f"Transfer-Encoding is {coding!r}; expected chunked")
        # The parser's own should_keep_alive has forgotten the headers of a request that has no body.
        options = [each.strip() for each in headers.get("connection", "").lower().split(",")]
        is_http_1_0 = self._parser.get_http_version() != "1.1"
        return Head(
            method=self._parser.get_method().decode(),
            path=_text(url.path or b"/"),
            query=_text(url.query or b""),
            headers=headers,
            content_length=int(headers["content-length"]) if "content-length" in headers else None,
            is_chunked=coding is not None,
            is_http_1_0=is_http_1_0,
            keep_alive="keep-alive" in options if is_http_1_0 else "close" not in options,
        )


class _Fields:
    """httptools calls these methods."""

    def __init__(self) -> None:
        self.url = b""
        self.headers: dict[str, str] = {}

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        key, text = name.decode().lower(), _text(value.strip())
        self.headers[key] = f"{self.headers[key]}, {text}" if key in self.headers else text


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


def split_path(path: str) -> list[str]:
    return list(map(unquote, path.split("/")))


def match_path(pattern: list[str], segments: list[str]) -> dict[str, str] | None:
    """Gives the value of each `{name}` in the pattern, or None if the path does not fit."""
    if len(pattern) != len(segments):
        return None
    values = {}
    for expected, segment in zip(pattern, segments, strict=True):
        if expected.startswith("{") and segment:
            values[expected[1:-1]] = segment
        elif expected != segment:
            return None
    return values


class Response(NamedTuple):
    body: bytes
    headers: Mapping[str, str] = JSON
    status: int = 200


def json_response(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), JSON, status)


def error_response(error: EdgedError, status: int | None = None) -> Response:
    return json_response({"error": str(error), "code": error.code}, status or error.http_status)


def response_head(status: int, headers: Mapping[str, str], framing: str) -> bytes:
    """`framing` holds the lines that say where the body ends, and whether the connection stays open."""
    lines = [f"{name}: {value}\r\n" for name, value in headers.items()]
    return f"{_STATUS_LINES[status]}{''.join(lines)}{framing}\r\n".encode()
