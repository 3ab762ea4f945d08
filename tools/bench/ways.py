"""Each way to ask for an inference. A peer's environment has only its own libraries, so each way imports its own."""

from __future__ import annotations

import atexit
import functools
import http.client
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Arrays = dict[str, np.ndarray[Any, Any]]
# Elements at the start of the first input that change from each request to the next.
STAMP = 16


class Target(NamedTuple):
    address: str
    model: str
    inputs: Arrays
    # Only for their names, types and shapes.
    outputs: Arrays


# The arrays that it reads its inputs from, and the call that is timed.
Caller = tuple[Arrays, Callable[[], Arrays]]


def agrees(got: Arrays, want: Arrays) -> bool:
    return all(
        got[name].shape == array.shape and ((got[name] == array).all() or np.allclose(got[name], array, 1e-4, 1e-4))
        for name, array in want.items()
    )


def open_session(model: str | Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])


def unpack(data: bytes, like: Arrays) -> Arrays:
    """mosec has no format for tensors, so they travel as their bytes, one after another."""
    arrays, offset = {}, 0
    for name, array in like.items():
        arrays[name] = np.ndarray(array.shape, array.dtype, data, offset)
        offset += array.nbytes
    return arrays


def _in_process(target: Target) -> Caller:
    run, names = open_session(target.address).run, list(target.outputs)
    # A bare list: naming the outputs is left to the untimed check, which keeps this baseline at its fastest.
    return target.inputs, functools.partial(run, names, target.inputs)


def _bind(target: Target) -> Caller:
    from edged import Client

    call = Client(target.address).bind(target.model, {name: array.shape for name, array in target.inputs.items()})
    for name, array in target.inputs.items():
        call.inputs[name][...] = array

    def ask() -> Arrays:
        call.run()
        return call.outputs

    return dict(call.inputs), ask


def _infer(target: Target) -> Caller:
    from edged import Client

    return target.inputs, functools.partial(Client(target.address).infer, target.model, target.inputs)


def _triton(protocol: str, shared: bool, target: Target) -> Caller:
    from tritonclient.utils import np_to_triton_dtype

    library = importlib.import_module(f"tritonclient.{protocol}")
    client = library.InferenceServerClient(target.address)
    inputs = [library.InferInput(key, list(x.shape), np_to_triton_dtype(x.dtype)) for key, x in target.inputs.items()]
    outputs = [library.InferRequestedOutput(name) for name in target.outputs]

    def ask() -> Arrays:
        for tensor, array in zip(inputs, target.inputs.values(), strict=True):
            tensor.set_data_from_numpy(array)
        result = client.infer(target.model, inputs, outputs=outputs)
        return {name: result.as_numpy(name) for name in target.outputs}

    if not shared:
        return target.inputs, ask
    sources = {each.name(): _share(client, target.model, each, target.inputs[each.name()]) for each in inputs}
    answers = {each.name(): _share(client, target.model, each, target.outputs[each.name()] * 0) for each in outputs}

    def ask_in_place() -> Arrays:
        client.infer(target.model, inputs, outputs=outputs)
        return answers

    return sources, ask_in_place


def _share(client: Any, model: str, tensor: Any, array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    region = f"edged-bench-{os.getpid()}-{model}-{tensor.name()}"
    file = Path("/dev/shm", region)
    atexit.register(file.unlink)
    file.write_bytes(array.tobytes())
    client.register_system_shared_memory(region, f"/{region}", array.nbytes)
    tensor.set_shared_memory(region, array.nbytes)
    return np.asarray(np.memmap(file, array.dtype, "r+", shape=array.shape))


def _mosec(target: Target) -> Caller:
    connection = http.client.HTTPConnection(target.address)

    def ask() -> Arrays:
        connection.request("POST", f"/{target.model}", b"".join(array.data for array in target.inputs.values()))
        response = connection.getresponse()
        body = response.read()
        if response.status != 200:
            raise ConnectionError(f"mosec answered {response.status}: {body!r}")
        return unpack(body, target.outputs)

    return target.inputs, ask


WAYS: dict[str, Callable[[Target], Caller]] = {
    "session.run": _in_process,
    "bind": _bind,
    "infer": _infer,
    "HTTP binary": functools.partial(_triton, "http", False),
    "gRPC": functools.partial(_triton, "grpc", False),
    "HTTP + shared memory": functools.partial(_triton, "http", True),
    "gRPC + shared memory": functools.partial(_triton, "grpc", True),
    "raw HTTP": _mosec,
}
