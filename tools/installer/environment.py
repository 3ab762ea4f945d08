"""Steps that make the Python environment: one that sees JetPack's TensorRT and has the right onnxruntime."""

from __future__ import annotations

import ast
import re
import sys

from edged.board.jetpack import DLA_COMPILER, DLA_COMPILER_PACKAGE, SUPPORTED, refusal
from edged.board.libraries import release_of
from edged.version import __version__
from tools.installer.machine import CUDA, Machine
from tools.installer.runtime import onnxruntime_requirement, onnxruntime_steps
from tools.installer.step import CHECKOUT, Choices, Refusal, Step, command

_APT_INSTALL = "DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends"
_EXTRAS = {"frigate": "pyzmq-*.whl", "grpc": "hpack-*.whl"}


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
    return [line for line in _declared("dependencies") if not line.startswith("onnxruntime")]


def extras(choices: Choices) -> list[str]:
    """What the optional listeners need, so that a setting alone turns one on. A folder of wheels may lack them."""
    offered = [name for name, wheel in _EXTRAS.items() if not choices.wheels or choices.newest_wheel(wheel)]
    return [line for name in offered for line in _declared(name)]


def _declared(key: str) -> list[str]:
    found = re.search(rf"^{key} = (\[.*?\])$", (CHECKOUT / "pyproject.toml").read_text(), re.M | re.S)
    assert found, "Python 3.10 has no TOML reader, so the list has to keep this layout"
    return list(ast.literal_eval(found[1]))


def gets_pycuda(machine: Machine, choices: Choices) -> bool:
    """A desktop's CUDA toolkit is left to its owner, as installing one may replace the driver."""
    if choices.jetpack:
        return True
    if choices.wheels:
        return bool(machine.driver and choices.newest_wheel("pycuda-*.whl"))
    return bool(machine.driver and machine.cuda_toolkit and (machine.has_compilers or machine.has_apt))


def warn_of_pycuda(machine: Machine, choices: Choices) -> str | None:
    if not machine.driver or gets_pycuda(machine, choices) or "pycuda" in machine.libraries:
        return None
    cure = f"Put its wheel in {choices.wheels}" if choices.wheels else "Install the CUDA toolkit and g++ to compile it"
    return f"pycuda was left out, and engines cannot run on the GPU without it. {cure}, and run again."


def system_packages(machine: Machine, choices: Choices) -> list[Step]:
    needs = SUPPORTED[choices.jetpack] if choices.jetpack else None
    compiled = "pycuda" in machine.libraries or choices.newest_wheel("pycuda-*.whl")
    compiles = gets_pycuda(machine, choices) and not compiled
    missing = {
        "python3-venv": "ensurepip" not in machine.modules,
        "python3-libnvinfer": needs is not None and "tensorrt" not in machine.modules,
        "g++": compiles and not machine.has_compilers,
        "python3-dev": compiles and not machine.has_compilers,
    }
    if needs:
        missing[needs.cuda_package] = compiles and not machine.cuda_toolkit
        missing[needs.cudnn_package] = needs.cudnn_library not in machine.shared_libraries
    names = [name for name, absent in missing.items() if absent]
    commands = [f"{_APT_INSTALL} {' '.join(names)}"] if names else []
    if needs and needs.dla_compiler and machine.has_l4t_packages and DLA_COMPILER not in machine.shared_libraries:
        names.append(DLA_COMPILER_PACKAGE)
        # The newest one may belong to a later L4T than the board's, so it is the second choice.
        matching = command(f"{DLA_COMPILER_PACKAGE}={machine.identity.l4t}-*")
        commands += [f"{_APT_INSTALL} {matching} || {_APT_INSTALL} {DLA_COMPILER_PACKAGE}", "ldconfig"]
    if not names:
        return []
    if not machine.has_apt:
        raise Refusal(f"First install what Debian calls {', '.join(names)}: there is no apt-get here to do it.")
    # One stale source makes an update fail; whether that matters shows in the installation.
    return [Step("Install system packages", ["apt-get update --quiet || true", *commands])]


def environment_steps(machine: Machine, choices: Choices) -> list[Step]:
    steps = []
    if "pip" not in machine.libraries or machine.libraries["pip"].folder != machine.folders[0]:
        stale = ["--clear"] if machine.environment_python not in (None, machine.python) else []
        venv = command(sys.executable, "-m", "venv", "--system-site-packages", *stale, choices.prefix)
        steps.append(Step(f"Make a Python {machine.python} environment that sees the system's libraries", [venv]))
    steps += onnxruntime_steps(machine, choices)

    libraries = [*dependencies(), *extras(choices), onnxruntime_requirement(machine, choices)]
    compiler: list[str] = []
    if gets_pycuda(machine, choices):
        libraries.append("pycuda")
        toolkit = machine.cuda_toolkit or CUDA
        compiler = ["env", f"PATH={toolkit}/bin:/usr/bin:/bin", f"CUDA_INC_DIR={toolkit}/include"]
    if choices.jetpack and SUPPORTED[choices.jetpack].numpy_1:
        libraries.append("numpy<2")
    slow = " (compiling pycuda takes minutes)" if compiler and "pycuda" not in machine.libraries else ""
    steps.append(Step(f"Install the libraries{slow}", [command(*compiler, *choices.install(*libraries))]))

    # Last, so that an upgrade that fails earlier leaves the old edged in place.
    source = choices.newest_wheel(f"edged-{__version__}-*.whl") or CHECKOUT
    replace = command(*choices.install("--force-reinstall", "--no-deps", source))
    return [*steps, Step(f"Install edged {__version__}", [replace])]
