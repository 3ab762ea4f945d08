"""Writes an inference's answer piece by piece, since JSON takes many times the memory of the tensors that it holds."""

import asyncio
import struct
from collections.abc import Iterator
from typing import Any

import msgspec

from edged.daemon.api.http.messages import Response
from edged.daemon.api.http.server import Request
from edged.daemon.api.oip import messages
from edged.protocol.frames import Result, Tensor

HEADER_LENGTH = "Inference-Header-Content-Length"
# Encoding this many elements holds up other requests for about a millisecond.
_ELEMENTS = 1 << 13
_PIECE = 1 << 20
# JSON up to this size is encoded once and kept. Longer JSON is encoded twice: to measure it, and to send it.
_KEPT = 4 << 20
_LENGTH = struct.Struct("<I")


class Answer:
    """It holds no values, so it serves every request that says the same and has the same result."""

    def __init__(self, name: str, asked: messages.InferRequest, result: Result) -> None:
        self.result = result
        self._heading, self._as_json = messages.heading(name, asked, result), messages.json_outputs(asked, result)
        self._descriptions = [messages.describe_output(tensor) for tensor in result.outputs]
        # The JSON and the headers, once they are known not to depend on the values.
        self._fixed: tuple[bytes, dict[str, str]] | None = None

    async def send(self, request: Request, contents: list[memoryview]) -> Response | None:
        """`contents` holds the bytes of each output."""
        if self._fixed:
            return Response(b"".join([self._fixed[0], *contents]), self._fixed[1])
        outputs = list(zip(self.result.outputs, contents, strict=True))
        kept, json_size = [], 0
        for piece in self._json(outputs):
            if (json_size + len(piece)) * 8 // _PIECE > json_size * 8 // _PIECE:
                await asyncio.sleep(0)
            json_size += len(piece)
            if json_size <= _KEPT:
                kept.append(piece)
        binary = [content for tensor, content in outputs if tensor.name not in self._as_json]
        headers = {"Content-Type": "application/json"}
        if binary:
            headers = {HEADER_LENGTH: str(json_size), "Content-Type": "application/octet-stream"}
        length = json_size + sum(map(len, binary))
        if length <= _PIECE:
            self._fixed = None if self._as_json else (b"".join(kept), headers)
            return Response(b"".join([*kept, *binary]), headers)
        request.start_response(headers, length)
        for piece in kept if json_size <= _KEPT else self._json(outputs):
            await request.write(piece)
            # A write does not give way to other requests while its client keeps up.
            await asyncio.sleep(0)
        for content in binary:
            for start in range(0, len(content), _PIECE):
                # A copy: the transport may hold on to it after the memory has gone to the next request.
                await request.write(bytes(content[start : start + _PIECE]))
        return None

    def _json(self, outputs: list[tuple[Tensor, memoryview]]) -> Iterator[bytes]:
        encode = msgspec.json.encode
        yield encode(self._heading)[:-1] + b',"outputs":['
        for number, ((tensor, content), description) in enumerate(zip(outputs, self._descriptions, strict=True)):
            comma = b"," if number else b""
            if tensor.name in self._as_json:
                yield comma + encode(description)[:-1] + b',"data":['
                for index, elements in enumerate(_elements(tensor, content)):
                    yield (b"," if index else b"") + encode(elements)[1:-1]
                yield b"]}"
            else:
                yield comma + encode(description | {"parameters": {"binary_data_size": len(content)}})
        yield b"]}"


def _elements(tensor: Tensor, content: memoryview) -> Iterator[tuple[Any, ...]]:
    if tensor.dtype == "string":
        yield from _strings(content)
        return
    code = messages.FORMATS[tensor.dtype]
    size = struct.calcsize(f"<{code}")
    for start in range(0, len(content), _ELEMENTS * size):
        piece = content[start : start + _ELEMENTS * size]
        yield struct.unpack(f"<{len(piece) // size}{code}", piece)


def _strings(content: memoryview) -> Iterator[tuple[str, ...]]:
    end = 0
    while end < len(content):
        strings, stop = [], min(end + _ELEMENTS * _LENGTH.size, len(content))
        while end < stop:
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(content, end)[0]
            strings.append(str(content[start:end], "utf-8"))
        yield tuple(strings)
