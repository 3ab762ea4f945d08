"""Turns a user's file into a prepared model: repaired, with a profile, and with reference answers from the CPU."""

from __future__ import annotations

from pathlib import Path

from edged.errors import InvalidModel
from edged.graph.cpu import CpuError, CpuSession
from edged.graph.dependence import shapes_follow_inputs
from edged.graph.reading import read_model
from edged.graph.repair.rules import repair_structure
from edged.graph.signature import check_sample, check_shapes, signature_of
from edged.graph.weights import save_model, weight_bytes
from edged.jobs.report import Report
from edged.jobs.trials import Wishes, explore
from edged.tasks import MODEL_FILE, Prepared, PrepareTask, Progress, Trial
from edged.tensorfile import load_tensors, save_tensors


def run(task: PrepareTask, report: Report) -> Prepared:
    folder = Path(task.folder)
    model = read_model(task.source, task.limits)
    repairs = repair_structure(model, task.limits)
    signature = signature_of(model.graph)
    check_shapes(signature.inputs, task.shapes)
    samples = [load_tensors(Path(path)) for path in task.samples]
    for sample in samples:
        check_sample(signature.inputs, sample, task.shapes, "the sample")
    save_model(model, folder / MODEL_FILE)
    try:
        session = CpuSession(folder / MODEL_FILE, threads=task.runtime.threads, optimize=False)
    except CpuError as error:
        raise InvalidModel(str(error)) from error
    wishes = Wishes(samples, task.shapes, task.seen_shapes, task.max_batch)
    found = explore(model.graph, signature, session, wishes, lambda phase: report(Progress(phase)))
    trials = []
    for number, each in enumerate(found.runs):
        trials.append(Trial(f"trial{number}.inputs.npz", f"trial{number}.outputs.npz", each.origin))
        save_tensors(folder / trials[-1].inputs, each.inputs)
        save_tensors(folder / trials[-1].outputs, each.outputs)
    return Prepared(
        signature=signature,
        repairs=repairs,
        profile=found.profile,
        profile_source="default" if found.profile else "static",
        trials=trials,
        needs_sample=found.failure,
        weight_bytes=weight_bytes(model),
        shapes_follow_inputs=shapes_follow_inputs(model),
        unbatchable=found.unbatchable,
    )
