"""What the installer decides to do on reconstructed boards. tests/system runs its steps for real."""

import ast
import os
import subprocess
import sys
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement

from tests.support.boards import Board
from tools.installer.environment import dependencies
from tools.installer.machine import PREFIX, inspect
from tools.installer.main import decide, parse
from tools.installer.step import CHECKOUT, Refusal

WHEEL = "https://wheels.example/onnxruntime_gpu-1.23.0-cp310-cp310-linux_aarch64.whl"


def script(board, *arguments):
    steps = decide(inspect(board.root, PREFIX, board.release.python), parse(list(map(str, arguments))), "nvidia")
    return "\n".join(line for step in steps for line in step.commands)


def test_a_new_jetpack_6(tmp_path):
    text = script(Board(tmp_path, "6.2"), "--onnxruntime", WHEEL)
    for expected in [
        "--no-install-recommends python3-venv python3-systemd\n",
        "venv --system-site-packages /opt/edged",
        f"--force-reinstall --no-deps {WHEEL}",
        "onnxruntime-gpu pycuda 'numpy<2'",
        "PATH=/usr/local/cuda/bin:",
        "useradd --system",
        "--groups video,render edged",
        "--groups edged nvidia",
        "/etc/edged/edged.yaml\n",
    ]:
        assert expected in text
    assert text.endswith("systemctl restart edged.service")
    assert "onnxruntime>=" not in text


def test_a_new_jetpack_7_without_its_toolkit(tmp_path):
    board = Board(tmp_path, "7.2")
    board.remove(board.system, "tensorrt")
    (tmp_path / "usr/local/cuda/include/curand.h").unlink()
    text = script(board)
    assert "python3-libnvinfer cuda-toolkit-13-2\n" in text
    assert "--no-deps 'onnxruntime-gpu>=1.32'" in text
    assert "numpy<2" not in text


@pytest.mark.parametrize(
    ("jetpack", "change", "arguments", "message"),
    [
        ("5.1", None, [], "JetPack 5.1 is not supported yet.*An Orin can move to JetPack 6"),
        ("6.2", None, [], "onnxruntime-gpu 1.23.0 for Python 3.10, CUDA 12.6 and cuDNN 9. Jetson AI Lab"),
        ("6.0", lambda b: b.add(b.local, "onnxruntime_gpu", "1.17.0"), [], "1.17.0 does not fit"),
        ("6.2", lambda b: b.install().add(b.own, "onnxruntime", "1.23.2"), [], "hidden by the CPU wheel"),
        ("6.2", None, ["--onnxruntime", WHEEL.replace("_gpu", "")], "takes a build of onnxruntime-gpu"),
        ("7.2", lambda b: b.edit("etc/nv_tegra_release", "R39", "R41"), [], "41.2.0 is unknown.*--jetpack 7.2"),
        ("7.2", lambda b: (b.root / "run/systemd/system").rmdir(), [], "systemd is not running"),
        ("7.2", lambda b: (b.root / "usr/bin/apt-get").unlink(), [], "First install .* python3-venv"),
    ],
)
def test_refusals(tmp_path, jetpack, change, arguments, message):
    board = Board(tmp_path, jetpack)
    if change:
        change(board)
    with pytest.raises(Refusal, match=message):
        script(board, *arguments)


def test_an_upgrade_keeps_what_is_there(tmp_path):
    board = Board(tmp_path, "6.2").install()
    assert "config/edged.yaml /etc/edged/edged.yaml\n" in script(board)
    board.edit("etc/edged/edged.yaml", "log_level: info", "log_level: debug")
    text = script(board)
    for needless in ["apt-get", "-m venv", "useradd", "groupadd", "rm ", "/etc/edged/edged.yaml\n", "--no-deps onnx"]:
        assert needless not in text
    assert text.index("--check-config") < text.index("systemctl restart")


def test_a_new_python_gets_a_new_environment(tmp_path):
    board = Board(tmp_path, "7.2")
    board.write("opt/edged/pyvenv.cfg", "version = 3.10.12\n")
    assert "--clear /opt/edged" in script(board)


def test_a_cpu_wheel_makes_way(tmp_path):
    board = Board(tmp_path, "7.2").install()
    board.add(board.own, "onnxruntime", "1.32.0")
    text = script(board)
    assert text.index("uninstall --yes onnxruntime\n") < text.index("--no-deps 'onnxruntime-gpu>=1.32'")


def test_offline_takes_the_newest_wheel_in_the_folder(tmp_path):
    board = Board(tmp_path, "6.2")
    for version in ("1.23.0", "1.9.0"):
        board.write(f"my wheels/onnxruntime_gpu-{version}-cp310-cp310-linux_aarch64.whl")
    installs = [line for line in script(board, "--wheels", tmp_path / "my wheels").splitlines() if " -m pip " in line]
    assert "onnxruntime_gpu-1.23.0" in installs[0]
    assert all(f"--no-index --find-links '{tmp_path}/my wheels'" in line for line in installs)


def test_off_a_jetson_the_cpu_wheel_comes_only_where_there_is_no_other(tmp_path):
    board = Board(tmp_path, "7.2")
    (tmp_path / "etc/nv_tegra_release").unlink()
    assert "'onnxruntime>=1.19.2'" in script(board)
    assert "pycuda" not in script(board)
    board.add(board.local, "onnxruntime_gpu", "1.30.0")
    assert "onnxruntime>=" not in script(board)


def test_only_a_purge_removes_models_and_settings(tmp_path):
    board = Board(tmp_path, "6.2").install()
    for kept in ("/var/lib/edged", "/etc/edged", "userdel"):
        assert kept not in script(board, "--uninstall")
        assert kept in script(board, "--uninstall", "--purge")


def test_it_installs_every_dependency_but_onnxruntime():
    declared = {Requirement(line).name for line in requires("edged") if "extra ==" not in line}
    assert {Requirement(line).name.replace("_", "-") for line in dependencies()} == {
        name.replace("_", "-") for name in declared - {"onnxruntime"}
    }


def test_it_starts_without_any_library_and_in_the_syntax_of_jetpack_5():
    own = "(module.__file__ for name, module in sys.modules.items() if name.startswith(('edged', 'tools')))"
    code = f"import sys, tools.installer.main; print(*{own}, sep='\\n')"
    files = subprocess.check_output([sys.executable, "-S", "-c", code], cwd=CHECKOUT, text=True).splitlines()
    assert len(files) > 8
    for file in files:
        ast.parse((CHECKOUT / file).read_text(), feature_version=(3, 8))


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--only environment --prefix new", 0, "/new/bin/python"),
        ("--purge", 2, "--purge needs --uninstall"),
        ("--prefix new", 2, "--prefix needs --only environment"),
        ("--wheels absent", 2, "is not a folder"),
        ("--onnxruntime absent.whl", 2, "does not exist"),
        ("--onnxruntime onnxruntime", 1, "takes a build of onnxruntime-gpu"),
    ],
)
def test_the_script_from_another_folder(tmp_path, arguments, status, message):
    done = subprocess.run(
        [CHECKOUT / "tools/install.sh", "--dry-run", *arguments.split()],
        cwd=tmp_path,
        env={**os.environ, "PYTHON": sys.executable},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status
    assert message in done.stdout + done.stderr
    assert list(tmp_path.iterdir()) == []
