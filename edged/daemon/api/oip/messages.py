"""The protocol's JSON, and its translation to and from edged's own types."""

from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta, Raw, Struct

from edged.daemon.api.sequences import SequenceStep
from edged.errors import InvalidRequest, UnknownModel
from edged.protocol.frames import NO_DATA, Count, Result, Run, Tensor, aligned
from edged.schema.plan import TensorSpec
from edged.schema.status import ModelStatus
from edged.version import __version__

VERSION = "1"
PLATFORM = "onnx_onnxv1"
DTYPES = {"BOOL": "bool", "FP16": "float16", "FP32": "float32", "FP64": "float64"}
DTYPES |= {f"{sign}INT{bits}": f"{sign}int{bits}".lower() for sign in ("", "U") for bits in (8, 16, 32, 64)}
DTYPES["BYTES"] = "string"
_DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}
# The struct module's code for each type.
FORMATS = {"bool": "?", "float16": "e", "float32": "f", "float64": "d", "int8": "b", "int16": "h", "int32": "i"}
FORMATS |= {"int64": "q", "uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q"}
_EXTENSIONS = ["binary_tensor_data", "model_configuration", "statistics"]
SERVER = {"name": "edged", "version": __version__, "extensions": _EXTENSIONS}

# Most clients describe their tensors in the same bytes each time. So many descriptions up to this size stay decoded.
REMEMBERED, SHORT = 32, 1 << 13


class Parameters(Struct, frozen=True):
    binary_data_size: Count | None = None
    binary_data: bool | None = None
    binary_data_output: bool | None = None
    # Microseconds, as Triton's clients send it.
    timeout: Count | None = None
    classification: int | None = None
    shared_memory_region: str | None = None
    # As in Triton, an id of 0 or "" means no sequence.
    sequence_id: int | Annotated[str, Meta(max_length=128)] | None = None
    sequence_start: bool | None = None
    sequence_end: bool | None = None


# Some clients write null for each field that they leave out.
_NO_PARAMETERS, _NULL = Parameters(), Raw(b"null")


class Input(Struct):
    name: str
    shape: Annotated[tuple[Count, ...], Meta(max_length=32)]
    datatype: str
    data: Raw = NO_DATA
    parameters: Parameters | None = None


class Output(Struct):
    name: str
    parameters: Parameters | None = None


class InferRequest(Struct):
    inputs: list[Input]
    outputs: list[Output] | None = None
    id: str | None = None
    parameters: Parameters | None = None


class IndexRequest(Struct):
    ready: bool | None = None


def checked_name(name: str, version: str) -> str:
    if version not in ("", VERSION):
        raise UnknownModel(f"{name!r} has no version {version!r}; the loaded one is always {VERSION}")
    return name


def to_run(request: InferRequest) -> Run:
    """Binary inputs get their places in shared memory, in the order in which they follow the JSON."""
    outputs = request.outputs or []
    for parameters in [each.parameters for each in request.inputs] + [each.parameters for each in outputs]:
        if parameters and (parameters.classification or parameters.shared_memory_region):
            raise InvalidRequest("the classification and shared-memory extensions are not supported")
    tensors, end = [], 0
    for given in request.inputs:
        if given.datatype not in DTYPES:
            raise InvalidRequest(f"{given.name!r} has datatype {given.datatype!r}; expected one of {', '.join(DTYPES)}")
        size = (given.parameters or _NO_PARAMETERS).binary_data_size
        data = NO_DATA if given.data == _NULL else given.data
        if (size is None) == (not data):
            raise InvalidRequest(f"{given.name!r} needs either data or the parameter binary_data_size")
        offset = None if size is None else aligned(end)
        tensors.append(Tensor(given.name, DTYPES[given.datatype], given.shape, offset, size, data))
        end = end if size is None else aligned(end) + size
    timeout = (request.parameters or _NO_PARAMETERS).timeout
    return Run(tensors, [output.name for output in outputs] or None, timeout=timeout / 1e6 if timeout else None)


def sequence_step(request: InferRequest, owner: Callable[[], str]) -> SequenceStep | None:
    given = request.parameters or _NO_PARAMETERS
    if given.sequence_id:
        return SequenceStep(owner(), given.sequence_id, bool(given.sequence_start), bool(given.sequence_end))
    if given.sequence_start or given.sequence_end:
        raise InvalidRequest("sequence_start and sequence_end need a sequence_id that is neither 0 nor empty")
    return None


def json_outputs(request: InferRequest, result: Result) -> set[str]:
    """The names of the outputs that the client wants as JSON."""
    binary = (request.parameters or _NO_PARAMETERS).binary_data_output
    own = {output.name: output.parameters.binary_data for output in request.outputs or () if output.parameters}
    return {each.name for each in result.outputs if not (binary if own.get(each.name) is None else own[each.name])}


def heading(name: str, request: InferRequest, result: Result) -> dict[str, Any]:
    """The response without its outputs."""
    return {
        "model_name": name,
        "model_version": VERSION,
        **({} if request.id is None else {"id": request.id}),
        "parameters": {"backend": result.backend, "backend_reason": result.reason},
    }


def describe_output(tensor: Tensor) -> dict[str, Any]:
    if tensor.dtype not in _DATATYPES:
        raise InvalidRequest(
            f"the protocol has no type for output {tensor.name!r} ({tensor.dtype}); "
            "request other outputs, or use edged.Client"
        )
    return {"name": tensor.name, "datatype": _DATATYPES[tensor.dtype], "shape": tensor.shape}


def metadata(model: ModelStatus) -> dict[str, Any]:
    def tensors(specs: list[TensorSpec]) -> list[dict[str, Any]]:
        return [{"name": name, "datatype": datatype, "shape": sizes} for name, datatype, sizes in _described(specs)]

    io = {"inputs": tensors(model.inputs), "outputs": tensors(model.outputs)}
    return {"name": model.name, "versions": [VERSION], "platform": PLATFORM, **io}


def configuration(model: ModelStatus) -> dict[str, Any]:
    """The batch axis is part of each shape, which is what a `max_batch_size` of 0 says."""

    def tensors(specs: list[TensorSpec]) -> list[dict[str, Any]]:
        return [
            {"name": name, "data_type": "TYPE_" + datatype.replace("BYTES", "STRING"), "dims": sizes}
            for name, datatype, sizes in _described(specs)
        ]

    io = {"input": tensors(model.inputs), "output": tensors(model.outputs)}
    config = {"name": model.name, "platform": PLATFORM, "backend": model.backend or "", "max_batch_size": 0, **io}
    if model.metadata and (properties := model.metadata.custom_metadata_map):
        # Ultralytics reads its class names here, as a Python literal.
        config["parameters"] = {"metadata": {"string_value": repr(properties)}}
    return config


def statistics(model: ModelStatus) -> dict[str, Any]:
    """edged times a request as a whole, so the stages that Triton tells apart take no time."""
    traffic = model.traffic
    answered = traffic.requests - traffic.errors
    stages = ("queue", "compute_input", "compute_infer", "compute_output")
    return {
        "name": model.name,
        "version": VERSION,
        "inference_count": answered,
        "execution_count": answered,
        "inference_stats": {
            "success": {"count": answered, "ns": round(traffic.seconds * 1e9)},
            "fail": {"count": traffic.errors, "ns": 0},
            # perf_analyzer fails unless the queue's count grows.
            **{stage: {"count": answered, "ns": 0} for stage in stages},
            **{stage: {"count": 0, "ns": 0} for stage in ("cache_hit", "cache_miss")},
        },
        "batch_stats": [],
    }


def index(models: list[ModelStatus], only_ready: bool) -> list[dict[str, str]]:
    def state(model: ModelStatus) -> dict[str, str]:
        if model.ready:
            return {"state": "READY"}
        return {"state": "LOADING" if model.state == "restoring" else "UNAVAILABLE", "reason": model.backend_reason}

    return [{"name": each.name, "version": VERSION, **state(each)} for each in models if each.ready or not only_ready]


def _described(specs: list[TensorSpec]) -> list[tuple[str, str, list[int]]]:
    return [
        (
            spec.name,
            _DATATYPES[spec.dtype],
            [size if isinstance(size, int) else -1 for size in ((None,) if spec.shape is None else spec.shape)],
        )
        for spec in specs
        if spec.dtype in _DATATYPES
    ]
