"""Translates an inference's messages into those of the HTTP front end, whose checks then apply, and back."""

import contextlib
import struct
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
from google.protobuf.message import DecodeError

from edged.daemon.api.grpc.schema import MESSAGES
from edged.daemon.api.oip import messages
from edged.errors import EdgedError, InvalidRequest, TooLarge
from edged.protobuf import Malformed, field_header, read_fields
from edged.protocol.frames import MAX_JSON, Result, Run
from edged.text import size_text

_MODEL_NAME, _RAW_INPUT_CONTENTS, _RAW_OUTPUT_CONTENTS, _INFER_RESPONSE = 1, 7, 6, 2
# A decoded field takes many times its size in memory, so the fields are counted first.
_MAX_FIELDS = 1 << 14
# Protocol buffers end at 2 GiB, which must also hold the description of the outputs.
_MAX_OUTPUTS = (1 << 31) - (1 << 20)
_ELEMENTS = 1 << 13
_PIECE = 1 << 20
_LENGTH = struct.Struct("<I")
_TYPED = {"BOOL": "bool", "FP32": "fp32", "FP64": "fp64", "BYTES": "bytes", "INT64": "int64", "UINT64": "uint64"}
_TYPED |= {f"{kind}{bits}": kind.lower() for kind in ("INT", "UINT") for bits in (8, 16, 32)}


def parse(kind: str, data: bytes | bytearray) -> Any:
    try:
        return MESSAGES[kind].FromString(bytes(data))
    except DecodeError:
        raise InvalidRequest(f"the message is no {kind}") from None


def size_before_last_contents(start: bytes, size: int) -> int:
    """The bytes of a message before raw contents that end it, which can go to shared memory as they arrive.

    It is the whole size if the start of the message shows no such contents.
    """
    with contextlib.suppress(Malformed):
        for number, _, content, end in read_fields(memoryview(start), 0, size):
            if number == _RAW_INPUT_CONTENTS and end == size:
                return content
    return size


class Fields(NamedTuple):
    """A ModelInferRequest, taken apart with no copy."""

    model_name: str
    # Its fields other than the raw contents.
    rest: list[memoryview]
    raw: list[memoryview]
    raw_sizes: list[int]


def split(data: bytes | bytearray, unread: int) -> Fields:
    """`unread` is the size of the last raw contents, if they are not in `data`."""
    name, rest, raw, sizes, view = "", [], [], [], memoryview(data)
    try:
        for count, (number, start, content, end) in enumerate(read_fields(view, 0, len(view) + unread), 1):
            if count >= _MAX_FIELDS:
                raise TooLarge(f"a request must have fewer than {_MAX_FIELDS} tensors and parameters")
            if number == _RAW_INPUT_CONTENTS:
                raw.append(view[content:end])
                sizes.append(end - content)
            else:
                rest.append(view[start:end])
            if number == _MODEL_NAME:
                name = str(view[content:end][:256], errors="replace")
    except Malformed as error:
        raise InvalidRequest(f"the message is no ModelInferRequest: {error}") from None
    if len(data) > MAX_JSON and sum(map(len, rest)) > MAX_JSON:
        raise TooLarge(f"the request has over {size_text(MAX_JSON)} outside raw_input_contents; put tensors there")
    return Fields(name, rest, raw, sizes)


class Request:
    """A ModelInferRequest without its raw contents. Typed contents take up to eight times their size once decoded."""

    def __init__(self, data: bytes, raw_sizes: tuple[int, ...]) -> None:
        self.message, self._raw_sizes = parse("ModelInferRequest", data), raw_sizes
        # The last result, and the response to it without its contents.
        self._answered: tuple[Result, bytes] | None = None

    @cached_property
    def run(self) -> Run:
        return messages.to_run(self.asked)

    @cached_property
    def asked(self) -> messages.InferRequest:
        message, sizes = self.message, self._raw_sizes
        if sizes and len(sizes) != len(message.inputs):
            raise InvalidRequest(f"there are {len(message.inputs)} inputs, but {len(sizes)} raw_input_contents")
        inputs = [
            {
                "name": each.name,
                "datatype": each.datatype,
                # Just enough of a shape that is too long to have it refused.
                "shape": each.shape[:33],
                "parameters": _parameters(each) | {"binary_data_size": self._size(index, each)},
            }
            for index, each in enumerate(message.inputs)
        ]
        outputs = [{"name": each.name, "parameters": _parameters(each)} for each in message.outputs]
        plain = {"inputs": inputs, "outputs": outputs, "parameters": _parameters(message)}
        try:
            return msgspec.convert(plain, messages.InferRequest)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"the request is malformed: {error}") from None

    def pieces(self, raw: list[memoryview]) -> Iterable[bytes | memoryview]:
        """The bytes of the inputs, in their order."""
        if raw:
            return [content[at : at + _PIECE] for content in raw for at in range(0, len(content), _PIECE)]
        return (piece for tensor in self.message.inputs for piece in _packed(tensor))

    def response(self, result: Result, contents: list[memoryview], *, in_stream: bool) -> list[bytes | memoryview]:
        """The pieces of the message that answers. Protocol buffers allow fields to be added at the end."""
        if (size := sum(map(len, contents))) > _MAX_OUTPUTS:
            raise TooLarge(f"the outputs have {size_text(size)}, and a gRPC message holds less than 2 GiB")
        if self._answered is None or self._answered[0] != result:
            response = MESSAGES["ModelInferResponse"](outputs=list(map(messages.describe_output, result.outputs)))
            self._write_heading(response, backend=result.backend, backend_reason=result.reason)
            self._answered = result, response.SerializeToString()
        pieces: list[bytes | memoryview] = [self._answered[1]]
        for content in contents:
            pieces += field_header(_RAW_OUTPUT_CONTENTS, len(content)), content
        return [field_header(_INFER_RESPONSE, sum(map(len, pieces))), *pieces] if in_stream else pieces

    def failure_in_stream(self, error: EdgedError) -> bytes:
        reply = MESSAGES["ModelStreamInferResponse"](error_message=str(error))
        self._write_heading(reply.infer_response, code=error.code)
        return bytes(reply.SerializeToString())

    def _write_heading(self, response: Any, **parameters: str) -> None:
        request = self.message
        response.model_name, response.model_version, response.id = request.model_name, messages.VERSION, request.id
        for key, value in parameters.items():
            response.parameters[key].string_param = value

    def _size(self, index: int, tensor: Any) -> int:
        if self._raw_sizes and tensor.contents.ListFields():
            raise InvalidRequest(f"{tensor.name!r} has contents, which cannot be mixed with raw_input_contents")
        if self._raw_sizes:
            return self._raw_sizes[index]
        if not (elements := _typed(tensor)):
            return 0
        if tensor.datatype == "BYTES":
            return sum(map(len, elements)) + len(elements) * _LENGTH.size
        return len(elements) * struct.calcsize("<" + messages.FORMATS[messages.DTYPES[tensor.datatype]])


def _packed(tensor: Any) -> Iterator[bytes]:
    elements = _typed(tensor)
    for some in (elements[at : at + _ELEMENTS] for at in range(0, len(elements), _ELEMENTS)):
        if tensor.datatype == "BYTES":
            yield b"".join(_LENGTH.pack(len(each)) + each for each in some)
            continue
        try:
            yield struct.pack(f"<{len(some)}{messages.FORMATS[messages.DTYPES[tensor.datatype]]}", *some)
        except struct.error:
            raise InvalidRequest(f"{tensor.name!r} has a value that does not fit {tensor.datatype}") from None


def _typed(tensor: Any) -> Any:
    """The elements in a tensor's `contents`."""
    wanted = f"{_TYPED[tensor.datatype]}_contents" if tensor.datatype in _TYPED else "raw_input_contents"
    given = {field.name: elements for field, elements in tensor.contents.ListFields()}
    # An unknown datatype is refused later, with a list of the known ones.
    if tensor.datatype in messages.DTYPES and given.keys() - {wanted}:
        raise InvalidRequest(f"{tensor.name!r} is {tensor.datatype}, so its elements belong in {wanted}")
    return given.get(wanted, ())


def _parameters(owner: Any) -> dict[str, Any]:
    given = owner.parameters
    known = [key for key in messages.Parameters.__struct_fields__ if key in given] if given else []
    return {key: value for key in known for _, value in given[key].ListFields()}
