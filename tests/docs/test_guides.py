"""Each guide's commands and programs, from an installed wheel, give the output that the guide shows."""

import contextlib
import re
import shutil
import socket
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from edged import Client
from tests.docs.reader import GUIDES, NOT_RUNNABLE, SETTINGS, Command, blocks_of, matches, steps_of
from tests.docs.small_models import write_detr
from tests.support.daemon import free_port, wait_until
from tests.support.detectors import colour_detector
from tests.support.frigate import Requester, assert_rows
from tools import vision_references

# Every command that is not run as it is written. Each test says what it does in its place.
NOT_RUN = {
    "README.md": ["export PATH=/opt/edged/bin:$PATH"],
    "application.md": [],
    "camera.md": [
        "python -m venv exporter && exporter/bin/pip install --quiet torch transformers timm onnx",
        "exporter/bin/python export.py",
        "python watch.py /dev/video0",
    ],
    "container.md": [
        "docker build --quiet --tag app .",
        'docker run --rm --volume /run/edged:/run/edged --group-add "$(stat -c %g /run/edged/edged.sock)" app',
    ],
    "fleet.md": [
        "sudo apt install nginx",
        "sudo install -d -o www-data /srv/edged-cache",
        "sudo systemctl reload nginx",
        "sudo chown edged /etc/edged/signing.key",
        "sudo chown edged /etc/edged/token /etc/edged/cache.pem",
    ],
    "frigate.md": [
        "python -m venv exporter && exporter/bin/pip install --quiet ultralytics onnx onnxslim onnxruntime",
        "exporter/bin/yolo export model=yolo11n.pt format=onnx imgsz=320",
        "docker compose up --detach frigate",
    ],
    "several-models.md": [],
    "speech.md": ["sudo apt install flite"],
    "update.md": [],
}


def follow(reader, name, *replacements):
    reader.follow(steps_of(GUIDES / name), dict(zip(NOT_RUN[name], replacements, strict=True)))


def test_every_guide_has_a_test_and_every_command_is_run_or_listed():
    commands = {page.name: [s.line for s in steps_of(page) if isinstance(s, Command)] for page in GUIDES.glob("*.md")}
    assert {name: list(filter(NOT_RUNNABLE.search, lines)) for name, lines in commands.items()} == NOT_RUN
    assert {*re.findall(r'follow\(\w+(?:\(\))?, "(\S+)"', Path(__file__).read_text()), "README.md"} == set(NOT_RUN)
    assert len(blocks_of(GUIDES / "README.md")) == 3


def test_no_guide_replaces_a_model_of_another():
    def names(page):
        settings = [yaml.safe_load(step.text) for step in steps_of(page) if step[0] == SETTINGS]
        declared = [name for each in settings for name in each.get("models", {})]
        return {*declared, *re.findall(r" --name (\S+)", page.read_text())}

    counts = Counter(name for page in GUIDES.glob("*.md") for name in names(page))
    assert counts["search"] == counts["vad"] == max(counts.values()) == 1, counts


@pytest.mark.parametrize(
    ("shown", "printed", "same"),
    [
        ("a  b ...", "a b c\nd", True),
        ("0123456789ab 2026-03-14 09:26:53", "ba9876543210 2027-01-01 00:00:00", True),
        ("cup 99.8%", "cup 99.7%", False),
        ("a\n...\nb", "a x b c", False),
        ("a.c", "abc", False),
    ],
)
def test_what_counts_as_the_output_that_is_shown(shown, printed, same):
    assert matches(shown, printed) == same


@pytest.mark.parametrize("is_real", [pytest.param(True, marks=pytest.mark.external, id="real")])
def test_application(new_reader, tmp_path):
    reader = new_reader()
    reader.machines[""].run(f"export XDG_CACHE_HOME={tmp_path}")
    follow(reader, "application.md")


def test_camera(new_reader, is_real):
    reader = new_reader()
    machine = reader.machines[""]
    if is_real:
        vision_references.model_folder("detr-resnet-50")
        export = f"ln -s {vision_references.MAKERS_VENV} exporter", NOT_RUN["camera.md"][1]
    else:
        export = None, lambda: write_detr(machine.folder / "detr")

    def several_frames():
        machine.run("for n in 1 2 3; do cp coffee.png frame$n.png; done")
        assert machine.run("python watch.py frame%d.png") == 3 * "cup, dining table, spoon\n"

    follow(reader, "camera.md", *export, several_frames)
    assert Image.open(machine.folder / "boxes.jpg").size == (600, 400)


def test_speech(new_reader):
    follow(new_reader(), "speech.md", None)


def test_frigate(new_reader, is_real):
    reader = new_reader()
    folder = reader.machines[""].folder

    def export():
        if is_real:
            shutil.copy(vision_references.model_folder("yolov8n") / "model.onnx", folder / "yolo11n.onnx")
        else:
            colour_detector(folder / "yolo11n.onnx", side=320, cell=32)

    def ask_as_frigate():
        config = yaml.safe_load((folder / "config.yml").read_text())
        frigate, model = Requester(config["detectors"]["edged"]["endpoint"]), config["model"]
        frame = np.zeros((1, 3, model["height"], model["width"]), np.float32)
        frame[0, 0, 32:64, 96:128] = 1
        with frigate.socket:
            assert frigate.has(Path(model["path"]).name)
            rows = frigate.detect(frame, model["model_type"].replace("-", ""))
        if not is_real:
            assert_rows(rows, [[0, 1, 0.1, 0.3, 0.2, 0.4]])

    follow(reader, "frigate.md", None, export, ask_as_frigate)


def test_several_models(new_reader):
    follow(new_reader(), "several-models.md")


def test_update(new_reader):
    reader = new_reader()
    follow(reader, "update.md")
    with Client(reader.machines[""].folder / "run/edged.sock") as client:
        build = wait_until(lambda: (now := client.status("embedder")["build"])["state"] == "done" and now)
    assert build["built"] == 0


def test_fleet(new_reader):
    reader, port = new_reader("server", "builder", "board"), free_port()
    server = reader.machines["server"].folder
    reader.words |= {
        "listen 8443": f"listen 127.0.0.1:{port}",
        "cache.example.com:8443": f"127.0.0.1:{port}",
        "DNS:cache.example.com": "IP:127.0.0.1",
        "YOUR_TOKEN": lambda: (server / "token").read_text().strip(),
        "ed25519:THE_PUBLIC_KEY": lambda: next(v for k, v in reader.printed.items() if "keygen" in k).strip(),
    }

    def start_nginx_and_copy_its_files():
        temporary = "".join(f"{kind}_temp_path tmp; " for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        http = f"http {{ access_log off; {temporary} include etc/nginx/conf.d/*.conf; }}"
        (server / "nginx.conf").write_text(f"daemon off; master_process off; pid pid; events {{}} {http}")
        nginx = stack.enter_context(subprocess.Popen(["nginx", "-p", server, "-e", "stderr", "-c", "nginx.conf"]))
        stack.callback(nginx.terminate)
        with socket.socket() as probe:
            wait_until(lambda: nginx.poll() is not None or probe.connect_ex(("127.0.0.1", port)) == 0, "nginx")
        for name in ("builder", "board"):
            reader.machines[name].run(f"cp {server}/token {server}/etc/nginx/cache.pem .")

    (reader.machines["board"].folder / "whisper.edged").symlink_to(reader.machines["builder"].folder / "whisper.edged")
    with contextlib.ExitStack() as stack:
        follow(reader, "fleet.md", None, None, start_nginx_and_copy_its_files, None, None)


def test_container(new_reader, wheel):
    """The Dockerfile's instructions run in a fresh virtual environment. test_client_only.py tries the rest of it."""
    reader = new_reader()
    machine = reader.machines[""]
    shutil.copy(wheel, machine.folder)

    def instruction(name):
        return re.search(rf"^{name} (.*)", (machine.folder / "Dockerfile").read_text(), re.MULTILINE)[1]

    def build():
        machine.run(f"mkdir image && cp {instruction('COPY').removesuffix('./')} image")
        install = instruction("RUN").replace("pip", "pip --python venv/bin/python", 1)
        machine.run(f"(cd image && python -m venv --without-pip venv && {install})")

    def run():
        command = " ".join(yaml.safe_load(instruction("CMD")))
        return machine.run(f"(cd image && env -i PATH=venv/bin {instruction('ENV')} {command})")

    follow(reader, "container.md", build, run)
