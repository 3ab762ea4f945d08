"""The frames of HTTP/2 (RFC 9113) as bytes. The library hpack codes the headers inside them."""

import struct
from collections.abc import Mapping

import hpack

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# The length and the type in one word, the flags, and the stream.
HEADER = struct.Struct(">IBI")
WORD, SETTING = struct.Struct(">I"), struct.Struct(">HI")
# The largest stream id, and the largest window.
MAX_INT = (1 << 31) - 1
DEFAULT_WINDOW, DEFAULT_FRAME_SIZE, LARGEST_FRAME_SIZE = (1 << 16) - 1, 1 << 14, (1 << 24) - 1
MAX_HEADERS = 1 << 16

# Types of frames.
DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(10)
# Flags.
END_STREAM, ACK, END_HEADERS, PADDED, HAS_PRIORITY = 0x1, 0x1, 0x4, 0x8, 0x20
# Settings.
MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE, MAX_HEADER_LIST_SIZE = range(3, 7)
# Error codes.
NO_ERROR, PROTOCOL_ERROR, FLOW_CONTROL_ERROR, STREAM_CLOSED, FRAME_SIZE_ERROR = 0, 1, 3, 5, 6
REFUSED_STREAM, CANCEL, COMPRESSION_ERROR, ENHANCE_YOUR_CALM = 7, 8, 9, 11

_FIXED_SIZES = {PRIORITY: 5, RST_STREAM: 4, PING: 8, WINDOW_UPDATE: 4}
_FOR_CONNECTION, _FOR_STREAM = (SETTINGS, PING, GOAWAY), (DATA, HEADERS, PRIORITY, RST_STREAM, CONTINUATION)


class ProtocolError(Exception):
    """A fault of the client after which the connection cannot go on."""

    def __init__(self, message: str, code: int = PROTOCOL_ERROR) -> None:
        super().__init__(message)
        self.code = code


def frame(kind: int, flags: int, stream: int, payload: bytes | memoryview = b"") -> bytes:
    return HEADER.pack(len(payload) << 8 | kind, flags, stream) + payload


def window_update(stream: int, size: int) -> bytes:
    return frame(WINDOW_UPDATE, 0, stream, WORD.pack(size))


def reset(stream: int, code: int) -> bytes:
    return frame(RST_STREAM, 0, stream, WORD.pack(code))


def go_away(last_stream: int, code: int, message: str = "") -> bytes:
    return frame(GOAWAY, 0, 0, WORD.pack(last_stream) + WORD.pack(code) + message.encode())


def check_frame(kind: int, stream: int, size: int, max_size: int) -> None:
    if size > max_size or size != _FIXED_SIZES.get(kind, size) or (kind == SETTINGS and size % SETTING.size):
        raise ProtocolError(f"a frame of type {kind} cannot have {size} bytes", FRAME_SIZE_ERROR)
    if kind in (_FOR_CONNECTION if stream else _FOR_STREAM) or kind == PUSH_PROMISE:
        raise ProtocolError(f"a frame of type {kind} cannot be on stream {stream}")


def content(flags: int, payload: memoryview) -> memoryview:
    """The payload of a frame of data or headers, without its padding."""
    if not flags & PADDED:
        return payload
    if not payload or payload[0] >= len(payload):
        raise ProtocolError("a frame has more padding than payload")
    return payload[1 : len(payload) - payload[0]]


def header_block(headers: Mapping[str, str]) -> bytes:
    """It uses no dynamic table, and so is valid on any connection at any time."""
    encoder = hpack.Encoder()
    encoder.header_table_size = 0
    return encoder.encode(list(headers.items()), huffman=False)


class HeaderDecoder:
    """Most clients send the same block with every call, and hpack takes longer for it than a small model runs."""

    def __init__(self) -> None:
        self._decoder = hpack.Decoder(MAX_HEADERS)
        self._repeatable: bytes | None = None
        self._headers: dict[bytes, bytes] = {}

    def decode(self, block: bytes) -> Mapping[bytes, bytes]:
        if block != self._repeatable:
            before = self._table()
            try:
                self._headers = {bytes(name): bytes(value) for name, value in self._decoder.decode(block, raw=True)}
            except hpack.HPACKError as error:
                raise ProtocolError(f"the headers cannot be decoded: {error}", COMPRESSION_ERROR) from None
            # A block that has changed the table would mean something else the next time.
            self._repeatable = block if self._table() == before else None
        return self._headers

    def _table(self) -> object:
        table = self._decoder.header_table
        return table.maxsize, list(table.dynamic_entries)
