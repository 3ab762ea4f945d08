import tarfile

import numpy as np
import pytest

from tests.simulator import driver
from tests.support import graphs
from tests.support.checkout import CHECKOUT, build_wheel, copy_checkout
from tests.support.machine import CACHE, Machine


def save_models(folder):
    folder.mkdir()
    image = graphs.seeded(1, 8, 16, 16)
    np.savez(folder / "in.npz", x=image)
    for name, seed in (("first", 1), ("second", 2)):
        model = graphs.parse(
            """(float[1,8,16,16] x) => (float[1,8,12,12] y) {
                a = Conv(x, w)  b = Relu(a)  c = Conv(b, w)  y = Sigmoid(c) }""",
            w=graphs.seeded(8, 8, 3, 3, seed=seed, scale=0.1),
        )
        graphs.save(model, folder / f"{name}.onnx")
        np.savez(folder / f"{name}.npz", **graphs.run(model, x=image))
    # A tiny file, with 400 MB between its two nodes.
    greedy = "(float[10000,1] x, float[1,10000] z) => (float[1,1] y) { wide = Add(x, z)  y = ReduceMax(wide) }"
    graphs.save(graphs.parse(greedy), folder / "greedy.onnx")


@pytest.fixture(scope="session")
def booted(tmp_path_factory):
    """With the checkout and a folder of wheels in /srv, and two users. `member` has models in a private home."""
    folder = tmp_path_factory.mktemp("machine")
    wheel = build_wheel(copy_checkout(folder / "edged"), folder / "built")
    save_models(folder / "models")
    with tarfile.open(folder / "payload.tar", "w") as payload:
        for name in ("edged", "models"):
            payload.add(folder / name, name)
        # The machine has no compiler for the simulated device's driver.
        payload.add(driver.library(), f"edged/{driver.library().relative_to(CHECKOUT)}")
        for each in [wheel, *(CACHE / "wheels").glob("*.whl")]:
            if not each.name.startswith("tensorrt"):
                payload.add(each, f"wheels/{each.name}")

    machine = Machine(folder, folder / "payload.tar")
    try:
        machine.boot()
        machine.run("""
            tar -xf /dev/vdb -C /srv --no-same-owner
            useradd --create-home member
            useradd --create-home outsider
            install -o member -m 600 /srv/models/* /home/member
            chmod 700 /home/member
            rm -r /srv/models""")
        yield machine
    finally:
        machine.cut_power()
        machine.disk.unlink()


@pytest.fixture
def machine(booted):
    """pytest shows the journal of a test that fails."""
    yield booted
    if booted.qemu.poll() is None:
        print(booted.attempt("journalctl --no-pager --lines 60 --unit edged").out)
