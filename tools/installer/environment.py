"""Steps that make the Python environment: one that sees JetPack's TensorRT and has the right onnxruntime."""

from __future__ import annotations

import ast
import re
import sys
from pathlib import Path
from typing import NamedTuple

from edged.board.jetpack import OLDEST_ONNXRUNTIME, SUPPORTED, Needs, fits_a_jetson, refusal
from edged.board.libraries import cpu_hides_gpu, release_of
from edged.version import __version__
from tools.installer.machine import CUDA, Machine
from tools.installer.step import CHECKOUT, Refusal, Step, command


class Choices(NamedTuple):
    prefix: Path
    jetpack: str | None = None
    onnxruntime: str | None = None
    wheels: Path | None = None


def choose_jetpack(machine: Machine, stated: str | None) -> str | None:
    """None for a machine that is no Jetson."""
    jetpack = stated or machine.identity.jetpack
    if jetpack and jetpack not in SUPPORTED:
        raise Refusal(refusal(jetpack))
    if not jetpack and machine.identity.l4t:
        raise Refusal(
            f"L4T {machine.identity.l4t} is unknown to this edged. "
            f"To install as on the newest JetPack that it knows, add --jetpack {max(SUPPORTED)}"
        )
    if release_of(machine.python) < (3, 10):
        raise Refusal(f"edged needs Python 3.10 or newer, and this is {machine.python}. Name another in $PYTHON.")
    return jetpack


def dependencies() -> list[str]:
    """All but onnxruntime: pyproject.toml tells a Jetson by its kernel, which an image built elsewhere lacks."""
    found = re.search(r"^dependencies = (\[.*?^\])", (CHECKOUT / "pyproject.toml").read_text(), re.M | re.S)
    assert found, "Python 3.10 has no TOML reader, so the list has to keep this layout"
    return [line for line in ast.literal_eval(found[1]) if not line.startswith("onnxruntime")]


def choose_onnxruntime(machine: Machine, choices: Choices) -> str | None:
    """The GPU build to install; None to keep the one that is there or, off a Jetson, to do without."""
    if choices.onnxruntime:
        if not re.match(r"onnxruntime[-_]gpu", choices.onnxruntime.rpartition("/")[2]):
            raise Refusal(f"--onnxruntime takes a build of onnxruntime-gpu, and {choices.onnxruntime} is none.")
        return choices.onnxruntime
    gpu, hidden = machine.libraries.get("onnxruntime-gpu"), cpu_hides_gpu(machine.libraries, machine.folders)
    if not choices.jetpack:
        return f"onnxruntime-gpu=={gpu.version}" if gpu and hidden else None
    if gpu and not hidden and fits_a_jetson(gpu.version):
        return None
    needs = SUPPORTED[choices.jetpack]
    if offered := _newest_wheel(choices.wheels, "onnxruntime_gpu-*.whl") or needs.from_index:
        return offered
    if gpu:
        found = f"The installed {gpu.version} " + ("is hidden by the CPU wheel." if hidden else "does not fit.")
    else:
        found = "None is installed for all users (the service cannot see one in a home folder)."
    raise Refusal(
        f"JetPack {choices.jetpack} needs {needs.onnxruntime}.\n{found}\n"
        "Run again with --onnxruntime and that wheel's path or URL."
    )


def system_packages(machine: Machine, needs: Needs | None, for_service: bool) -> list[Step]:
    compiles = needs is not None and "pycuda" not in machine.libraries
    missing = {
        "python3-venv": "ensurepip" not in machine.modules,
        "python3-systemd": for_service and "systemd" not in machine.modules,
        "python3-libnvinfer": needs is not None and "tensorrt" not in machine.modules,
        "g++": compiles and not machine.has_compilers,
        "python3-dev": compiles and not machine.has_compilers,
    }
    if needs:
        missing[needs.cuda_package] = compiles and not machine.has_cuda_toolkit
    names = [name for name, absent in missing.items() if absent]
    if not names:
        return []
    if not machine.has_apt:
        raise Refusal(f"First install what Debian calls {', '.join(names)}: there is no apt-get here to do it.")
    install = "DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends " + " ".join(names)
    # One stale source makes an update fail; whether that matters shows in the installation.
    return [Step("Install system packages", ["apt-get update --quiet || true", install])]


def environment_steps(machine: Machine, choices: Choices) -> list[Step]:
    needs = SUPPORTED[choices.jetpack] if choices.jetpack else None
    pip = [str(choices.prefix / "bin/python"), "-I", "-m", "pip", "--disable-pip-version-check"]
    install = [*pip, "install", *(["--no-index", "--find-links", str(choices.wheels)] if choices.wheels else [])]
    replace = [*install, "--force-reinstall", "--no-deps"]
    steps = []

    if "pip" not in machine.libraries or machine.libraries["pip"].folder != machine.folders[0]:
        stale = ["--clear"] if machine.environment_python not in (None, machine.python) else []
        venv = command(sys.executable, "-m", "venv", "--system-site-packages", *stale, choices.prefix)
        steps.append(Step(f"Make a Python {machine.python} environment that sees the system's libraries", [venv]))

    libraries = dependencies()
    gpu = machine.libraries.get("onnxruntime-gpu")
    if onnxruntime := choose_onnxruntime(machine, choices):
        cpu = machine.libraries.get("onnxruntime")
        remove = (
            [command(*pip, "uninstall", "--yes", "onnxruntime")] if cpu and cpu.folder == machine.folders[0] else []
        )
        steps.append(Step("Install onnxruntime for the GPU", [*remove, command(*replace, onnxruntime)]))
    # Naming an installed library makes pip add what that library needs, and nothing else.
    libraries.append("onnxruntime-gpu" if onnxruntime or gpu else f"onnxruntime>={OLDEST_ONNXRUNTIME}")

    compiler: list[str] = []
    if needs:
        libraries += ["pycuda", *(["numpy<2"] if needs.numpy_1 else [])]
        compiler = ["env", f"PATH={CUDA}/bin:/usr/bin:/bin", f"CUDA_INC_DIR={CUDA}/include"]
    slow = " (compiling pycuda takes minutes)" if needs and "pycuda" not in machine.libraries else ""
    steps.append(Step(f"Install the libraries{slow}", [command(*compiler, *install, *libraries)]))

    # Last, so that an upgrade that fails earlier leaves the old edged in place.
    source = _newest_wheel(choices.wheels, f"edged-{__version__}-*.whl") or CHECKOUT
    return [*steps, Step(f"Install edged {__version__}", [command(*replace, source)])]


def _newest_wheel(folder: Path | None, pattern: str) -> str | None:
    wheels = sorted(folder.glob(pattern), key=lambda wheel: release_of(wheel.name.split("-")[1])) if folder else []
    return str(wheels[-1]) if wheels else None
