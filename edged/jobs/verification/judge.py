"""Gathers what the trials show of one graph's outputs."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from edged.graph.agreement import compare
from edged.tensorfile import Tensors


class Judge:
    """`model_file` is opened only if a plain comparison fails: most jobs never pay for importing onnx."""

    def __init__(self, model_file: Path, tolerance: float, threads: int, on_step: Callable[[], None]) -> None:
        self._model_file, self._tolerance = model_file, tolerance
        self._threads, self._on_step = threads, on_step
        self.proven: set[str] = set()
        # Why an output that was never wrong has proved nothing yet.
        self._doubts: dict[str, str] = {}

    def mismatch(self, inputs: Tensors, got: Tensors, want: Tensors) -> str | None:
        findings = {name: compare(got.get(name), reference, self._tolerance) for name, reference in want.items()}
        if differing := {name: want[name] for name, finding in findings.items() if finding.wrong}:
            from edged.graph.excuses import SecondLook
            from edged.graph.weights import open_model

            look = SecondLook(open_model(self._model_file), self._threads, self._on_step)
            findings |= look.review(inputs, got, differing, self._tolerance)
        for name, finding in findings.items():
            if finding.wrong:
                return f"{name!r} {finding.wrong}"
            if finding.unproven:
                self._doubts.setdefault(name, finding.unproven)
            else:
                self.proven.add(name)
        return None

    def doubts(self) -> dict[str, str]:
        """The outputs of which other inputs might prove more, and why these did not."""
        doubts = {name: why for name, why in self._doubts.items() if name not in self.proven}
        if not doubts:
            return {}
        from edged.graph.unstable import fixed_outputs
        from edged.graph.weights import open_model

        fixed = fixed_outputs(open_model(self._model_file).graph)
        return {name: why for name, why in doubts.items() if name not in fixed}
