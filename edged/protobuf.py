"""Reads and writes the fields of protobuf's encoding, for code that must not import or decode a whole model."""

import mmap
from collections.abc import Iterator

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


class Malformed(ValueError):
    """The bytes are not a protobuf message."""


class Truncated(Malformed):
    def __init__(self, needed: int) -> None:
        super().__init__(f"a field runs on to byte {needed}")
        self.needed = needed


def read_fields(data: mmap.mmap | memoryview, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Yields each field's number and the offsets of its start, its content (empty for a scalar) and its end."""
    while at < end:
        head = at
        key, at = _varint(data, at)
        encoding, length = key & 7, 0
        if key < 8 or encoding not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
            raise Malformed(f"no field begins at byte {head}")
        if encoding == _DELIMITED:
            length, at = _varint(data, at)
        else:
            at = _varint(data, at)[1] if encoding == _VARINT else at + (8 if encoding == _FIXED64 else 4)
        if at + length > end:
            raise Truncated(at + length) if end == len(data) else Malformed(f"the field at byte {head} is too long")
        yield key >> 3, head, at, at + length
        at += length


def _varint(data: mmap.mmap | memoryview, at: int) -> tuple[int, int]:
    if at < len(data) and (value := data[at]) < 0x80:
        return value, at + 1
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise Truncated(len(data) + 1) if at + 10 > len(data) else Malformed(f"the number at byte {at} has no end")


def field_header(number: int, length: int) -> bytes:
    """Encodes the key and the length that precede a delimited field's content."""
    encoded = bytearray([number << 3 | _DELIMITED])
    while length >= 0x80:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length])
