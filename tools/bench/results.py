"""What a run measured, and the targets that it is held to."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from tools.bench.race import Score
from tools.bench.servers import TRITON

EDGED, IN_PROCESS = "edged", "onnxruntime in-process"
BARE, AFTER_LOAD, AFTER_RESTART = "a bare script", "edged, after load", "edged, after a restart"

# By server, then by way.
Field = dict[str, dict[str, Score]]


@dataclass(frozen=True)
class Footprint:
    pss_bytes: int
    idle_cpu_share: float
    start_seconds: float


@dataclass(frozen=True)
class Crowd:
    pss_bytes: int
    idle_cpu_share: float
    bind: Score
    in_process: Score


@dataclass(frozen=True)
class Token:
    p50: float
    bytes_sent: int


@dataclass(frozen=True)
class Detection:
    p50: float
    # The client's own, outside the model.
    cpu_seconds: float


SCRIPT, BOUND_FRAME = "OpenCV and numpy", "bind_frame"


@dataclass
class Results:
    """A part that was not run stays empty."""

    command: str
    machine: str
    # By model.
    latency: dict[str, Field] = field(default_factory=dict)
    four_clients: Field = field(default_factory=dict)
    footprints: dict[str, Footprint] = field(default_factory=dict)
    first_answer: dict[str, float] = field(default_factory=dict)
    by_models: dict[int, Crowd] = field(default_factory=dict)
    by_clients: dict[int, Score] = field(default_factory=dict)
    # By workload: without batching, and with.
    batching: dict[str, tuple[Score, Score]] = field(default_factory=dict)
    # By way.
    tokens: dict[str, Token] = field(default_factory=dict)
    detections: dict[str, Detection] = field(default_factory=dict)

    def over_script(self, way: str) -> Detection:
        ours, script = self.detections[way], self.detections[SCRIPT]
        return Detection(ours.p50 / script.p50, ours.cpu_seconds / script.cpu_seconds)

    def token_over_in_process(self, way: str) -> float:
        return self.tokens[way].p50 / self.tokens["session.run"].p50

    def over_in_process(self, model: str, server: str, way: str) -> float:
        return self.latency[model][server][way].p50 / self.latency[model][IN_PROCESS]["session.run"].p50


@dataclass(frozen=True)
class Target:
    measure: str
    bound: Literal["at most", "at least", "above", "under"]
    limit: float
    unit: str
    read: Callable[[Results], float]

    def is_met(self, value: float) -> bool:
        tests = {"at most": operator.le, "at least": operator.ge, "above": operator.gt, "under": operator.lt}
        return bool(tests[self.bound](value, self.limit))


def time_text(seconds: float) -> str:
    """To three digits."""
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:#.3g}".rstrip(".").replace("1.00e+03", "1000") + f" {unit}"


def _overhead(model: str, way: str, limit: float) -> Target:
    measure = f"`{way}`, {model}: p50 over in-process"
    return Target(measure, "at most", limit, "x", lambda results: results.over_in_process(model, EDGED, way))


def _lead(model: str, limit: float) -> Target:
    def read(results: Results) -> float:
        scores = results.latency[model]
        return min(score.p50 for score in scores[TRITON].values()) / scores[EDGED]["infer"].p50

    return Target(f"`infer`, {model}: Triton's best p50 over edged's", "at least", limit, "x", read)


def _throughput_lead(results: Results) -> float:
    triton, edged = (max(each.per_second for each in results.four_clients[name].values()) for name in (TRITON, EDGED))
    return edged / triton


def _protocol_lead(way: str, model: str) -> Target:
    def read(results: Results) -> float:
        triton, edged = (results.latency[model][name][way].p50 for name in (TRITON, EDGED))
        return triton / edged

    return Target(f"{way}, {model}: Triton's p50 over edged's", "above", 1, "x", read)


def _crowded_share(results: Results) -> float:
    return results.by_clients[64].per_second / max(each.per_second for each in results.by_clients.values())


def _first_answer(case: str, limit: float) -> Target:
    measure = f"First answer of resnet50, {case.removeprefix('edged, ')}, over {BARE}"
    return Target(
        measure, "at most", limit, "x", lambda results: results.first_answer[case] / results.first_answer[BARE]
    )


TARGETS = [
    *(_overhead(model, "bind", limit) for model, limit in (("tiny", 5.5), ("frame", 1.3), ("echo", 1.5))),
    *(_lead(model, limit) for model, limit in (("tiny", 6), ("frame", 2.5), ("echo", 2))),
    *(_overhead("resnet50", way, 1.02) for way in ("bind", "infer")),
    Target("tiny, 4 clients: best requests a second over Triton's best", "at least", 5, "x", _throughput_lead),
    Target("tiny, 64 clients: requests a second over those of the best number", "at least", 0.5, "x", _crowded_share),
    *(_protocol_lead(way, model) for way in ("HTTP binary", "gRPC") for model in ("tiny", "frame")),
    Target("PSS, idle, with three models", "at most", 100, " MiB", lambda r: r.footprints[EDGED].pss_bytes / 2**20),
    Target("CPU, idle, of one core", "at most", 0.1, "%", lambda r: 100 * r.footprints[EDGED].idle_cpu_share),
    _first_answer(AFTER_LOAD, 5),
    _first_answer(AFTER_RESTART, 2.5),
    Target(
        "`sequence`, a token: p50 over in-process", "at most", 1.1, "x", lambda r: r.token_over_in_process("sequence")
    ),
    Target("`sequence`, a token: sent", "under", 1, " KiB", lambda r: r.tokens["sequence"].bytes_sent / 1024),
    Target(
        "`bind_frame`, 1080p: client's CPU over the script's",
        "at most",
        0.1,
        "x",
        lambda r: r.over_script(BOUND_FRAME).cpu_seconds,
    ),
    Target(
        "`bind_frame`, 1080p: p50 over the script's", "at most", 1.15, "x", lambda r: r.over_script(BOUND_FRAME).p50
    ),
]


def judged(results: Results) -> list[tuple[Target, float | None]]:
    """Each target with its figure, or with None where its part was not run."""

    def figure(target: Target) -> float | None:
        try:
            return target.read(results)
        except KeyError:
            return None

    return [(target, figure(target)) for target in TARGETS]
