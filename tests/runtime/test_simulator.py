"""The simulated device refuses what a real one might get away with."""

import contextlib
import gc
import types
from pathlib import Path

import numpy as np
import pytest

from edged.compiler.library import load_library
from edged.runtime import cuda
from tests.simulator import simulated
from tests.simulator.gpu import Violation
from tests.support.graphs import parse
from tests.support.plans import engine, span


@contextlib.contextmanager
def ready_to_run(folder):
    """An engine, set up rightly with the libraries' own calls. Violations stay on record."""
    with simulated(folder) as device, device.in_this_process(), contextlib.ExitStack() as stack:
        if not (folder / "y.plan").exists():
            engine(folder, parse("(float[N] x) => (float[N] y) { y = Neg(x) }"), {"x": span([1], [4])})
        library, driver = load_library(), cuda.driver()
        stack.enter_context(cuda.current())
        it = types.SimpleNamespace(driver=driver, stream=driver.Stream(), x=cuda.Buffer(), y=cuda.Buffer())
        activations = cuda.Buffer()
        for buffer in (it.x, it.y, activations):
            stack.callback(buffer.free)
        it.engine = library.trt.Runtime(library.logger).deserialize_cuda_engine((folder / "y.plan").read_bytes())
        it.context = library.create_context(it.engine)
        stack.callback(vars(it).clear)
        it.context.set_device_memory(activations.reserve(1024), 1024)
        it.context.set_input_shape("x", (2,))
        it.context.set_tensor_address("x", it.x.reserve(8))
        it.context.set_tensor_address("y", it.y.reserve(8))
        yield it


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("simulator")


def execute(it):
    assert it.context.execute_async_v3(it.stream.handle)


def test_memory_starts_poisoned_and_work_waits_for_a_synchronisation(folder):
    with ready_to_run(folder) as it:
        x, before, after = np.float32([1, 2]), np.zeros(2, np.float32), np.zeros(2, np.float32)
        it.driver.memcpy_dtoh_async(before, it.y.reserve(8), it.stream)
        it.driver.memcpy_htod_async(it.x.reserve(8), x, it.stream)
        execute(it)
        it.driver.memcpy_dtoh_async(after, it.y.reserve(8), it.stream)
        assert not after.any()
        it.stream.synchronize()
    assert np.isnan(before).all() and after.tolist() == [-1, -2]


def without_a_context(it):
    it.driver.Context.pop()
    try:
        execute(it)
    finally:
        it.driver.Device(0).retain_primary_context().push()


MISTAKES = {
    "no current context": without_a_context,
    "misaligned": lambda it: it.context.set_tensor_address("x", it.x.reserve(8) + 4),
    "null pointer": lambda it: it.context.set_tensor_address("x", 0),
    "not in device memory": lambda it: it.context.set_tensor_address("x", 4096),
    "has been freed": lambda it: it.y.free(),
    "needs 16 bytes and has 8": lambda it: it.context.set_input_shape("x", (4,)),
    "out of profile": lambda it: it.context.set_input_shape("x", (5,)),
    "shape of x was not set": lambda it: setattr(it, "context", load_library().create_context(it.engine)),
    "the default or none at all": lambda it: it.context.execute_async_v3(0),
    "enqueued again": execute,
    "did not live": lambda it: it.driver.memcpy_htod_async(it.x.reserve(8), np.zeros(2, np.float32), it.stream),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_is_refused(folder, words):
    with pytest.raises(Violation, match=words), ready_to_run(folder) as it:
        MISTAKES[words](it)
        execute(it)
        it.stream.synchronize()


def test_a_violation_that_was_swallowed_still_fails_the_test(folder):
    with pytest.raises(AssertionError, match="misaligned"), ready_to_run(folder) as it, contextlib.suppress(Violation):
        MISTAKES["misaligned"](it)


def test_a_leak_fails_the_test(folder):
    with pytest.raises(AssertionError, match=r"leaked: \{'bytes': 64\}"), ready_to_run(folder) as it:
        it.driver.mem_alloc(64)
        gc.collect()


def test_the_product_does_not_know_of_the_simulator():
    sources = Path(cuda.__file__).parents[1].rglob("*.py")
    assert not [path for path in sources if any(word in path.read_text() for word in ("tests.sim", "SIMULATED_"))]
