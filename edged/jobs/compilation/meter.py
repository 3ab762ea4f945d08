"""One fraction for the whole job."""

from __future__ import annotations

from edged.jobs.report import Report
from edged.tasks import Progress

_BEFORE_BUILDS = 0.1


class Meter:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._fraction = 0.0

    def surveying(self, done: float) -> None:
        # It is called for each tensor.
        if done * _BEFORE_BUILDS >= self._fraction + 0.002:
            self._show("surveying the graph", done * _BEFORE_BUILDS)

    def building(self, phase: str, done: float) -> None:
        self._show(phase, _BEFORE_BUILDS + done * (1 - _BEFORE_BUILDS))

    def busy(self, phase: str) -> None:
        self._show(phase, 0)

    def _show(self, phase: str, fraction: float) -> None:
        self._fraction = min(1.0, max(self._fraction, fraction))
        self._report(Progress(phase, round(self._fraction, 4)))
