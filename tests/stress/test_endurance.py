import random

import psutil
import pytest

from tests.support.daemon import wait_until
from tests.support.graphs import parse, save, seeded
from tests.support.workload import Traffic, X, factor_of, mixed, scaler

pytestmark = [pytest.mark.stress, pytest.mark.timeout(3600)]


def test_32_clients_through_loads_swaps_and_builds(daemon, tmp_path):
    names, chance = ("a", "b"), random.Random(0)
    for name in names:
        daemon.client.load(scaler(tmp_path, 2), name)
    with Traffic(lambda: factor_of(daemon.client, chance.choice(names)), threads=32) as traffic:
        for turn in range(3, 13):
            daemon.client.load(mixed(tmp_path, seed=turn))
            status = daemon.client.load(scaler(tmp_path, turn), names[turn % 2], wait=True, isolate=turn % 3 == 0)
            assert status["build"]["built"] == 1
            traffic.flow(200)
            daemon.client.unload("mixed")
    print(f"\n{len(traffic.answers)} requests, none failed")
    assert set(traffic.answers) == set(range(2, 13))


def test_memory_and_descriptors_stay_flat_over_200_loads(daemon, tmp_path):
    weights = seeded(4, 1 << 18)
    path = save(parse("(float[1,4] x) => (float[1,262144] y) { y = MatMul(x, w) }", w=weights), tmp_path / "m.onnx")

    def cycle(times):
        for _ in range(times):
            daemon.client.load(path, wait=True)
            daemon.client.infer("m", {"x": X})
            daemon.client.unload("m")

    def usage(measure):
        return sum(measure(process) for process in (psutil.Process(daemon.process.pid), *daemon.runners()))

    # The first half warms up pools and caches.
    cycle(100)
    memory, descriptors = usage(lambda process: process.memory_info().rss), usage(psutil.Process.num_fds)
    cycle(100)
    growth = usage(lambda process: process.memory_info().rss) - memory
    wait_until(lambda: usage(psutil.Process.num_fds) <= descriptors, "descriptors to be closed", 10)
    print(f"\ngrowth over cycles 101 to 200: {growth / 2**20:.1f} MiB of {memory / 2**20:.0f} MiB")
    assert growth < 2 * weights.nbytes
