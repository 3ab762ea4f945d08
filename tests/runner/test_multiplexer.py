"""Many clients that repeat their requests to a quick model share one thread, and get what they would have got alone."""

import contextlib
import itertools
import queue
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from edged.errors import DeadlineExceeded
from edged.protocol.frames import UNCHANGED
from edged.runtime.runner.multiplexer import Multiplexer
from tests.simulator import simulated
from tests.support.daemon import TIMEOUT, wait_until
from tests.support.graphs import parse
from tests.support.serving import HOLD, gated, load, serving

CLIENTS = 6
# On a slow machine, no run of the simulated device would count as quick.
ALL_RUNS_ARE_QUICK = """import runpy, sys
runpy.run_path({site!r} + "/sitecustomize.py")
if "edged.runtime.runner" in sys.orig_argv:
    from edged.runtime.runner import connection
    connection._QUICK_SECONDS *= 1e4
"""


def spawn(target, *arguments):
    threading.Thread(target=target, args=arguments, daemon=True).start()


class Member:
    """A connection whose every byte is a request. `x` is passed back, `!` fails, and `h` hangs until `let_go`."""

    def __init__(self, multiplexer, threads, limit=8):
        self.client, self.sock = socket.socketpair()
        self.served, self.let_go, self.passed_back_to = queue.Queue(), threading.Event(), None
        self.left = threads.submit(multiplexer.serve, self.sock, self._serve, limit)

    def ask(self, byte):
        self.client.send(byte)
        return self.served.get(timeout=TIMEOUT)

    def _serve(self, arrived):
        byte = self.sock.recv(1)
        self.served.put(threading.current_thread())
        if byte == b"!":
            raise ConnectionAbortedError
        if byte == b"h":
            self.let_go.wait(TIMEOUT)
        return self._remainder if byte == b"x" else None

    def _remainder(self):
        self.passed_back_to = threading.current_thread()


@pytest.fixture
def join(monkeypatch):
    monkeypatch.setattr("edged.runtime.runner.multiplexer._IDLE_SECONDS", TIMEOUT)
    multiplexer, members = Multiplexer(spawn), []

    def join(**options):
        members.append(Member(multiplexer, threads, **options))
        return members[-1]

    join.multiplexer = multiplexer
    with ThreadPoolExecutor(8) as threads:
        yield join
        for member in members:
            member.let_go.set()
            member.client.send(b"x")
    for member in members:
        member.client.close()
        member.sock.close()


def test_one_thread_serves_all_and_passes_back_what_it_cannot_finish(join):
    first, second, third = join(), join(), join()
    [shared] = {member.ask(b".") for member in (first, second, third)}
    first.ask(b"x")
    first.left.result(TIMEOUT)
    assert first.passed_back_to not in (None, shared)
    second.ask(b"!")
    assert isinstance(second.left.exception(TIMEOUT), ConnectionAbortedError)
    assert third.ask(b".") is shared and not third.left.done()
    assert third.client.recv(2 * len(UNCHANGED), socket.MSG_WAITALL) == 2 * UNCHANGED


def test_a_client_that_reads_no_answers_waits_for_room_on_its_own_thread(join):
    deaf, other, unread = join(), join(), 0
    with contextlib.suppress(BlockingIOError):
        while True:
            unread += deaf.sock.send(bytes(4096), socket.MSG_DONTWAIT)
    deaf.ask(b".")
    other.ask(b".")
    assert other.client.recv(64) == UNCHANGED and not deaf.left.done()
    assert deaf.client.recv(unread + len(UNCHANGED), socket.MSG_WAITALL) == bytes(unread) + UNCHANGED
    deaf.left.result(TIMEOUT)


def test_no_more_join_than_the_limit(join):
    inside = join(limit=1)
    inside.ask(b".")
    join(limit=1).left.result(TIMEOUT)
    assert not inside.left.done()


def test_a_run_that_hangs_sends_the_others_back_and_lets_no_more_in(join):
    hanging, other = join(), join()
    other.ask(b".")
    hanging.ask(b"h")
    assert not other.left.done()
    wait_until(lambda: join.multiplexer.watch(time.monotonic()) or other.left.done(), "the other to be sent back")
    join().left.result(TIMEOUT)
    assert not hanging.left.done()


@pytest.mark.parametrize(("hold", "is_held"), [(TIMEOUT, True), (-1, False)])
def test_an_answer_from_before_a_run_that_hangs_arrives_once(join, monkeypatch, hold, is_held):
    monkeypatch.setattr("edged.runtime.runner.multiplexer._HOLD_SECONDS", hold)
    quick, hanging, gate = join(), join(), join()
    for member in (quick, hanging):
        member.ask(b".")
        assert member.client.recv(64) == UNCHANGED
    # Both requests arrive while the thread is busy, so it finds them together.
    gate.ask(b"h")
    quick.client.send(b".")
    hanging.client.send(b"h")
    gate.let_go.set()
    hanging.served.get(timeout=TIMEOUT)
    assert select.select([quick.client], [], [], 0)[0] == ([] if is_held else [quick.client])
    wait_until(lambda: join.multiplexer.watch(time.monotonic()) or quick.left.done(), "the other to be sent back")
    assert quick.client.recv(64, socket.MSG_DONTWAIT) == UNCHANGED


def test_a_client_that_no_longer_competes_gets_its_own_thread_again(join):
    alone = join()
    for _ in range(64):
        shared = alone.ask(b".")
    alone.left.result(TIMEOUT)
    shared.join(TIMEOUT)
    assert join().ask(b".") is not shared


def test_a_connection_keeps_its_thread_if_no_other_can_start():
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    near, far = socket.socketpair()
    with near, far:
        far.send(b".")
        Multiplexer(refuse).serve(near, lambda _: near.recv(1) and None, 8)
        assert near.recv(1, socket.MSG_DONTWAIT) == b"."


def is_multiplexing(runner):
    def target(link):
        with contextlib.suppress(OSError):
            return link.readlink().name

    return "anon_inode:[eventpoll]" in map(target, Path(f"/proc/{runner.pid}/fd").iterdir())


def test_every_client_gets_its_own_answers_while_the_model_is_replaced(tmp_path_factory):
    def scaled(factor):
        return parse(f"(float[64] x) => (float[64] y) {{ k = Constant<value_float={factor}.0>() y = Mul(x, k) }}")

    factors, counts, stop = [1] * CLIENTS, [0] * CLIENTS, threading.Event()

    def repeat(number):
        with daemon.client.bind("m") as call:
            while not stop.is_set():
                counts[number] += 1
                call.inputs["x"][...] = value = number + 1 + CLIENTS * (counts[number] % 1000)
                call.run()
                [factor] = set(call.outputs["y"] / value)
                assert factor in (factors[number], 2)
                factors[number] = factor

    with serving(tmp_path_factory, m=scaled(1)) as daemon, ThreadPoolExecutor(CLIENTS) as threads:
        [runner] = daemon.runners()
        assert not is_multiplexing(runner)
        clients = [threads.submit(repeat, number) for number in range(CLIENTS)]
        try:
            wait_until(lambda: is_multiplexing(runner), "the clients to compete")
            load(daemon, "m", scaled(2))
            wait_until(lambda: set(factors) == {2} or any(each.done() for each in clients), "the new version")
        finally:
            stop.set()
        for client in clients:
            client.result()
        wait_until(lambda: not is_multiplexing(runner), "the shared thread to end")
        assert daemon.metric("edged_requests_total", model="m") == sum(counts)


def test_requests_behind_a_run_that_hangs_still_meet_their_deadlines(tmp_path_factory):
    hold = threading.Event()

    def repeat_until_late():
        with daemon.client.bind("m", shapes, timeout=2) as call, pytest.raises(DeadlineExceeded):
            while True:
                call.run()

    def repeat_until_held():
        while not hold.is_set():
            holder.run()
        holder.inputs["x"][...] = HOLD
        holder.run()

    def late():
        return daemon.metric("edged_request_errors_total", model="m", code="deadline_exceeded")

    shapes = {"x": (1, 4), "row": (1,)}
    with (
        serving(tmp_path_factory, {"runtime.request_timeout": "1h"}, m=gated()) as daemon,
        daemon.client.bind("m", shapes) as holder,
        ThreadPoolExecutor(CLIENTS + 1) as threads,
    ):
        [runner] = daemon.runners()
        clients = [threads.submit(repeat_until_held), *(threads.submit(repeat_until_late) for _ in range(CLIENTS))]
        try:
            wait_until(lambda: is_multiplexing(runner), "the clients to compete")
            hold.set()
            wait_until(lambda: late() == CLIENTS, "the runner to end every waiting request")
        finally:
            hold.set()
            wait_until(lambda: holder.inputs["x"][0, 0] == HOLD, "the run to be held")
            holder.inputs["x"][...] = 1
        for client in clients:
            client.result()


@pytest.mark.slow
def test_engines_that_were_bound_on_one_thread_run_on_the_shared_one(start_daemon, tmp_path):
    stop = threading.Event()

    def repeat(number):
        with daemon.client.bind("m") as call:
            for step in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
                call.inputs["x"][...] = value = number + CLIENTS * (step % 100)
                call.run()
                assert (call.backend, set(call.outputs["y"].flat)) == ("tensorrt", {2 * value})

    with simulated(tmp_path / "gpu") as device, ThreadPoolExecutor(CLIENTS) as threads:
        paths = device.env["PYTHONPATH"]
        (tmp_path / "sitecustomize.py").write_text(ALL_RUNS_ARE_QUICK.format(site=paths.partition(":")[0]))
        daemon = start_daemon(env=device.env | {"PYTHONPATH": f"{tmp_path}:{paths}"})
        load(
            daemon,
            "m",
            parse("(float[1,4] x) => (float[1,4] y) { y = Add(x, x) }"),
            precision="fp32",
            require="tensorrt",
        )
        [runner] = daemon.runners()
        clients = [threads.submit(repeat, number) for number in range(CLIENTS)]
        try:
            wait_until(lambda: is_multiplexing(runner) or any(each.done() for each in clients), "them to compete")
            before = daemon.metric("edged_requests_total", model="m")
            wait_until(lambda: daemon.metric("edged_requests_total", model="m") > before + 500, "more requests", 60)
        finally:
            stop.set()
        for client in clients:
            client.result()
        daemon.close()
