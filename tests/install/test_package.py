"""Real installations outside the checkout."""

import os
import shutil
import sys
import zipfile

import numpy as np
import pytest

from edged.board.libraries import find_libraries
from tests.support import graphs
from tests.support.checkout import CHECKOUT, build_wheel, copy_checkout, dockerfile, output

pytestmark = pytest.mark.external


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return copy_checkout(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    return build_wheel(source, tmp_path_factory.mktemp("wheel"))


@pytest.fixture
def git_url(source):
    output("git", "init", cwd=source)
    output("git", "add", ".", cwd=source)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    output("git", *identity, "commit", "--message", "Snapshot", cwd=source)
    return f"git+{source.as_uri()}"


def new_environment(folder, *requirements, options=()):
    output(sys.executable, "-m", "venv", *options, folder)
    output(folder / "bin/python", "-m", "pip", "install", *requirements)
    return folder


def assert_runs_a_model(environment, home):
    graphs.save(graphs.parse("(float[4] x) => (float[4] y) { y = Relu(x) }"), home / "model.onnx")
    np.savez(home / "in.npz", x=np.float32([-1, 2, -3, 4]))
    bare = {"HOME": str(home), "PATH": "/usr/bin:/bin", "EDGED_SOCKET": str(home / "none.sock")}
    run = [environment / "bin/edgectl", "run", "model.onnx"]
    assert "y" in output(*run, cwd=home, env=bare)
    output(*run, "--input", "in.npz", "--output", "out.npz", cwd=home, env=bare)
    assert np.load(home / "out.npz")["y"].tolist() == [0, 2, 0, 4]


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_a_plain_pip_install_runs_a_model(origin, request, tmp_path):
    assert_runs_a_model(new_environment(tmp_path / "venv", request.getfixturevalue(origin)), tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        *("config/edged.yaml", "examples/client.c", "examples/transcribe.py"),
        *(f"systemd/{file.name}" for file in sorted(CHECKOUT.glob("systemd/*"))),
    ],
)
def test_the_units_settings_and_examples_ship_in_the_package(wheel, name):
    with zipfile.ZipFile(wheel) as archive:
        assert archive.read(f"edged/share/{name}") == (CHECKOUT / name).read_bytes()


def test_the_build_stage_of_the_image(source, tmp_path):
    """With this machine's build of onnxruntime-gpu, and the CPU wheel in its way."""
    prefix = new_environment(tmp_path / "edged", "--no-deps", "onnxruntime", options=["--system-site-packages"])
    [packages] = prefix.glob("lib/*/site-packages")
    # These would come from JetPack, or need its CUDA to compile.
    stand_ins = [packages / "tensorrt", packages / "pycuda-2026.1.dist-info", packages / "nvidia/cudnn/lib"]
    for folder in stand_ins:
        folder.mkdir(parents=True)
    (stand_ins[2] / "libcudnn.so.9").write_text("ELF")
    (stand_ins[1] / "METADATA").write_text("Metadata-Version: 2.1\nName: pycuda\nVersion: 2026.1\n")

    script = dockerfile("RUN")[0].replace("/opt/edged", str(prefix))
    arguments = dict(argument.split("=", 1) for argument in dockerfile("ARG"))
    variables = os.environ | arguments | {"ONNXRUNTIME_WHEEL": "onnxruntime-gpu==1.23.*", "PYTHON": sys.executable}
    assert "apt-get" not in output("sh", "-c", f"{script} --dry-run", cwd=source, env=variables)
    output("sh", "-c", script, cwd=source, env=variables)
    for folder in stand_ins:
        shutil.rmtree(folder)

    libraries = find_libraries([packages])
    assert "onnxruntime" not in libraries
    assert libraries["numpy"].version.startswith("1.26.")
    providers = "import onnxruntime; print(onnxruntime.get_available_providers())"
    assert "CUDAExecutionProvider" in output(prefix / "bin/python", "-c", providers)
    assert_runs_a_model(prefix, tmp_path)
