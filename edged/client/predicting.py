"""The client's side of `predict`: it puts a frame into shared memory, and reads the prediction."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from edged.client.connection import ModelConnection
from edged.client.files import open_file
from edged.errors import InvalidRequest, TooLarge
from edged.protocol.arrays import Array
from edged.protocol.frames import IMAGE, Predict
from edged.schema.vision import MAX_ENCODED_BYTES
from edged.text import size_text
from edged.vision.finish import check_threshold
from edged.vision.frames import checked_frame, decode_image
from edged.vision.prediction import Prediction, from_arrays
from edged.vision.preprocessing import CHANNELS, check_format

Image = Array | bytes | bytearray | memoryview | str | os.PathLike[str]


class BoundFrame:
    """A frame in memory that is shared with the runner, for a camera to write into. For one thread at a time."""

    def __init__(self, connection: ModelConnection) -> None:
        self._connection, self._frame = connection, connection.inputs[IMAGE]

    @property
    def frame(self) -> Array:
        """Write into this array; it cannot be replaced."""
        return self._frame

    def predict(self) -> Prediction:
        return answer(self._connection)

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> BoundFrame:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def raw_frame(image: Any, format: str) -> tuple[Array, str]:
    """Returns the pixels and their format. An encoded image is decoded here, and says its own colours."""
    check_format(format)
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image)), "rgb"
    if isinstance(image, bytes | bytearray) or (isinstance(image, memoryview) and image.ndim == 1):
        return _decoded(bytes(image)), "rgb"
    if not (isinstance(image, memoryview) or hasattr(image, "__array__") or hasattr(image, "__array_interface__")):
        raise InvalidRequest(f"the image is a {type(image).__name__}; expected a uint8 array, bytes or a path")
    pixels = np.asarray(image)
    # On a stand-in of the same shape, as the check would copy pixels that are not contiguous.
    checked_frame(np.broadcast_to(np.zeros((), pixels.dtype), pixels.shape), format)
    return pixels, format


def read_image(path: Path) -> Array:
    with open_file(path) as file:
        if (size := os.fstat(file.fileno()).st_size) > MAX_ENCODED_BYTES:
            raise TooLarge(f"{path} has {size_text(size)}, and the limit is {size_text(MAX_ENCODED_BYTES)}")
        data = file.read()
    try:
        return _decoded(data)
    except (InvalidRequest, TooLarge) as error:
        raise type(error)(f"{path}: {error}") from None


def _decoded(data: bytes) -> Array:
    try:
        return decode_image(data)
    except ModuleNotFoundError as error:  # A client-only install may lack it.
        raise InvalidRequest("an encoded image needs the package pillow; install it, or pass an array") from error


def blank_frame(height: int, width: int, format: str) -> Array:
    check_format(format)
    if not all(isinstance(side, int | np.integer) and 0 < side < 1 << 24 for side in (height, width)):
        raise InvalidRequest(f"the frame is {width!r} by {height!r} pixels; expected positive whole numbers")
    if format == "nv12" and (height % 2 or width % 2):
        raise InvalidRequest(f"the frame is {width} by {height} pixels, and nv12 needs an even height and width")
    channels = (CHANNELS[format],) if CHANNELS.get(format, 1) > 1 else ()
    shape = (height * 3 // 2 if format == "nv12" else height, width, *channels)
    return raw_frame(np.broadcast_to(np.uint8(0), shape), format)[0]


def put_frame(
    connection: ModelConnection, pixels: Array, format: str, threshold: float | None, timeout: float | None
) -> None:
    check_threshold(threshold)
    predict = Predict(format, None if threshold is None else float(threshold))
    if predict != connection.predict or not connection.put_again({IMAGE: pixels}, None, timeout):
        connection.predict = predict
        connection.put({IMAGE: pixels}, None, timeout)


def answer(connection: ModelConnection) -> Prediction:
    connection.run()
    return from_arrays(connection.outputs, connection.result.backend)
