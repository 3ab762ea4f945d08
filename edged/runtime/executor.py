"""Runs a plan, segment after segment."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from edged.errors import InferenceFailed
from edged.plan import Plan, RuntimeOptions, Segment
from edged.runtime.backend import Backend, BoundCall, DeviceFault
from edged.runtime.cuda import Pins
from edged.runtime.device_workspace import DeviceWorkspace
from edged.runtime.engine import EngineStage
from edged.runtime.providers import CPU, CUDA, short_name
from edged.runtime.session_stages import CudaStage, HostStage, can_stay_on_device
from edged.runtime.workspace import Stage, Workspace
from edged.tensorfile import Array


def open_plan(plan: Plan, provider: str, options: RuntimeOptions, *, use_engines: bool = True) -> Backend:
    """`provider` runs the fallback segments. Without `use_engines`, the CPU runs the others from their model files.

    `run` can also be asked for any tensor that passes between segments.
    """
    return _PlanBackend(plan, provider, options, use_engines)


def _open_stage(segment: Segment, provider: str, options: RuntimeOptions, workspace: Workspace) -> Stage:
    if isinstance(workspace, DeviceWorkspace):
        if segment.target == "tensorrt":
            return EngineStage(segment, workspace)
        if short_name(provider) == CUDA and can_stay_on_device(segment):
            return CudaStage(segment, options, workspace)
    return HostStage(segment, provider if segment.target == "fallback" else CPU, options, workspace)


def _share_activations(stages: list[Stage], workspace: Workspace) -> None:
    """A plan's engines never run at the same time, so the largest one's scratch memory serves them all."""
    if isinstance(workspace, DeviceWorkspace):
        engines = [stage for stage in stages if isinstance(stage, EngineStage)]
        size = max(engine.activation_bytes for engine in engines)
        for engine in engines:
            engine.use_activations(workspace.activations.reserve(size), size)


class _PlanBackend:
    name = "tensorrt"

    def __init__(self, plan: Plan, provider: str, options: RuntimeOptions, use_engines: bool) -> None:
        self._outputs = [spec.name for spec in plan.signature.outputs]
        self._interrupts = 0
        self._stages: list[Stage] = []
        self.workspace = DeviceWorkspace() if use_engines and plan.engines else Workspace()
        try:
            with self.workspace.active({}):
                for segment in plan.segments:
                    self._stages.append(_open_stage(segment, provider, options, self.workspace))
                _share_activations(self._stages, self.workspace)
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
        on_device = isinstance(backend.workspace, DeviceWorkspace)
        self._pins = Pins([*inputs.values(), *outputs.values()]) if on_device else None

    def run(self) -> None:
        workspace = self._backend.workspace
        with workspace.active(self._inputs):
            self._backend.run_stages()
            workspace.fetch_into(self._outputs)

    def close(self) -> None:
        if self._pins:
            self._pins.close()
        self._inputs = self._outputs = {}
