"""What the installer decides to do on reconstructed boards. tests/system runs its steps for real."""

import ast
import os
import re
import shlex
import subprocess
import sys
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement

from edged.board.jetpack import OLDEST_ONNXRUNTIME
from tests.support.boards import Board
from tools.installer.environment import dependencies
from tools.installer.machine import PREFIX, inspect
from tools.installer.main import decide, parse, warnings
from tools.installer.step import CHECKOUT, Refusal

WHEEL = "https://wheels.example/onnxruntime_gpu-1.23.0-cp310-cp310-linux_aarch64.whl"


def script(board, *arguments):
    steps = decide(inspect(board.root, PREFIX, board.release.python), parse(list(map(str, arguments))), "nvidia")
    return "\n".join(line for step in steps for line in step.commands)


def warned(board, *arguments):
    return " ".join(warnings(inspect(board.root, PREFIX, board.release.python), parse(list(map(str, arguments)))))


def test_a_new_jetpack_6(tmp_path):
    text = script(Board(tmp_path, "6.2"), "--onnxruntime", WHEEL)
    for expected in [
        "--no-install-recommends python3-venv\n",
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
        ("6.2", None, ["--wheels", CHECKOUT / "config"], "CUDA 12.6 and cuDNN 9. Jetson AI Lab.*\n.*config has none"),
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


@pytest.mark.parametrize(
    ("jetpack", "change", "source"),
    [
        ("6.2", lambda b: None, "--index-url https://pypi.jetson-ai-lab.io/jp6/cu126/+simple/"),
        ("6.2", lambda b: b.install().add(b.own, "onnxruntime", "1.23.2"), "jp6/cu126"),
        ("6.2", Board.switch_cores_off, "/onnxruntime_gpu-1.20.0-cp310-cp310-linux_aarch64.whl"),
        ("6.0", lambda b: None, "/onnxruntime_gpu-1.18.0-cp310-cp310-linux_aarch64.whl"),
        ("6.0", lambda b: b.add(b.local, "onnxruntime_gpu", "1.17.0"), "onnxruntime_gpu-1.18.0"),
    ],
)
def test_jetpack_6_needs_no_option_and_obeys_one(tmp_path, jetpack, change, source):
    board = Board(tmp_path, jetpack)
    change(board)
    assert script(board).count(source) in (1, 2) and not warned(board)
    assert source not in script(board, "--onnxruntime", WHEEL)


def test_jetpack_6_0_keeps_onnxruntime_1_18(tmp_path):
    assert "onnxruntime_gpu" not in script(Board(tmp_path, "6.0").install())


def test_a_wheel_that_minds_cores_off_is_kept_or_taken_with_a_warning(tmp_path):
    board = Board(tmp_path, "6.2").install()
    assert not warned(board)
    board.switch_cores_off()
    assert "onnxruntime_gpu" not in script(board)
    assert "1.23.0 may crash" in warned(board)
    assert "1.24.0 may crash" in warned(board, "--onnxruntime", WHEEL.replace("1.23", "1.24"))
    assert not warned(board, "--onnxruntime", WHEEL.replace("1.23", "1.20"))


@pytest.mark.parametrize(
    ("jetpack", "package"), [("6.0", "libcudnn8"), ("6.2", "libcudnn9-cuda-12"), ("7.2", "libcudnn9-cuda-13")]
)
def test_a_missing_cudnn_is_installed(tmp_path, jetpack, package):
    board = Board(tmp_path, jetpack).install()
    assert "apt-get" not in script(board)
    board.cudnn.rename(board.cudnn.with_suffix(".7"))
    assert f"--no-install-recommends {package}\n" in script(board)


def test_a_missing_dla_compiler_is_installed_for_the_boards_own_l4t_but_not_in_a_container(tmp_path):
    board = Board(tmp_path, "6.2").install()
    board.dla_compiler.write_text("")
    assert "'nvidia-l4t-dla-compiler=36.4.3-*' || " in script(board)
    assert "nvidia-l4t-dla-compiler\nldconfig\n" in script(board)
    (tmp_path / "var/lib/dpkg/info/nvidia-l4t-core.list").unlink()
    assert "apt-get" not in script(board)


@pytest.mark.parametrize(("driver", "versions"), [("580.105.08", ">=1.21"), ("550.54", ">=1.21,<1.27")])
def test_a_desktop_with_a_gpu_gets_pycuda_and_the_gpu_wheel_alone(tmp_path, driver, versions):
    board = Board(tmp_path, "7.2").as_desktop(driver)
    board.add(board.own, "onnxruntime", "1.32.0")
    text = script(board)
    assert text.index("uninstall --yes onnxruntime\n") < text.index(f"'onnxruntime-gpu[cuda,cudnn]{versions}'")
    assert "'onnxruntime-gpu[cuda,cudnn]' pycuda\n" in text
    assert "onnxruntime>=" not in text and not warned(board)


def test_a_desktop_compiles_pycuda_with_the_toolkit_it_has_or_is_told_why_not(tmp_path):
    board = Board(tmp_path, "7.2").as_desktop()
    (tmp_path / "usr/local/cuda/bin/nvcc").unlink()
    assert "pycuda" not in script(board) and "cuda-toolkit" not in script(board)
    assert "Install the CUDA toolkit" in warned(board)
    for file in ("bin/nvcc", "include/cudaProfiler.h", "include/curand.h"):
        board.write(f"usr/{file}")
    assert "CUDA_INC_DIR=/usr/include" in script(board) and not warned(board)


def test_a_desktop_without_a_network_gets_what_the_folder_holds(tmp_path):
    board = Board(tmp_path, "7.2").as_desktop()
    offline = ["--wheels", board.write("wheels/onnxruntime-1.32.0-py3-none-any.whl").parent]
    assert "'onnxruntime>=1.18.0'\n" in script(board, *offline) and "pycuda was left out" in warned(board, *offline)
    for name in ("pycuda-2026.1", "onnxruntime_gpu-1.32.0"):
        board.write(f"wheels/{name}-py3-none-any.whl")
    assert " onnxruntime-gpu pycuda\n" in script(board, *offline)


def test_every_file_for_systemd_and_udev_is_installed_and_removed(tmp_path):
    board = Board(tmp_path, "6.2").install()
    commands, removed = [shlex.split(line) for line in script(board).splitlines()], script(board, "--uninstall").split()
    for file in (CHECKOUT / "systemd").iterdir():
        [target] = [words[-1] for words in commands if str(file) in words]
        assert target in removed and target.endswith(file.name)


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
    board = Board(tmp_path, "7.2").as_desktop(driver=None)
    assert "'onnxruntime>=1.18.0'" in script(board)
    assert "pycuda" not in script(board) and not warned(board)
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


def test_the_listeners_extras_come_with_every_install_and_upgrade_unless_the_folder_of_wheels_lacks_them(tmp_path):
    def asked(*arguments):
        [line] = [line for line in script(board, *arguments).splitlines() if "aiohttp" in line]
        return {word for word in shlex.split(line) if word.startswith(("hpack", "pyzmq"))}

    board = Board(tmp_path, "6.2").install()
    [hpack] = set(re.findall(r'"(hpack>[^"]*)"', (CHECKOUT / "pyproject.toml").read_text()))
    assert asked() == {hpack, "pyzmq"}
    offline = ["--wheels", board.write("wheels/aiohttp-3.10.0-py3-none-any.whl").parent]
    assert asked(*offline) == set()
    board.write("wheels/hpack-4.1.0-py3-none-any.whl")
    assert asked(*offline) == {hpack}


def test_pip_is_asked_for_one_onnxruntime_whatever_the_extras_and_accepts_jetpack_6_0s():
    asked = re.findall(r'"(onnxruntime[^."][^"]*)"', (CHECKOUT / "pyproject.toml").read_text())
    [requirement] = map(Requirement, asked)
    assert (requirement.name, str(requirement.specifier)) == ("onnxruntime", f">={OLDEST_ONNXRUNTIME}")
    assert "1.18.0" in requirement.specifier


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
