"""Lets contestants take short turns in shuffled order, so that whatever disturbs the machine disturbs them alike."""

from __future__ import annotations

import contextlib
import json
import random
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from tools.bench.servers import ROOT, Server, peer_python

Key = TypeVar("Key")
Process = subprocess.Popen[str]

_WARM_UP_TURNS = 3


@dataclass(frozen=True)
class Entry:
    way: str
    address: str
    model: str
    workload: Path
    clients: int = 1
    server: Server | None = None


@dataclass(frozen=True)
class Score:
    p50: float
    p99: float
    per_second: float
    requests: int
    # Seconds of all the server's processes, for each request.
    server_cpu: float = 0.0


class Clients:
    """Client processes, started when first needed. No process serves two ways, so no library disturbs another."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._processes: dict[str, list[Process]] = {}

    def of(self, way: str, count: int) -> list[Process]:
        processes = self._processes.setdefault(way, [])
        while len(processes) < count:
            command = [str(peer_python("triton")) if "gRPC" in way else sys.executable, "-m", "tools.bench.client"]
            process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            processes.append(self._stack.enter_context(process))
        return processes[:count]

    def turn(self, entry: Entry, seconds: float) -> list[dict[str, Any]]:
        """Each client asks at least once."""
        order = {"target": [entry.way, entry.address, entry.model, str(entry.workload)], "seconds": seconds}
        processes = self.of(entry.way, entry.clients)
        for process in processes:
            print(json.dumps(order), file=process.stdin, flush=True)
        lines = [process.stdout.readline() for process in processes if process.stdout]
        if not all(lines):
            raise SystemExit(f"a client failed: {entry}")
        return list(map(json.loads, lines))


@contextlib.contextmanager
def clients() -> Iterator[Clients]:
    with contextlib.ExitStack() as stack:
        yield Clients(stack)


def race(entries: Mapping[Key, Entry], rounds: int, seconds: float) -> dict[Key, Score]:
    turns: dict[Key, list[list[dict[str, Any]]]] = {key: [] for key in entries}
    cpu, shuffler = dict.fromkeys(entries, 0.0), random.Random(0)
    with clients() as askers:
        for entry in [*entries.values()] * _WARM_UP_TURNS:
            askers.turn(entry, 0)
        for _ in range(rounds):
            for key in shuffler.sample(list(entries), len(entries)):
                clocks = server.cpu_seconds if (server := entries[key].server) else dict[int, float]
                before = clocks()
                turns[key].append(askers.turn(entries[key], seconds))
                cpu[key] += sum(now - before.get(pid, now) for pid, now in clocks().items())
    scores = {key: score(each) for key, each in turns.items()}
    return {key: replace(each, server_cpu=cpu[key] / each.requests) for key, each in scores.items()}


def score(turns: Sequence[Sequence[dict[str, Any]]]) -> Score:
    times = sorted(spent for turn in turns for client in turn for spent in client["latencies"])
    elapsed = sum(max(client["end"] for client in turn) - min(client["start"] for client in turn) for turn in turns)
    return Score(times[len(times) // 2], times[len(times) * 99 // 100], len(times) / elapsed, len(times))
