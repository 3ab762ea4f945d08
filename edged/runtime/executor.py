"""Runs a plan, segment after segment."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from edged.errors import InferenceFailed, StoreError
from edged.plan import Plan, RuntimeOptions, Segment
from edged.runtime.backend import Backend, BoundCall, DeviceFault
from edged.runtime.providers import CPU
from edged.runtime.session import Session
from edged.runtime.workspace import Stage, Workspace
from edged.tensorfile import Array


def open_plan(plan: Plan, provider: str, options: RuntimeOptions, *, use_engines: bool = True) -> Backend:
    """`provider` runs the fallback segments. Without `use_engines`, the CPU runs the others from their model files.

    `run` can also be asked for any tensor that passes between segments.
    """
    return _PlanBackend(plan, provider, options, use_engines)


class _PlanBackend:
    name = "tensorrt"

    def __init__(self, plan: Plan, provider: str, options: RuntimeOptions, use_engines: bool) -> None:
        self._outputs = [spec.name for spec in plan.signature.outputs]
        self._interrupts = 0
        self._stages: list[Stage] = []
        self.workspace = workspace = Workspace()
        try:
            with workspace.active({}):
                for segment in plan.segments:
                    on = provider if segment.target == "fallback" else CPU
                    self._stages.append(_HostStage(segment, on, options, workspace))
        except BaseException:
            self.close()
            raise

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> list[Any]:
        with self.workspace.active(inputs):
            self.run_stages()
            values = self.workspace.fetch(outputs)
        return [values[name].copy() if name in inputs else values[name] for name in outputs]

    def bind(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> BoundCall:
        return _Bound(self, inputs, outputs)

    def time_segments(self, inputs: Mapping[str, Array]) -> list[float]:
        seconds = []
        with self.workspace.active(inputs):
            for stage in self._stages:
                start = time.perf_counter()
                stage.run()
                if stage is self._stages[-1]:
                    self.workspace.fetch(self._outputs)
                self.workspace.synchronize()
                seconds.append(time.perf_counter() - start)
        return seconds

    def run_stages(self) -> None:
        interrupts = self._interrupts
        for stage in self._stages:
            if self._interrupts != interrupts:
                raise InferenceFailed("the run was interrupted")
            stage.run()

    def interrupt(self) -> None:
        self._interrupts += 1
        for stage in self._stages:
            stage.interrupt()

    def close(self) -> None:
        stages, self._stages = self._stages, []
        # After a sticky fault nothing can be freed, and the process is about to end.
        with suppress(DeviceFault), self.workspace.active({}):
            for stage in stages:
                stage.close()
            self.workspace.close()


class _Bound:
    def __init__(self, backend: _PlanBackend, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> None:
        self._backend = backend
        self._inputs = dict(inputs)
        self._outputs = dict(outputs)
        self._pins = ExitStack()
        self._pins.enter_context(backend.workspace.pinned([*inputs.values(), *outputs.values()]))

    def run(self) -> None:
        workspace = self._backend.workspace
        with workspace.active(self._inputs):
            self._backend.run_stages()
            workspace.fetch_into(self._outputs)

    def close(self) -> None:
        self._pins.close()
        self._inputs = self._outputs = {}


class _HostStage:
    """A segment whose inputs and outputs pass through host memory, whichever provider runs it."""

    def __init__(self, segment: Segment, provider: str, options: RuntimeOptions, workspace: Workspace) -> None:
        if segment.model_file is None:
            raise StoreError(f"the plan has no model file for the segment that begins at {segment.nodes[0]!r}")
        self._session = Session(segment.model_file, provider, options)
        self._workspace = workspace
        self._inputs = [spec.name for spec in segment.inputs]
        self._outputs = [spec.name for spec in segment.outputs]

    def run(self) -> None:
        results = self._session.run(self._workspace.fetch(self._inputs), self._outputs)
        self._workspace.host.update(zip(self._outputs, results, strict=True))

    def interrupt(self) -> None:
        self._session.interrupt()

    def close(self) -> None:
        self._session.close()
