"""edged.InferenceSession, held against onnxruntime's."""

import gc
import os
import pickle
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath

import numpy as np
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper

from edged import InferenceSession
from edged.client.session import fingerprint
from edged.client.session.io_binding import IOBinding
from edged.client.session.lease import Lease
from edged.client.session.naming import label_of
from edged.errors import InvalidModel, InvalidRequest, UnknownModel, Unreachable
from tests.session.observe import FEED, X, observe, open_session, plain
from tests.support.daemon import wait_until
from tests.support.graphs import node, parse, save
from tests.support.released import ReleasedDaemon

pytestmark = pytest.mark.filterwarnings("ignore:Specified provider")


@pytest.fixture(autouse=True)
def socket_variable(daemon, monkeypatch):
    monkeypatch.setenv("EDGED_SOCKET", str(daemon.socket))


class Scaler(InferenceSession):
    def __init__(self, path, factor):
        super().__init__(path)
        self.factor = factor

    def scale(self):
        return self.factor * self.run(["y"], FEED)[0]


@pytest.mark.parametrize(("ours", "theirs"), [(InferenceSession, ort.InferenceSession), (IOBinding, ort.IOBinding)])
def test_it_has_every_public_member(ours, theirs):
    assert {name for name in dir(theirs) if name[0] != "_"} <= set(dir(ours))


@pytest.mark.parametrize("as_bytes", [False, True])
def test_it_answers_as_the_real_class_does(daemon, model_file, as_bytes, capfd):
    model = model_file.read_bytes() if as_bytes else model_file
    session = open_session(InferenceSession, model)
    assert observe(session) == observe(open_session(ort.InferenceSession, model))
    assert daemon.status(session.name)["traffic"]["requests"] > 10
    assert "edged: warning" not in capfd.readouterr().err


def test_its_errors_are_also_edgeds(model_file, tmp_path):
    with pytest.raises(InvalidRequest, match="expected float32") as raised:
        InferenceSession(model_file).run(None, {**FEED, "x": X.astype(int)})
    assert type(pickle.loads(pickle.dumps(raised.value))) is type(raised.value)
    with pytest.raises(InvalidModel, match="not an ONNX model") as raised:
        InferenceSession(b"<html></html>")
    assert isinstance(raised.value, ort.capi.onnxruntime_pybind11_state.InvalidProtobuf)
    with pytest.raises(Unreachable):
        InferenceSession(model_file, socket_path=tmp_path / "none")
    with pytest.raises(InvalidRequest, match="precision"):
        InferenceSession(model_file, precision="fp7")


def test_sequences_and_maps(tmp_path):
    model = parse("(float[N,4] x) => (seq(float) rows) { rows = SplitToSequence(x) }")
    model.graph.node.append(node("ai.onnx.ml.ZipMap", "x", "scores", classlabels_int64s=[1, 2, 3, 5]))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    scores = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    model.graph.output.append(helper.make_value_info("scores", helper.make_sequence_type_proto(scores)))
    sessions = [cls(save(model, tmp_path / "zip.onnx")) for cls in (InferenceSession, ort.InferenceSession)]
    ours, theirs = (([arg.type for arg in each.get_outputs()], each.run(None, {"x": X})) for each in sessions)
    np.testing.assert_equal(ours, theirs)


def test_an_overridden_initializer_moves_the_session_into_the_program(tmp_path, capfd):
    model = parse("(float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }", w=np.ones(2, np.float32))
    session = InferenceSession(save(model, tmp_path / "add.onnx"))
    assert [arg.name for arg in session.get_overridable_initializers()] == ["w"]
    assert session.run(None, {"x": [1, 2]})[0].tolist() == [2, 3]
    assert "edged: warning" not in capfd.readouterr().err
    assert session.run(None, {"x": [1, 2], "w": np.full(2, 5, np.float32)})[0].tolist() == [6, 7]
    assert "overrides an initializer" in capfd.readouterr().err


def test_options_are_honoured_and_make_another_model(daemon, model_file):
    session = InferenceSession(model_file, precision="fp32", shapes={"x": "1x4,2x4,8x4"}, idle_unload=600)
    options = daemon.status(session.name)["options"]
    assert (options["precision"], options["shapes"]["x"]["max"], options["idle_unload"]) == ("fp32", [8, 4], 600)
    assert session.name != InferenceSession(model_file).name


def test_a_subclass_survives_pickling_threads_and_a_fork(model_file):
    session = Scaler(model_file, 3)
    want = session.scale().tolist()
    assert pickle.loads(pickle.dumps(session)).scale().tolist() == want
    if not (child := os.fork()):
        try:
            os._exit(any(session.scale().tolist() != want for _ in range(50)))
        finally:
            os._exit(2)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: session.scale().tolist(), range(50))) == [want] * 50
    assert os.waitpid(child, 0)[1] == 0


def test_it_loads_its_model_again_unless_the_file_has_changed(daemon, model_file, tmp_path):
    session = InferenceSession(shutil.copy(model_file, tmp_path))
    want = plain(session.run(None, FEED))
    daemon.client.unload(session.name)
    assert plain(session.run(None, FEED)) == want
    daemon.client.unload(session.name)
    save(parse("(float[1] x) => (float[1] y) { y = Neg(x) }"), tmp_path / model_file.name)
    with pytest.raises(UnknownModel, match="has changed or gone"):
        session.run(None, FEED)


def test_it_works_without_onnxruntime(model_file):
    script = (
        "import sys; sys.modules['onnxruntime'] = None; import edged\n"
        "session = edged.InferenceSession(sys.argv[1])\n"
        "print(session.run(['y'], {'x': [[0] * 4], 'i': [0]})[0].shape, *session.get_providers(), "
        "session.get_modelmeta().producer_name)"
    )
    shown = subprocess.check_output([sys.executable, "-c", script, model_file], text=True)
    assert shown == "(1, 4) CPUExecutionProvider tests\n"


def test_it_works_with_the_released_daemon(model_file, tmp_path):
    with ReleasedDaemon(tmp_path, {"providers": "[cpu]"}) as old:
        session = InferenceSession(model_file, socket_path=old.socket)
        assert session.get_modelmeta().producer_name == "tests"
        assert plain(session.run(None, FEED)) == plain(ort.InferenceSession(model_file).run(None, FEED))


def test_a_file_is_hashed_again_only_once_it_has_changed(tmp_path):
    (file := tmp_path / "m.onnx").write_bytes(b"one")
    true = fingerprint.hash_content(file)
    marked = fingerprint.ContentHash("from the cache", true.stamps)
    fingerprint.remember(marked, file.stat().st_ctime_ns)
    assert fingerprint.hash_content(file) == true
    fingerprint.remember(marked, time.time_ns() + 10**10)
    assert fingerprint.hash_content(file) == marked
    file.write_bytes(b"other")
    assert fingerprint.hash_content(file).digest not in (true.digest, marked.digest)


@pytest.mark.parametrize(
    ("path", "label"),
    [
        ("/srv/yolov8n.onnx", "yolov8n"),
        ("/v/lib/python3.11/site-packages/magika/models/standard_v3_3/model.onnx", "magika-standard_v3_3"),
        ("/usr/lib/python3/dist-packages/vad/data/model.onnx", "vad"),
        (f"/c/models--Xenova--all-MiniLM-L6-v2/snapshots/{'a1' * 20}/onnx/model.onnx", "all-MiniLM-L6-v2"),
        (f"/c/models--a--whisper-tiny/snapshots/{'a1' * 20}/encoder_model.onnx", "whisper-tiny-encoder_model"),
        ("/srv/faces/1/model_fp16.onnx", "faces-model_fp16"),
        ("/tmp/tmpx_8k2m9q/tmp3k2j5h6g.onnx", "caller"),
        ("/srv/two\nlines/model.onnx", "two_lines"),
        (None, "caller"),
    ],
)
def test_names(path, label):
    assert label_of(path and PurePath(path), "caller") == label


def test_a_lease_is_held_taken_again_and_released(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as server, ThreadPoolExecutor(1) as pool:
        server.bind("socket")
        server.listen()
        server.settimeout(60)

        def answer(status):
            connection = server.accept()[0]
            assert connection.recv(4096).startswith(b"GET /v1/models/a%20b/lease ")
            connection.sendall(b"HTTP/1.1 %d Reason\r\n\r\n" % status)
            return connection

        def connect(lease, status):
            answered = pool.submit(answer, status)
            wait_until(lambda: lease.keep() or answered.done())
            return answered.result()

        lease = Lease(PurePath("socket"), "a b")
        connect(lease, 200).close()
        with connect(lease, 200) as held:
            with pytest.raises(BlockingIOError):
                held.recv(1, socket.MSG_DONTWAIT)
            del lease
            gc.collect()
            assert held.recv(1) == b""
        with connect(refused := Lease(PurePath("socket"), "a b"), 404) as connection:
            assert connection.recv(1) == b""
            refused.keep()
