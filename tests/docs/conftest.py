import contextlib
import re
import shutil
import sysconfig
from pathlib import Path

import pytest

from tests.docs.reader import GUIDES, Machine, Reader, blocks_of
from tests.docs.small_models import write_hub
from tests.support.checkout import build_wheel, copy_checkout


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    return build_wheel(copy_checkout(tmp_path_factory.mktemp("source")), tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="session")
def installed(wheel):
    """An environment with the wheel. It borrows the tests' libraries, so that pip need not fetch TensorRT again."""
    make, *rest = blocks_of(GUIDES / "README.md")[1]
    with contextlib.closing(Machine()) as machine:
        shutil.copy(wheel, machine.folder)
        Reader({"": machine}).follow([make])
        [packages] = machine.folder.glob("venv/lib/*/site-packages")
        for library in Path(sysconfig.get_path("purelib")).iterdir():
            if not re.search(r"edged|^pip\b|setuptools|distutils|pkg_resources|__pycache__", library.name):
                (packages / library.name).symlink_to(library)
        Reader({"": machine}).follow(rest)
        assert machine.run("python -c 'import edged; print(edged.__file__)'").startswith(str(packages))
        yield machine.folder / "venv"


@pytest.fixture(
    params=[
        pytest.param(False, id="small", marks=pytest.mark.external),
        pytest.param(True, id="real", marks=[pytest.mark.models, pytest.mark.timeout(1800)]),
    ]
)
def is_real(request):
    return request.param


@pytest.fixture
def new_reader(installed, is_real, tmp_path):
    """Makes a reader who has a daemon on each of the named machines, except on a "server"."""
    with contextlib.ExitStack() as stack:

        def new(*names):
            machines = {name: stack.enter_context(contextlib.closing(Machine())) for name in names or [""]}
            for machine in (machine for name, machine in machines.items() if name != "server"):
                machine.run(f". {installed}/bin/activate")
                Reader({"": machine}).follow(blocks_of(GUIDES / "README.md")[2])
            hub = {} if is_real else {"https://huggingface.co": write_hub(tmp_path / "hub").as_uri()}
            return Reader(machines, hub)

        yield new
