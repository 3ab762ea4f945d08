"""From the prepared model to the graph that is partitioned, and the facts about its tensors."""

from __future__ import annotations

import contextlib
from pathlib import Path

import msgspec

from edged.errors import OutOfMemory
from edged.graph.cpu import CpuError
from edged.graph.partition.facts import Facts
from edged.graph.partition.flow import Flow
from edged.graph.partition.folding import fold
from edged.graph.partition.rewrites import rewrite
from edged.graph.partition.survey import Survey, survey_by_inference, survey_by_running
from edged.graph.partition.types import Values
from edged.graph.weights import open_model
from edged.jobs.compilation.forecast import trim_heap
from edged.jobs.compilation.journal import Journal
from edged.jobs.compilation.meter import Meter
from edged.plan import Repair
from edged.store.durable import explained
from edged.tasks import MODEL_FILE, CompileTask
from edged.tensorfile import load_tensors


class Study:
    def __init__(self, task: CompileTask, journal: Journal, meter: Meter) -> None:
        self._task, self._journal, self._meter = task, journal, meter

    def facts(self) -> tuple[Facts, list[Repair]]:
        """With every rewrite that has been ruled so far."""
        task, rules = self._task, sorted(self._journal.rulings("rewrite"))
        spill = Path(task.folder) / "folded.data"
        self._meter.busy("folding constants")
        model = open_model(Path(task.prepared_folder) / MODEL_FILE)
        with explained("write", spill):
            spill.unlink(missing_ok=True)
            changes, types = fold(model, spill, task.runtime.threads)
            for rule in rules:
                changes.append(rewrite(Flow(model), types, rule))
                _, types = fold(model, spill, task.runtime.threads)
        flow = Flow(model)
        survey = self._run_trials(flow, types, rules) or survey_by_inference(flow, task.prepared.profile)
        trim_heap()
        return Facts(flow, types, survey, task.prepared.profile), changes

    def _run_trials(self, flow: Flow, types: Values, rules: list[str]) -> Survey | None:
        task = self._task
        if not task.prepared.trials or self._journal.outcome("survey"):
            return None
        # Left for the processes that carry on after this one.
        file = Path(task.folder) / "-".join(["survey", *rules])
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(file.read_bytes(), type=Survey)
        inputs = [load_tensors(Path(task.prepared_folder) / trial.inputs) for trial in task.prepared.trials]
        try:
            with self._journal.risking("survey"):
                survey = survey_by_running(flow, types, inputs, task.runtime.threads, self._meter.surveying)
        except (CpuError, OutOfMemory):
            # Some types cannot pass between slices, and inference knows enough for most graphs.
            return None
        with explained("write", file):
            file.write_bytes(msgspec.json.encode(survey))
        return survey
