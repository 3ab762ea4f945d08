"""What docs/install.md says of a client-only install, in a fresh virtual environment."""

import os
import re
import subprocess
import sys

import pytest
from PIL import Image

from tests.docs.reader import GUIDES
from tests.support.checkout import output
from tests.support.daemon import TIMEOUT
from tests.support.detectors import colour_detector, scene
from tests.support.stateful import accumulator

pytestmark = pytest.mark.external

PROGRAM = """
import asyncio, os, sys
from importlib.metadata import distributions
import numpy as np
import edged

assert {each.name for each in distributions()} == {"edged", "msgspec", "numpy"}
x = np.ones((1, 4), np.float32)
inputs = {"x": x, "gain": np.array(2, np.float32), "at": np.array([0]), "total": x}
frame = np.full((64, 64, 3), 114, np.uint8)
frame[8:16, 8:16] = 255, 0, 0

client = edged.Client()
client.load("accumulator1.onnx", "sum")
client.load("colours.onnx", labels="labels.txt", samples="scene.png")
assert client.infer("sum", inputs)["y"] == 4
with client.bind("sum", {"x": (1, 4), "total": (1, 4)}) as call:
    for name, value in inputs.items():
        call.inputs[name][...] = value
    call.run()
    assert call.outputs["y"] == 4
with client.sequence("sum") as sequence:
    assert [sequence.step(each)["y"].item() for each in (inputs, {"x": x})] == [4, 6]
assert client.predict("colours", frame).labels == ["rot"]
with client.bind_frame("colours", 64, 64) as bound:
    bound.frame[...] = frame
    assert bound.predict().boxes.tolist() == [[8, 8, 16, 16]]

async def main():
    async with edged.AsyncClient() as client:
        return (await client.infer("sum", inputs))["y"]

assert asyncio.run(main()) == 4
session = edged.InferenceSession("accumulator1.onnx")
assert [each.name for each in session.get_inputs()] == list(inputs)
assert session.run(["y"], inputs) == [4]
for attempt in (lambda: client.predict("colours", "scene.png"), lambda: session.set_ep_dynamic_options({})):
    try:
        attempt()
    except edged.EdgedError as error:
        print(error)
"""

# It leaves root only after its imports, since this Python may lie in root's home.
AS_NOBODY = """
import os, sys
from edged import Client, EdgedError
import encodings.idna

client = Client()
os.setgroups([int(group) for group in sys.argv[1:]]), os.setgid(65534), os.setuid(65534)
try:
    print(client.bind("colours").run() or "answered")
except EdgedError as error:
    print(error.code)
"""


def test_a_client_only_install(wheel, start_daemon, tmp_path):
    daemon, venv = start_daemon({"providers": "cpu"}), tmp_path / "venv"
    accumulator(tmp_path)
    colour_detector(tmp_path / "colours.onnx")
    Image.fromarray(scene()[0]).save(tmp_path / "scene.png")
    (tmp_path / "labels.txt").write_text("rot\ngrün\nblau\n", encoding="utf-8")

    def install(*words):
        output(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", *words, env=installing)

    def run(command, *words):
        variables = {"EDGED_SOCKET": str(daemon.socket), "HOME": str(tmp_path)}
        options = {"cwd": tmp_path, "env": variables, "capture_output": True, "text": True, "timeout": TIMEOUT}
        done = subprocess.run([venv / "bin" / command, *words], **options)
        assert "Traceback" not in done.stderr, done.stderr
        return done.returncode, done.stdout + done.stderr

    def needs(*words):
        status, said = run(*words)
        assert status == 1, said
        return re.findall(r"needs the package ([\w-]+)", said)

    installing = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    output(sys.executable, "-m", "venv", "--without-pip", venv)
    words = re.search("^RUN pip install (.*)", (GUIDES / "container.md").read_text(), re.MULTILINE)[1].split()
    install(*(wheel if word.endswith(".whl") else word for word in words))

    _, said = run("python", "-c", PROGRAM)
    encoded, native = said.splitlines()
    assert "needs the package pillow" in encoded and "cannot serve this session" in native
    assert (needs("edged"), needs("edgectl", "ps")) == (["pyyaml"], ["click"])
    if os.geteuid() == 0:
        daemon.socket.parent.chmod(0o755)
        assert run("python", "-c", AS_NOBODY) == (0, "permission_denied\n")
        assert run("python", "-c", AS_NOBODY, str(daemon.socket.stat().st_gid)) == (0, "answered\n")

    install("click", "rich", "pyyaml", "psutil", "pillow")
    for line in (
        *("--help", "ps", "load colours.onnx --name other", "status other", "history other", "infer other"),
        *("predict colours scene.png --draw out.png", "run colours.onnx", "bench other --duration 100ms"),
        *("cache ls", "reload", "unload other"),
    ):
        status, said = run("edgectl", *line.split())
        assert status == 0, (line, said)
    for line in ("top", "plan colours.onnx", "run colours.onnx --set providers=cpu", "cache keygen -o key"):
        assert needs("edgectl", *line.split()), line
