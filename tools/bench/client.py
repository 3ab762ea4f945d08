"""One client process. For each line of JSON on stdin it sends requests for a while, and prints their times."""

from __future__ import annotations

import functools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from tools.bench.ways import STAMP, WAYS, Arrays, Target, agrees


@functools.cache
def connect(way: str, address: str, model: str, workload: str) -> Callable[[], float]:
    """A function that asks once, checks the answer, and returns the time that the asking alone took."""
    requests, answers = (
        [dict(np.load(Path(workload, f"{side}{variant}.npz"))) for variant in range(2)]
        for side in ("inputs", "outputs")
    )
    first = next(iter(requests[0]))
    stamps = [request[first].reshape(-1)[:STAMP].copy() for request in requests]
    inputs, ask = WAYS[way](Target(address, model, requests[0], answers[0]))
    place, variant = inputs[first].reshape(-1)[:STAMP], 0

    def timed() -> float:
        nonlocal variant
        variant ^= 1
        place[...] = stamps[variant]
        start = perf_counter()
        got: Arrays | list[Any] = ask()
        spent = perf_counter() - start
        if not agrees(dict(zip(answers[0], got, strict=True)) if isinstance(got, list) else got, answers[variant]):
            raise SystemExit(f"{way} to {model} at {address} gave a wrong answer")
        return spent

    return timed


def main() -> None:
    for line in sys.stdin:
        order = json.loads(line)
        timed, start = connect(*order["target"]), time.monotonic()
        latencies = [timed()]
        while time.monotonic() < start + order["seconds"]:
            latencies.append(timed())
        print(json.dumps({"latencies": latencies, "start": start, "end": time.monotonic()}), flush=True)


if __name__ == "__main__":
    main()
