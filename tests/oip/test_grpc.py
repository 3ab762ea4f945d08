"""The Open Inference Protocol over gRPC: by NVIDIA's client, and by a bare HTTP/2 client that sends wrong messages."""

import contextlib
import gzip
import json
import os
import queue
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import h2.connection
import h2.events
import h2.settings
import numpy as np
import onnx
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2 as pb
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from edged.config.values import grpc_endpoint
from edged.daemon.api.grpc.schema import MESSAGES
from tests.support.daemon import TIMEOUT, Daemon, free_port, wait_until
from tests.support.graphs import parse, seeded
from tests.support.serving import NUMERIC, assert_same, extremes, load, mirror, relu, serving

TYPES = [*NUMERIC, "string"]
X = seeded(2, 4)
SERVICE = "/inference.GRPCInferenceService/"
LIMIT = 34 << 20


def configure(daemon, listen=None, **others):
    daemon.config.write_text(json.dumps({"grpc": {"listen": listen or daemon.address}, **others}))
    return daemon.http("POST", "/v1/server/reload")


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    named = relu()
    onnx.helper.set_model_props(named, {"names": "{0: 'café'}"})
    with serving(tmp_path_factory, {"limits.request": LIMIT}, relu=named, mirror=mirror(TYPES)) as daemon:
        adder = "(float[1] x, float[1] total) => (float[1] y, float[1] new_total)"
        load(daemon, "sum", parse(adder + "{ new_total = Add(total, x) y = Neg(new_total) }"))
        daemon.address = f"127.0.0.1:{free_port()}"
        assert configure(daemon)[0] == 200
        yield daemon


@pytest.fixture
def client(daemon):
    with triton.InferenceServerClient(daemon.address) as client:
        yield client


def tensor(name, array):
    return triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)


def call(daemon, message, method="ModelInfer", **options):
    data = message if isinstance(message, bytes) else message.SerializeToString()
    with grpc.insecure_channel(daemon.address) as channel:
        return channel.unary_unary(SERVICE + method)(data, timeout=TIMEOUT, **options)


def refusal(*arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **options)
    error = caught.value
    return f"{error.code().name} {dict(error.trailing_metadata()).get('edged-code')}: {error.details()}"


def request(x=None, raw=(bytes(32),), **fields):
    inputs = [{"name": "x", "datatype": "FP32", "shape": [2, 4], **(x or {})}]
    return pb.ModelInferRequest(**{"model_name": "relu", "inputs": inputs, "raw_input_contents": raw, **fields})


def assert_mirrored(result, arrays):
    for dtype, array in arrays.items():
        got = result.as_numpy(f"{dtype}.out")
        if dtype == "string":
            assert [each.decode() for each in got.flat] == list(array.flat)
        else:
            assert_same(got, array)


def test_every_declared_field_is_as_in_tritons_own_descriptors():
    compared = set()

    def compare(ours, theirs):
        compared.add(ours.name)
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            facts = [(f.number, f.type, f.is_repeated, f.containing_oneof is None) for f in (field, other)]
            assert facts[0] == facts[1], field.full_name
            if field.message_type:
                compare(field.message_type, other.message_type)
            for value in field.enum_type.values if field.enum_type else ():
                assert other.enum_type.values_by_name[value.name].number == value.number

    for name, message in MESSAGES.items():
        if name.endswith(("Request", "Response")):
            compare(message.DESCRIPTOR, getattr(pb, name).DESCRIPTOR)
    assert compared >= set(MESSAGES)


@pytest.mark.parametrize("rows", [2, 0])
def test_tritonclient_carries_every_type(client, rows):
    arrays = {dtype: extremes(dtype)[:rows] for dtype in TYPES}
    outputs = [triton.InferRequestedOutput(f"{dtype}.out") for dtype in TYPES[::-1]]
    assert_mirrored(client.infer("mirror", [tensor(*each) for each in arrays.items()], outputs=outputs), arrays)


def test_typed_contents_carry_every_type_that_has_them(daemon):
    arrays = {dtype: np.tile(extremes(dtype), (2100, 1)) for dtype in TYPES if dtype != "float16"}
    fields = {"float32": "fp32", "float64": "fp64", "string": "bytes", "int64": "int64", "uint64": "uint64"}
    asked = pb.ModelInferRequest(model_name="mirror", inputs=[{"name": "float16", "datatype": "FP16", "shape": [0, 2]}])
    for dtype, array in arrays.items():
        values = [each.encode() for each in array.flat] if dtype == "string" else array.ravel().tolist()
        contents = {fields.get(dtype, dtype.rstrip("12368")) + "_contents": values}
        asked.inputs.add(name=dtype, datatype=np_to_triton_dtype(array.dtype), shape=array.shape, contents=contents)
    assert_mirrored(triton.InferResult(pb.ModelInferResponse.FromString(call(daemon, asked))), arrays)


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_tritonclient_sends_large_and_changing_tensors(client, compression):
    for rows in (1, 70_000 if compression else 400_000, 3):
        x = seeded(rows, 4).round()
        result = client.infer("relu", [tensor("x", x)], "1", request_id="r", compression_algorithm=compression)
        assert_same(result.as_numpy("minus"), -x)
        assert (result.get_response().id, result.get_response().parameters["backend"].string_param) == ("r", "cpu")


def test_health_metadata_configuration_statistics_and_index_are_those_of_http(daemon, client):
    def http(route, body=None):
        return json.loads(daemon.http("GET" if body is None else "POST", route, body)[1])

    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("relu") and not client.is_model_ready("relu", "2") and not client.is_model_ready("no")
    assert client.get_server_metadata() == pb.ServerMetadataResponse(**http("/v2"))
    for name in ("relu", "mirror"):
        assert client.get_model_metadata(name) == pb.ModelMetadataResponse(**http(f"/v2/models/{name}"))
        assert client.get_model_config(name) == pb.ModelConfigResponse(config=http(f"/v2/models/{name}/config"))
    assert "café" in client.get_model_config("relu").config.parameters["metadata"].string_value
    client.infer("relu", [tensor("x", X)])
    stages = client.get_inference_statistics("relu").model_stats[0].inference_stats
    assert stages.queue.count == stages.success.count > 0, "perf_analyzer finds a model by its queue's count"
    assert client.get_inference_statistics() == pb.ModelStatisticsResponse(**http("/v2/models/stats"))
    index = [{"name": name, "version": "1", "state": "READY"} for name in ("mirror", "relu", "sum")]
    assert http("/v2/repository/index", "") == client.get_model_repository_index(as_json=True)["models"] == index
    assert http("/v2/repository/index", '{"ready": 3}')["code"] == "invalid_request"
    with pytest.raises(InferenceServerException, match="UNIMPLEMENTED"):
        client.unload_model("relu")

    configure(daemon, models={"absent": {"path": str(daemon.folder / "absent.onnx")}})
    try:
        absent = client.get_model_repository_index().models[0]
        assert (absent.name, absent.state) == ("absent", "UNAVAILABLE") and "absent.onnx" in absent.reason
        assert not client.is_server_ready()
        assert http("/v2/repository/index", '{"ready": true}') == index
        ready = call(daemon, pb.RepositoryIndexRequest(ready=True), "RepositoryIndex")
        assert pb.RepositoryIndexResponse.FromString(ready) == pb.RepositoryIndexResponse(models=index)
    finally:
        configure(daemon)


def test_a_stream_keeps_sequences_apart_and_outlasts_a_failed_request(client):
    answers = queue.Queue()
    client.start_stream(lambda result, error: answers.put(error or result))
    steps = [(7, "start", 1), ("b", "start", 10), (7, "", 2), (9, "", 0), ("b", "end", 20), ("b", "", 0), (7, "", 3)]
    for number, (key, mark, x) in enumerate(steps):
        control = {"sequence_id": key, "sequence_start": mark == "start", "sequence_end": mark == "end"}
        client.async_stream_infer("sum", [tensor("x", np.float32([x]))], request_id=str(number), **control)
    for number, want in enumerate([1, 10, 3, None, 30, None, 6]):
        answer = answers.get(timeout=TIMEOUT)
        if want is None:
            assert "has no sequence" in answer.message()
        else:
            assert (answer.get_response().id, answer.as_numpy("y").item()) == (str(number), -want)
    client.stop_stream()
    assert answers.empty()
    assert client.infer("sum", [tensor("x", np.float32([4]))], sequence_id=7).as_numpy("y").item() == -10


INVALID = "INVALID_ARGUMENT invalid_request"
WRONG = [
    (request(model_name="no"), "NOT_FOUND unknown_model", "'no'"),
    (request(model_name="日" * 9000), "NOT_FOUND unknown_model", "日"),
    (request(model_version="2"), "NOT_FOUND unknown_model", "no version '2'"),
    (request(raw=[bytes(31)]), INVALID, "'x'"),
    (request(raw=[]), INVALID, "'x'"),
    (request(raw=[b"", b""]), INVALID, "2 raw_input_contents"),
    (request({"shape": [-1, 4]}), INVALID, "shape"),
    (request({"shape": [1] * 40}), INVALID, "shape"),
    (request({"datatype": "BF16", "contents": {"int_contents": [1]}}, raw=[]), INVALID, "'BF16'"),
    (request({"contents": {"fp32_contents": [1] * 8}}), INVALID, "cannot be mixed"),
    (request({"contents": {"int_contents": [1] * 8}}, raw=[]), INVALID, "belong in fp32_contents"),
    (request({"datatype": "INT8", "contents": {"int_contents": [200] * 8}}, raw=[]), INVALID, "does not fit INT8"),
    (request({"parameters": {"shared_memory_region": {"string_param": "r"}}}), INVALID, "shared-memory"),
    (request(outputs=[{"name": "z"}]), INVALID, "'z'"),
    (request(parameters={"timeout": {"string_param": "1"}}), INVALID, "timeout"),
    (request(parameters={"sequence_id": {"uint64_param": 5}}), "FAILED_PRECONDITION sequence_lost", "sequence 5"),
    (request(raw=[b""] * 20_000), "RESOURCE_EXHAUSTED too_large", "fewer than"),
    (request().SerializeToString()[:-1], INVALID, "no ModelInferRequest"),
    (b"\xff" * 20, INVALID, "no ModelInferRequest"),
    (b"\x0a\x01\xff", INVALID, "no ModelInferRequest"),
]


@pytest.mark.parametrize(("message", "kind", "cause"), WRONG, ids=range(len(WRONG)))
def test_a_wrong_request_gets_its_status_code_and_cause(daemon, message, kind, cause):
    said = refusal(daemon, message)
    assert said.startswith(kind) and cause in said, said


def test_size_is_limited_after_decompression_and_outside_raw_contents(daemon):
    said = refusal(daemon, request(raw=[bytes(LIMIT)]), compression=grpc.Compression.Gzip)
    assert "too_large: once decompressed" in said
    said = refusal(daemon, request({"contents": {"bytes_contents": [bytes(33 << 20)]}}, raw=[]))
    assert "too_large" in said and "outside raw_input_contents" in said


class Bare:
    """An HTTP/2 connection that sends whatever it is given."""

    def __init__(self, daemon):
        self.sock = socket.create_connection(tuple(grpc_endpoint(daemon.address)), TIMEOUT)
        self.h2 = h2.connection.H2Connection()
        self.h2.initiate_connection()

    def send(self, data, end=False, cancel=False):
        stream = self.h2.get_next_available_stream_id()
        headers = {":method": "POST", ":scheme": "http", ":authority": "localhost", ":path": SERVICE + "ModelInfer"}
        self.h2.send_headers(stream, [*headers.items(), ("content-type", "application/grpc"), ("te", "trailers")])
        self.h2.send_data(stream, b"")  # HTTP/2 allows an empty frame anywhere.
        self.h2.send_data(stream, data, end_stream=end)
        if cancel:
            self.h2.reset_stream(stream)
        self.sock.sendall(self.h2.data_to_send())

    def send_message(self, body, is_compressed=False):
        stream = self.h2.get_next_available_stream_id()
        self.send(struct.pack(">?I", is_compressed, len(body)))
        while self.h2.local_flow_control_window(stream) < len(body):
            self.h2.receive_data(self.sock.recv(1 << 16))
        for at in range(0, len(body), 1 << 14):
            self.h2.send_data(stream, body[at : at + (1 << 14)])
        self.h2.end_stream(stream)
        self.sock.sendall(self.h2.data_to_send())

    def code(self):
        while data := self.sock.recv(1 << 16):
            for event in self.h2.receive_data(data):
                if isinstance(event, h2.events.ResponseReceived):
                    return dict(event.headers).get(b"edged-code", b"").decode()
        return None

    def close(self):
        self.sock.close()


@pytest.mark.parametrize(
    ("data", "end", "code"),
    [
        (struct.pack(">?I", False, LIMIT + 1), False, "too_large"),
        (struct.pack(">?I", False, 9) + b"short", True, "invalid_request"),
        (struct.pack(">?I", True, 5) + b"plain", True, "invalid_request"),
        (b"", True, "invalid_request"),
    ],
)
def test_a_message_is_refused_by_its_prefix_or_for_ending_early(daemon, data, end, code):
    with contextlib.closing(Bare(daemon)) as bare:
        bare.send(data, end)
        assert bare.code() == code


def test_clients_that_stall_are_limited_and_lock_nobody_out(daemon):
    begun = struct.pack(">?I", False, 9)
    with contextlib.ExitStack() as held:
        held.callback(configure, daemon)
        configure(daemon, limits={"connections": 2})
        stalled = held.enter_context(contextlib.closing(Bare(daemon)))
        for _ in range(3):
            stalled.send(begun)
        assert stalled.code() == "busy"
        assert pb.ServerLiveResponse.FromString(call(daemon, b"", "ServerLive")).live
        idle = [held.enter_context(contextlib.closing(Bare(daemon))) for _ in range(3)]
        assert idle[0].code() is None

        configure(daemon, runtime={"request_timeout": "200ms"})
        idle[-1].send(begun)
        assert idle[-1].code() == "deadline_exceeded"
        # The answer is larger than the window, which this client never opens.
        body = request({"shape": [1000, 4]}, [bytes(16000)], outputs=[{"name": "y"}]).SerializeToString()
        deaf = held.enter_context(contextlib.closing(Bare(daemon)))
        deaf.h2.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: 100})
        deaf.send(struct.pack(">?I", False, len(body)) + body, True)
        wait_until(lambda: not deaf.sock.recv(1 << 16), "the connection to be closed")


def test_cancelled_calls_leave_their_connection_usable(daemon):
    with contextlib.closing(Bare(daemon)) as bare:
        # Together they exceed the connection's window.
        for _ in range(90):
            while bare.h2.outbound_flow_control_window < 200_000 or bare.h2.max_outbound_frame_size < 200_000:
                bare.h2.receive_data(bare.sock.recv(1 << 16))
            bare.send(struct.pack(">?I", False, 1 << 20) + bytes(199_000), cancel=True)
        body = request().SerializeToString()
        bare.send(struct.pack(">?I", False, len(body)) + body, True)
        assert bare.code() == ""


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
def test_a_query_has_a_small_limit(daemon, compression):
    said = refusal(daemon, pb.ModelReadyRequest(name="n" * (2 << 20)), "ModelReady", compression=compression)
    assert "too_large: a request other than for inference" in said


def test_outputs_that_are_all_empty_still_have_raw_contents(daemon):
    load(daemon, "fresh", relu())
    try:
        answer = pb.ModelInferResponse.FromString(call(daemon, request({"shape": [0, 4]}, [b""], model_name="fresh")))
        assert list(answer.raw_output_contents) == [b""] * len(answer.outputs) != []
    finally:
        daemon.client.unload("fresh")


@pytest.mark.parametrize("kind", ["typed contents", "compressed requests"])
def test_only_four_requests_that_swell_in_memory_are_in_progress(daemon, kind):
    rows, is_compressed = 70_000, kind == "compressed requests"
    contents = {} if is_compressed else {"contents": {"fp32_contents": [0] * rows * 4}}
    asked = request({"shape": [rows, 4], **contents}, [bytes(rows * 16)] * is_compressed)
    body = gzip.compress(asked.SerializeToString()) if is_compressed else asked.SerializeToString()
    options = {"compression": grpc.Compression.Gzip} if is_compressed else {}
    with contextlib.ExitStack() as held:
        held.callback(configure, daemon)
        # Each gets the start of its answer, and keeps its turn because it never opens its window.
        holders = [held.enter_context(contextlib.closing(Bare(daemon))) for _ in range(4)]
        for bare in holders:
            bare.send_message(body, is_compressed)
            assert bare.code() == ""
        configure(daemon, runtime={"request_timeout": "500ms"})
        said = refusal(daemon, asked, **options)
        assert said.startswith("RESOURCE_EXHAUSTED busy") and kind in said
        configure(daemon)
        assert call(daemon, request(), **options)
        holders[0].close()
        assert call(daemon, asked, **options)


def test_a_client_that_reads_no_answers_to_its_pings_is_not_read_either(daemon):
    path = daemon.socket.with_name("pings.sock")
    with contextlib.ExitStack() as held:
        held.callback(configure, daemon)
        configure(daemon, f"unix:{path}")
        sock, connection = held.enter_context(socket.socket(socket.AF_UNIX)), h2.connection.H2Connection()
        sock.connect(str(path))
        connection.initiate_connection()
        sock.sendall(connection.data_to_send())
        connection.ping(bytes(8))
        pings = connection.data_to_send() * 1000
        sock.settimeout(1.5)
        with pytest.raises(TimeoutError):
            for _ in range(150):
                sock.sendall(pings)


def test_a_listener_that_stops_finishes_its_requests_and_takes_no_more(daemon):
    def is_closed():
        with socket.socket() as probe:
            return probe.connect_ex(tuple(grpc_endpoint(daemon.address))) != 0

    body = request().SerializeToString()
    with contextlib.ExitStack() as held:
        held.callback(configure, daemon)
        bare = held.enter_context(contextlib.closing(Bare(daemon)))
        bare.send(struct.pack(">?I", False, len(body)))
        bare.send_message(body)
        assert bare.code() == ""
        held.enter_context(ThreadPoolExecutor()).submit(configure, daemon, "off")
        wait_until(is_closed, "the listener to stop accepting")
        bare.send_message(body)
        assert bare.code() == "unreachable"
        bare.h2.send_data(1, body, end_stream=True)
        bare.sock.sendall(bare.h2.data_to_send())
        assert bare.code() == ""


def test_a_reload_moves_the_listener_or_leaves_it_where_it_was(daemon, client):
    path = daemon.socket.with_name("grpc.sock")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert b"grpc.listen: cannot listen on" in configure(daemon, address)[1]
        assert client.is_server_live()
        assert b"http.listen: cannot listen on" in configure(daemon, f"unix:{path}", http={"listen": address})[1]
    assert call(daemon, request()) and not path.exists()
    configure(daemon, f"unix:{path}")
    try:
        assert path.stat().st_mode & 0o777 == 0o660
        with triton.InferenceServerClient(f"unix:{path}") as local:
            local.infer("sum", [tensor("x", np.float32([2]))], sequence_id=1, sequence_start=True)
        step = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [3]}]}
        answer = daemon.http("POST", "/v2/models/sum/infer", json.dumps(step | {"parameters": {"sequence_id": 1}}))
        assert json.loads(answer[1])["outputs"][0]["data"] == [-5]
        configure(daemon, "off")
        assert not path.exists()
    finally:
        configure(daemon)


@pytest.mark.parametrize("text", ["unix:grpc.sock", "unix:80", "8001", "grpc://localhost:8001"])
def test_a_wrong_address_is_refused(text):
    with pytest.raises(ValueError, match="HOST:PORT, or unix:"):
        grpc_endpoint(text)


def test_without_hpack_the_error_names_the_extra(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['hpack'] = None")
    env = {"PYTHONPATH": f"{tmp_path}:{Path(__file__).parents[2]}"}
    with contextlib.closing(Daemon(tmp_path, {"grpc.listen": "127.0.0.1:0"})) as daemon:
        done = subprocess.run(daemon.command, env=env, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == os.EX_CONFIG and "edged[grpc]" in done.stderr


def test_the_supervisor_imports_hpack_only_when_it_is_on_and_numpy_never():
    program = """import sys, edged.daemon.server
assert not {"hpack", "aiohttp", "google.protobuf"} & set(sys.modules)
import edged.daemon.api.grpc.listener
assert "numpy" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=TIMEOUT)
