"""Release 0.1 itself writes a state directory and a bundle for today's daemon, and its clients drive that daemon."""

import hashlib
import json
import os
import shutil
import subprocess

import numpy as np
import onnx
import pytest

from tests.support.daemon import TIMEOUT, Daemon, wait_until
from tests.support.graphs import parse, run, save
from tests.support.released import ReleasedDaemon, released_python
from tests.support.workload import IMAGE, X, factor_of, mixed, scaler

UNCHECKED_OPTIONS = {"max_batch": -3, "idle_unload": -5}

LOAD_UNCHECKED = f"""
import sys, edged
edged.Client().load(sys.argv[1], "unchecked", wait=True, **{UNCHECKED_OPTIONS})
"""

# Generated images all reach the same brightness, so release 0.1 took these rows to be independent.
BY_BRIGHTEST = "(float[N,3,224,224] x) => (float[N,3,224,224] y) { top = ReduceMax<keepdims=0>(x)  y = Div(x, top) }"

# Today, a load gives these a plan for each branch, and a profile that follows the cache.
FLAGGED = """(float[4,4] x, bool flag) => (float[4,4] y) { y = If<
    then_branch=yes () => (float[4,4] one) { a = MatMul(x, x)  one = MatMul(a, x) },
    else_branch=no () => (float[4,4] other) { other = Neg(x) }>(flag) }"""
CACHED = """(float[1,1,4] x, float[1,past_length,4] past) => (float[1,length,4] present) {
    present = Concat<axis=1>(past, x) }"""

CLIENTS = """
import asyncio, sys
import numpy as np
import edged
from edged.errors import UnknownModel
from edged.version import __version__

assert __version__ == "0.1.0"
path, x = sys.argv[1], np.arange(8, dtype=np.float32).reshape(2, 4)

with edged.Client() as client:
    assert client.load(path, "five", wait=True, shapes={"x": "1x4,2x4,4x4"}, max_batch=4)["ready"]
    assert client.status("five")["options"]["max_batch"] == 4
    assert "five" in [model["name"] for model in client.models()]
    outputs = client.infer("five", {"x": x})
    assert (outputs["y"] == 5 * x).all() and outputs.backend == "cpu" and outputs.backend_reason
    with client.bind("five", {"x": x.shape}) as call:
        for value in (1, 2):
            call.inputs["x"][...] = value
            call.run()
            assert (call.outputs["y"] == 5 * value).all()
    client.unload("five")
    try:
        client.infer("five", {"x": x})
    except UnknownModel:
        pass
    else:
        sys.exit("an unloaded model answered")

async def main():
    async with edged.AsyncClient() as client:
        assert (await client.load(path, "async"))["ready"]
        assert ((await client.infer("async", {"x": x}))["y"] == 5 * x).all()
        async with await client.bind("async", {"x": x.shape}) as call:
            call.inputs["x"][...] = x
            await call.run()
            assert (call.outputs["y"] == 5 * x).all()
        await client.unload("async")

asyncio.run(main())

session = edged.InferenceSession(path)
assert [(each.name, each.type) for each in session.get_inputs()] == [("x", "tensor(float)")]
assert (session.run(None, {"x": x})[0] == 5 * x).all()
edged.Client().unload(session.name)
"""


def run_released(daemon, code, *arguments):
    command = [*released_python(code), *map(str, arguments)]
    env = os.environ | {"EDGED_SOCKET": str(daemon.socket)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr
    return done.stdout


def released_edgectl(daemon, *arguments):
    return run_released(daemon, "from edged.cli.main import main; main()", *arguments)


def all_built(daemon):
    return {model["name"]: daemon.built(model["name"]) for model in daemon.client.models()}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A directory with what release 0.1 stored, and the last status that it gave for each model."""
    directory, originals = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("originals")
    model, sample = originals / "external.onnx", originals / "sample.npz"
    onnx.save(onnx.load(mixed(directory)), model, save_as_external_data=True, location="w.bin", size_threshold=0)
    np.savez(sample, x=IMAGE)
    old = ReleasedDaemon(directory / "daemon")
    old.config.write_text(json.dumps({"models": {"declared": {"path": str(scaler(directory, 2))}}}))
    with old:
        assert old.client.server()["version"] == "0.1.0"
        options = ["--shape=x=1x3x16x16", "--precision=fp32", "--idle-unload=10m", f"--sample={sample}"]
        released_edgectl(old, "load", model, "--wait", *options)
        run_released(old, LOAD_UNCHECKED, scaler(originals, 3))
        released_edgectl(old, "cache", "export", "external", "--output", directory / "external.edged")
        released_edgectl(old, "load", save(parse(BY_BRIGHTEST), originals / "brightest.onnx"), "--max-batch=2")
        for name, text in (("flagged", FLAGGED), ("cached", CACHED)):
            old.client.load(save(parse(text), directory / f"{name}.onnx"))
        wait_until(lambda: len(old.client.models()) == 6, "the declared model")
        statuses = all_built(old)
    shutil.rmtree(originals)
    assert statuses["external"]["build"]["built"] == 2
    return directory, statuses


@pytest.fixture(scope="module")
def upgraded(written):
    """Today's daemon on that state directory, and each model's status after its start."""
    with Daemon(written[0] / "daemon") as daemon:
        assert daemon.client.server()["version"] != "0.1.0"
        yield daemon, all_built(daemon)
        assert "Traceback" not in daemon.log, daemon.log


def assert_restored(status, before):
    for key in ("ready", "options", "inputs", "outputs", "profile", "profile_source", "verified"):
        assert status[key] == before[key], key
    build, engines = status["build"], before["build"]["built"] + before["build"]["cached"]
    assert (build["state"], build["built"], build["cached"]) == ("done", 0, engines), build


def assert_answers_as_the_original(daemon, directory):
    expected = run(directory / "mixed.onnx", x=IMAGE)["y"]
    np.testing.assert_allclose(daemon.client.infer("external", {"x": IMAGE})["y"], expected, rtol=1e-4, atol=1e-4)


def test_its_state_directory_opens_whole_and_nothing_is_built_again(written, upgraded):
    (directory, before), (daemon, after) = written, upgraded
    assert after.keys() == {"external", "declared", "unchecked", "brightest", "flagged", "cached"}
    assert before["flagged"]["build"]["built"] == before["cached"]["build"]["built"] == 1
    assert not before["brightest"]["warnings"] and before["brightest"]["build"]["built"] == 1
    assert "not batched: rows may affect each other" in after["brightest"]["warnings"][0]
    assert UNCHECKED_OPTIONS.items() <= after["unchecked"]["options"].items()
    assert (factor_of(daemon.client, "declared"), factor_of(daemon.client, "unchecked")) == (2, 3)
    assert_answers_as_the_original(daemon, directory)
    for name, status in after.items():
        assert_restored(status, before[name])


def test_a_model_that_it_stored_has_a_history_and_is_rolled_back_to_with_no_build(written, upgraded, tmp_path):
    daemon, _ = upgraded
    [old] = daemon.client.history("unchecked")
    assert old["sha256"] == hashlib.sha256(scaler(tmp_path, 3).read_bytes()).hexdigest()
    assert old["file_name"] is None and old["loaded_at"] > 0
    daemon.client.load(scaler(tmp_path, 4), "unchecked")
    assert daemon.client.history("unchecked")[1] == old
    daemon.must("cache", "prune")
    assert_restored(daemon.client.rollback("unchecked"), written[1]["unchecked"])
    assert factor_of(daemon.client, "unchecked") == 3


def test_its_one_plan_for_two_branches_outlasts_a_load_of_the_same_file_but_not_a_rebuild(written, upgraded):
    (directory, before), (daemon, _) = written, upgraded
    assert_restored(daemon.client.load(directory / "flagged.onnx", wait=True), before["flagged"])
    assert json.loads(daemon.must("rebuild", "flagged", "--wait", "--json"))["plan"]["flag"] == "flag"


def test_its_bundle_imports_and_nothing_is_built_again(written, daemon):
    directory, before = written
    daemon.must("cache", "import", directory / "external.edged", "--wait")
    assert_answers_as_the_original(daemon, directory)
    assert_restored(daemon.status("external"), before["external"])


def test_its_python_clients_drive_the_daemon(upgraded, tmp_path):
    run_released(upgraded[0], CLIENTS, scaler(tmp_path, 5))


def test_its_edgectl_drives_the_daemon(upgraded, tmp_path):
    daemon, _ = upgraded

    def ctl(*arguments):
        return released_edgectl(daemon, *arguments)

    ctl("load", scaler(tmp_path, 7), "--name=seven", "--wait")
    assert {"external", "declared", "unchecked", "seven"} <= set(ctl("ps").split())
    assert "2 TensorRT engines" in ctl("status", "external")
    np.save(tmp_path / "x.npy", X)
    ctl("infer", "seven", "--input", tmp_path / "x.npy", "--output", tmp_path / "y.npz")
    np.testing.assert_allclose(np.load(tmp_path / "y.npz")["y"], 7 * X)
    assert json.loads(ctl("rebuild", "seven", "--wait", "--json"))["build"]["built"] == 1
    assert "seven" in ctl("cache", "ls")
    ctl("cache", "verify")
    ctl("cache", "export", "seven", "--output", tmp_path / "seven.edged")
    ctl("unload", "seven")
    ctl("cache", "prune")
    assert "seven" not in ctl("cache", "ls")
    ctl("cache", "import", tmp_path / "seven.edged", "--wait")
    assert factor_of(daemon.client, "seven") == 7
