"""The measurements. Each starts the servers that it needs, and ends them."""

from __future__ import annotations

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tools.bench import servers
from tools.bench.race import Entry, Score, clients, race
from tools.bench.results import (
    AFTER_LOAD,
    AFTER_RESTART,
    BARE,
    EDGED,
    IN_PROCESS,
    Crowd,
    Detection,
    Field,
    Footprint,
    Results,
    Token,
)
from tools.bench.servers import MOSEC, ROOT, TRITON, Server

SMALL = ["tiny", "frame", "echo"]
MODELS = [*SMALL, "resnet50", "minilm"]
MAX_BATCH = 16
# The kind of address that each way of each server uses.
_WAYS = {
    EDGED: {"bind": "socket", "infer": "socket", "HTTP binary": "http", "gRPC": "grpc"},
    TRITON: {"HTTP binary": "http", "gRPC": "grpc", "HTTP + shared memory": "http", "gRPC + shared memory": "grpc"},
    MOSEC: {"raw HTTP": "http"},
}
_SCRAPE_INTERVAL = 1.0


@dataclass(frozen=True)
class Bench:
    folder: Path
    models: Sequence[str]
    servers: Sequence[str]
    # Scales the number of rounds.
    effort: float

    def rounds(self, full: int) -> int:
        return max(1, round(full * self.effort))

    def workload(self, name: str) -> Path:
        if not (self.folder / name).exists():
            subprocess.run([sys.executable, "-m", "tools.bench.workloads", self.folder, name], cwd=ROOT, check=True)
        return self.folder / name

    def new_state(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    @contextlib.contextmanager
    def serving(self, name: str, models: Sequence[str]) -> Iterator[Server]:
        workloads = list(map(self.workload, models))
        if name != EDGED:
            with (servers.triton if name == TRITON else servers.mosec)(workloads) as server:
                yield server
            return
        with servers.edged(self.new_state(), with_grpc=True) as server, _scraping(server):
            for workload in workloads:
                servers.load(server, workload.name, workload)
            yield server

    def entry(self, name: str, server: Server, way: str, model: str, count: int = 1) -> Entry:
        return Entry(way, server.addresses[_WAYS[name][way]], model, self.workload(model), count, server)

    def entries(self, running: dict[str, Server], model: str, count: int = 1) -> dict[tuple[str, str], Entry]:
        return {
            (name, way): self.entry(name, server, way, model, count)
            for name, server in running.items()
            for way in _WAYS[name]
        }

    def in_process(self, model: str) -> Entry:
        return Entry("session.run", str(self.workload(model) / "model.onnx"), model, self.workload(model))


def latency(bench: Bench, results: Results) -> None:
    with contextlib.ExitStack() as stack:
        running = {name: stack.enter_context(bench.serving(name, bench.models)) for name in bench.servers}
        for model in bench.models:
            entries = {(IN_PROCESS, "session.run"): bench.in_process(model), **bench.entries(running, model)}
            # ResNet-50 is judged to 2%, which takes many turns of one request each.
            rounds, seconds = (100, 0.0) if model == "resnet50" else (25, 0.1)
            results.latency[model] = _by_server(race(entries, bench.rounds(rounds), seconds))
        if "tiny" in bench.models:
            results.four_clients = _by_server(race(bench.entries(running, "tiny", 4), bench.rounds(7), 0.3))


def footprint(bench: Bench, results: Results) -> None:
    """One server at a time, and with its clients gone, so that it shares no pages with them."""
    state = bench.new_state()
    with servers.edged(state) as server:
        for model in SMALL:
            servers.load(server, model, bench.workload(model))
    for name in bench.servers:
        way = next(iter(_WAYS[name]))
        with contextlib.ExitStack() as stack:
            with clients() as askers:
                askers.of(way, 1)
                time.sleep(1)  # The client's own start is not the server's.
                server = stack.enter_context(servers.edged(state) if name == EDGED else bench.serving(name, SMALL))
                for model in SMALL:
                    [last] = askers.turn(bench.entry(name, server, way, model), 0)
            pss, idle = _at_rest(bench, server)
            results.footprints[name] = Footprint(pss, idle, last["end"] - server.started)


def first_answer(bench: Bench, results: Results) -> None:
    """Each time runs from the start of a fresh process to a checked answer."""
    times: dict[str, list[float]] = {BARE: [], AFTER_LOAD: [], AFTER_RESTART: []}
    bare = bench.in_process("resnet50")
    for _ in range(bench.rounds(5)):
        with clients() as askers:
            start = time.monotonic()
            times[BARE].append(askers.turn(bare, 0)[0]["end"] - start)
        state = bench.new_state()
        with servers.edged(state) as server, clients() as askers:
            time.sleep(1)  # A daemon that is at rest, with its runner started.
            start = time.monotonic()
            askers.of("infer", 1)
            servers.load(server, "resnet50", bare.workload)
            times[AFTER_LOAD].append(askers.turn(bench.entry(EDGED, server, "infer", "resnet50"), 0)[0]["end"] - start)
        with clients() as askers:
            askers.of("infer", 1)
            with servers.edged(state) as server:
                [answer] = askers.turn(bench.entry(EDGED, server, "infer", "resnet50"), 0)
                times[AFTER_RESTART].append(answer["end"] - server.started)
    results.first_answer = {case: statistics.median(each) for case, each in times.items()}


def scale(bench: Bench, results: Results) -> None:
    tiny = bench.workload("tiny")
    with servers.edged(bench.new_state()) as server:
        for count in range(1, 101):
            servers.load(server, "tiny" if count == 1 else f"tiny{count}", tiny)
            if count in (1, 10, 100):
                pss, idle = _at_rest(bench, server)
                entries = {EDGED: bench.entry(EDGED, server, "bind", "tiny"), IN_PROCESS: bench.in_process("tiny")}
                with _scraping(server):
                    scores = race(entries, bench.rounds(10), 0.1)
                results.by_models[count] = Crowd(pss, idle, scores[EDGED], scores[IN_PROCESS])
    with bench.serving(EDGED, ["tiny"]) as server:
        crowds = {count: bench.entry(EDGED, server, "bind", "tiny", count) for count in (1, 2, 4, 8, 16, 32, 64)}
        results.by_clients = race(crowds, bench.rounds(5), 0.4)


def batching(bench: Bench, results: Results) -> None:
    with bench.serving(EDGED, ["minilm"]) as server:
        servers.load(server, "batched", bench.workload("minilm"), MAX_BATCH)
        for workload in ("minilm16", "minilm"):
            entries = {
                model: Entry("infer", server.addresses["socket"], model, bench.workload(workload), MAX_BATCH)
                for model in ("minilm", "batched")
            }
            scores = race(entries, bench.rounds(4), 1.0)
            results.batching[workload] = scores["minilm"], scores["batched"]


def tokens(bench: Bench, results: Results) -> None:
    with bench.serving(EDGED, []) as server:
        command = [sys.executable, "-m", "tools.bench.tokens", server.addresses["socket"], str(bench.rounds(15))]
        costs = json.loads(subprocess.check_output(command, cwd=ROOT))
    results.tokens = {way: Token(*cost) for way, cost in costs.items()}


def frames(bench: Bench, results: Results) -> None:
    with bench.serving(EDGED, []) as server:
        command = [sys.executable, "-m", "tools.bench.frames", server.addresses["socket"], str(bench.rounds(60))]
        costs = json.loads(subprocess.check_output(command, cwd=ROOT))
    results.detections = {way: Detection(*cost) for way, cost in costs.items()}


PARTS: dict[str, Callable[[Bench, Results], None]] = {
    "footprint": footprint,
    "latency": latency,
    "first-answer": first_answer,
    "scale": scale,
    "batching": batching,
    "tokens": tokens,
    "frames": frames,
}


def _at_rest(bench: Bench, server: Server) -> tuple[int, float]:
    idle = server.idle_cpu_share(bench.rounds(10))
    return server.pss_bytes(), idle


def _by_server(scores: dict[tuple[str, str], Score]) -> Field:
    nested: Field = {}
    for (server, way), score in scores.items():
        nested.setdefault(server, {})[way] = score
    return nested


@contextlib.contextmanager
def _scraping(server: Server) -> Iterator[None]:
    done, succeeded = threading.Event(), []

    def scrape() -> None:
        while not done.wait(_SCRAPE_INTERVAL):
            succeeded.append(servers.fetch(server.addresses["metrics"], "/metrics"))

    thread = threading.Thread(target=scrape)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    if not all(succeeded):
        raise SystemExit("edged failed a scrape of its metrics")
