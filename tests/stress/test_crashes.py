"""Kills and disk faults at any moment lose no acknowledged model, give no wrong answer and leave no process."""

import contextlib
import itertools
import random
import shutil
import signal
import threading

import psutil
import pytest

from edged import Client, EdgedError
from edged.errors import NotReady, StoreError, UnknownModel, Unreachable
from tests.support.daemon import Daemon, is_alive, wait_until
from tests.support.sabotage import Saboteur
from tests.support.workload import factor_of, scaler

NAMES = ("a", "b", "c")


def factor_or_none(daemon, name):
    try:
        return factor_of(daemon.client, name)
    except UnknownModel:
        return None


def processes_of(daemon):
    """By their environment, so that those which have lost their parent are found too."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("EDGED_SUPERVISOR_PID") == str(daemon.process.pid) and is_alive(process):
                found.append(process)
    return found


class Operator(threading.Thread):
    """Loads, swaps and unloads, and keeps track of what each name may stand for."""

    def __init__(self, daemon, allowed, seed):
        super().__init__()
        self.done = threading.Event()
        self._target, self._allowed, self._random = daemon, allowed, random.Random(seed)

    def run(self):
        while not self.done.is_set():
            name, factor = self._random.choice(NAMES), self._random.choice([None, *range(2, 40)])
            self._allowed[name].add(factor)
            with contextlib.suppress(EdgedError), Client(self._target.socket) as client:
                if factor is None:
                    client.unload(name)
                else:
                    client.load(scaler(self._target.folder, factor), name)
                self._allowed[name] = {factor}


@pytest.mark.parametrize("kills", [4, pytest.param(200, marks=[pytest.mark.stress, pytest.mark.timeout(3600)])])
def test_kills_at_random_moments(daemon, kills):
    chance, allowed = random.Random(kills), {name: {None} for name in NAMES}
    for seed, victim in zip(range(kills), itertools.cycle(["", "edged.jobs", "", "edged.runtime.runner"])):
        operator = Operator(daemon, allowed, seed)
        operator.start()
        operator.done.wait(chance.uniform(0, 2))
        operator.done.set()
        for process in daemon.children(victim) if victim else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        if not victim:
            daemon.stop(signal.SIGKILL)
            wait_until(lambda: not processes_of(daemon), "orphans to end")
            daemon.start()
        operator.join()
        for name in NAMES:
            factor = factor_or_none(daemon, name)
            assert factor in allowed[name], f"after kill {seed}"
            allowed[name] = {factor}
    daemon.restart()
    for model in daemon.client.models():
        assert daemon.built(model["name"])["plan"]["tensorrt_work_share"] == 1
    assert not any(item["damage"] for item in daemon.json("cache", "verify"))
    assert "Traceback" not in daemon.log


@pytest.mark.stress
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("fault", ["ENOSPC", "kill"])
def test_a_fault_at_every_write_sync_and_rename_of_a_swap_and_its_build(tmp_path, fault):
    saboteur = Saboteur(tmp_path / "sabotage")
    with Daemon(tmp_path / "first") as first:
        first.client.load(scaler(tmp_path, 2), "m", wait=True)
    for nth in itertools.count(1):
        daemon = Daemon(tmp_path / "copy", env=saboteur.env)
        shutil.copytree(first.state, daemon.state)
        with daemon:
            saboteur.disk(fault, nth)
            allowed = {2, 3} if fault == "kill" else {2}
            with contextlib.suppress(StoreError, Unreachable, NotReady):
                Client(daemon.socket).load(scaler(tmp_path, 3), "m")
                allowed = {3}
                with contextlib.suppress(ConnectionError):
                    wait_until(lambda d=daemon: Client(d.socket).status("m")["build"]["state"] in ("done", "failed"))
            reached = saboteur.calls("disk") >= nth
            saboteur.relent()
            daemon.restart(signal.SIGKILL)
            assert factor_of(daemon.client, "m") in allowed, f"at call {nth}"
            assert daemon.built("m")["plan"]["tensorrt_work_share"] == 1, f"at call {nth}"
            assert "Traceback" not in daemon.log
        shutil.rmtree(daemon.folder)
        if not reached:
            break
    print(f"\n{fault} at each of {nth - 1} calls")
    assert nth > 30
